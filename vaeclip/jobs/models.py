"""Models in MLflow: logged as a pyfunc without pickling, and found again by URI."""

import os
import sqlite3
import tempfile
from collections.abc import Collection
from typing import Any

from vaeclip import __version__, cache, storage
from vaeclip.errors import VaeclipError
from vaeclip.manifest import FILES_OF_KIND, MANIFEST
from vaeclip.plugins import refuse_unallowed_fusion
from vaeclip.runtime.tracking import Run, tracking_uri
from vaeclip.store.outputs import Output


def open_model(model: storage.PathLike, allow_fusion: Collection[str] = ()) -> Output:
    """A model folder, or a copy of what a runs:/ or models:/ URI names."""
    name = os.fspath(model)
    opened = (
        _download(name) if name.startswith(("runs:/", "models:/")) else Output.open(storage.absolute(name), "model")
    )
    refuse_unallowed_fusion(read_card(opened)["settings"]["fusion"], allow_fusion, name)
    return opened


def _download(name: str) -> Output:
    import mlflow

    with tempfile.TemporaryDirectory(dir=cache.folder("models")) as folder:
        try:
            copy = mlflow.artifacts.download_artifacts(
                name,
                dst_path=folder,
                tracking_uri=tracking_uri(),
                registry_uri=os.environ.get("MLFLOW_REGISTRY_URI", tracking_uri()),
            )
        except (mlflow.exceptions.MlflowException, OSError, sqlite3.Error) as error:
            raise VaeclipError(f"Cannot fetch {name} from MLflow: {error}. Check MLFLOW_TRACKING_URI.") from None
        if not os.path.exists(f"{copy}/data/model/{MANIFEST}"):
            raise VaeclipError(f"{name} is not a vaeclip model. A run's model is at runs:/RUN_ID/model.")
        downloaded = Output.open(f"{copy}/data/model", "model")
        kept = str(cache.folder("models") / storage.digest(downloaded.manifest))
        copy_model(downloaded, kept)
    return Output.open(kept, "model")


def copy_model(model: Output, target: str) -> None:
    for name in FILES_OF_KIND["model"]:
        if model.checksum(name) or storage.info(f"{model.url}/{name}"):
            storage.write(f"{target}/{name}", model.read(name))
    storage.write_json(f"{target}/{MANIFEST}", model.manifest)


def log_model(run: Run, model: Output) -> None:
    def write(client: Any, run_id: str) -> None:
        import mlflow.pyfunc

        with tempfile.TemporaryDirectory() as folder:
            copy_model(model, f"{folder}/model")
            mlflow.pyfunc.save_model(
                f"{folder}/pyfunc",
                loader_module=__name__,
                data_path=f"{folder}/model",
                pip_requirements=[f"vaeclip=={__version__}"],
            )
            client.log_artifacts(run_id, f"{folder}/pyfunc", "model")

    run.record(write)


def read_card(model: Output) -> dict[str, Any]:
    return model.read_json("model.json")


class _Pyfunc:
    def __init__(self, detector: Any) -> None:
        self.detector = detector

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Takes a table with a `text` column, an `image` column, or both."""
        import pandas as pd

        return self.detector.predict(pd.DataFrame(model_input), **params or {})


def _load_pyfunc(path: str) -> _Pyfunc:
    """MLflow calls this by name."""
    from vaeclip.detector import Detector

    return _Pyfunc(Detector.load(path))
