"""One MLflow run a job, written by the driver alone. A job whose run cannot be recorded says so and goes on."""

import contextvars
import logging
import os
import re
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any

from vaeclip import __version__, storage
from vaeclip.errors import redact
from vaeclip.runtime import console

DATABASE = "mlflow.db"
UI_COMMAND = f"mlflow ui --backend-store-uri sqlite:///{DATABASE}"  # without the flag, an old ./mlruns wins
_current: contextvars.ContextVar["Run | None"] = contextvars.ContextVar("run", default=None)


def tracking_uri() -> str:
    """What the user set, or else an SQLite file in the current folder, which is made if need be."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else f"sqlite:///{os.path.abspath(DATABASE)}"
    if file := re.fullmatch(r"sqlite:///([^:?%][^?%]*)", uri):
        path = os.path.abspath(file[1])
        if not os.path.exists(path):
            _create_database(path)
        # MLflow would try for two minutes to open a file that it never can.
        with closing(sqlite3.connect(path)) as database:
            database.execute("pragma schema_version")
    return uri


def _create_database(path: str) -> None:
    """MLflow builds its tables in many steps. So they are built aside, and the file takes its name only when whole."""
    import mlflow

    os.makedirs(os.path.dirname(path), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tmp-", dir=os.path.dirname(path)) as folder:
        whole = f"{folder}/{DATABASE}"
        mlflow.MlflowClient(f"sqlite:///{whole}").get_experiment("0")
        try:
            os.link(whole, path)
        except OSError:  # another job has made it first, or this file system has no links
            if not os.path.exists(path):
                os.rename(whole, path)


class Run:
    """Opened on first use, so that a mistake in the arguments is reported before MLflow loads."""

    def __init__(self, name: str, parent: "Run | None" = None, known_id: str | None = None) -> None:
        self.name, self.parent, self.known_id = name, parent, known_id
        self.id: str | None = None  # None until the run is opened
        self.is_recording = True
        self.settings: dict[str, Any] = {}

    @cached_property
    def client(self) -> Any:
        if self.parent:
            return self.parent.client
        import mlflow

        return mlflow.MlflowClient(tracking_uri())

    def record(self, write: Callable[[Any, str], Any]) -> None:
        """Call `write` with MLflow's client and the run's id. After one failure, nothing more is recorded."""
        job = self.parent or self
        if not job.is_recording:
            return
        try:
            self.id = self.id or self._open()
            write(self.client, self.id)
        except Exception as error:  # MLflow passes on the errors of databases, HTTP clients and artifact stores
            job.is_recording = False
            cause = str(error).strip().partition("\n")[0][:300]
            console.warn(
                f"MLflow cannot record this job, which goes on without it ({type(error).__name__}: {cause}). "
                f"Runs go to MLFLOW_TRACKING_URI, or else to {DATABASE} in the current folder."
            )

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        def write(client: Any, run: str) -> None:
            from mlflow.entities import Param

            known = self.settings or client.get_run(run).data.params
            new = {name: redact(str(value)) for name, value in settings.items() if name not in known}
            client.log_batch(run, params=[Param(name, value) for name, value in new.items()])
            self.settings = {**known, **new}

        self.record(write)

    def log_metrics(self, metrics: Mapping[str, Any], step: int = 0) -> None:
        """Numbers in nested dictionaries get dotted names."""

        def write(client: Any, run: str) -> None:
            from mlflow.entities import Metric

            now = int(time.time() * 1000)
            client.log_batch(run, metrics=[Metric(name, value, now, step) for name, value in _numbers(metrics)])

        self.record(write)

    def log_epoch(self, record: Mapping[str, Any]) -> None:
        figures = {name: value for name, value in record.items() if name not in ("fold", "epoch", "steps")}
        self.log_metrics({f"{record['stage']}.fold{record['fold']}": figures}, record["epoch"])

    def log_file(self, url: str) -> None:
        def write(client: Any, run: str) -> None:
            with tempfile.TemporaryDirectory() as folder:
                path = os.path.join(folder, os.path.basename(url))
                storage.write(path, storage.read(url))
                client.log_artifact(run, path)

        self.record(write)

    def end(self, status: str) -> None:
        if self.id:
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
            with suppress(Exception):  # this is tried even after a failure, which may have concerned one file only
                self.client.set_terminated(self.id, status)

    def _open(self) -> str:
        experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "vaeclip"))
        if self.known_id and self.client.search_runs([experiment], f"attributes.run_id = '{self.known_id}'"):
            self.client.update_run(self.known_id, status="RUNNING")
            return self.known_id
        tags = {"vaeclip.version": __version__} | ({"mlflow.parentRunId": self.parent.id} if self.parent else {})
        return self.client.create_run(experiment, run_name=self.name, tags=tags).info.run_id

    def _experiment(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        if found := self.client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self.client.create_experiment(name)
        except MlflowException:
            if found := self.client.get_experiment_by_name(name):  # another job has just made it
                return found.experiment_id
            raise


@contextmanager
def showing_epochs(run: Run, phase: str, most: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that logs an epoch's record and advances the progress bar."""
    with console.progress(phase, most, "epochs") as advance:

        def report(record: Mapping[str, Any]) -> None:
            run.log_epoch(record)
            advance(1)

        yield report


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
