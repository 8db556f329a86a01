"""One MLflow run a job, written by the driver alone."""

import contextvars
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from vaeclip import __version__, storage
from vaeclip.errors import VaeclipError, redact

_current: contextvars.ContextVar["Run | None"] = contextvars.ContextVar("run", default=None)


def tracking_uri() -> str:
    """What the user set, or the SQLite file in the current folder that `mlflow ui` opens."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    return mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else f"sqlite:///{os.path.abspath('mlflow.db')}"


class Run:
    """Opened on first use, so that a mistake in the arguments is reported before MLflow loads."""

    def __init__(self, name: str, parent: "Run | None" = None, known_id: str | None = None) -> None:
        self.name, self.parent, self.known_id = name, parent, known_id
        self.settings: dict[str, Any] = {}

    @cached_property
    def client(self) -> Any:
        if self.parent:
            return self.parent.client
        import mlflow

        return mlflow.MlflowClient(tracking_uri())

    @cached_property
    def id(self) -> str:
        from mlflow.exceptions import MlflowException

        try:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "vaeclip")
            found = self.client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self.client.create_experiment(name)
            if self.known_id and self.client.search_runs([experiment], f"attributes.run_id = '{self.known_id}'"):
                self.client.update_run(self.known_id, status="RUNNING")
                return self.known_id
            tags = {"vaeclip.version": __version__} | ({"mlflow.parentRunId": self.parent.id} if self.parent else {})
            return self.client.create_run(experiment, run_name=self.name, tags=tags).info.run_id
        except MlflowException as error:
            raise VaeclipError(f"MLflow cannot record this job: {error.message} Check MLFLOW_TRACKING_URI.") from None

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        known = self.settings or self.client.get_run(self.id).data.params
        new = {name: redact(str(value)) for name, value in settings.items() if name not in known}
        self.client.log_batch(self.id, params=[Param(name, value) for name, value in new.items()])
        self.settings = {**known, **new}

    def log_metrics(self, metrics: Mapping[str, Any], step: int = 0) -> None:
        """Numbers in nested dictionaries get dotted names."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self.client.log_batch(self.id, metrics=[Metric(name, value, now, step) for name, value in _numbers(metrics)])

    def log_epoch(self, record: Mapping[str, Any]) -> None:
        figures = {name: value for name, value in record.items() if name not in ("fold", "epoch", "steps")}
        self.log_metrics({f"{record['stage']}.fold{record['fold']}": figures}, record["epoch"])

    def log_file(self, url: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, os.path.basename(url))
            storage.write(path, storage.read(url))
            self.client.log_artifact(self.id, path)

    def end(self, status: str) -> None:
        if "id" in self.__dict__:
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
            self.client.set_terminated(self.id, status)


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        name = prefix + re.sub(r"[^\w.-]+", "_", str(name))[:60]
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}.")
        elif isinstance(value, int | float):
            yield name, float(value)


@contextmanager
def tracked(name: str, known_id: str | None = None) -> Iterator[Run]:
    """The run of this job, or of the job that it is a step of. With `known_id`, that earlier run continues."""
    if outer := _current.get():
        yield outer
        return
    run = Run(name, known_id=known_id)
    token = _current.set(run)
    status = "FAILED"
    try:
        yield run
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        _current.reset(token)
        run.end(status)
