"""Models in MLflow: logged as a pyfunc without pickling, and found again by URI."""

import os
import sqlite3
import tempfile
from dataclasses import replace
from typing import Any

from vaeclip import __version__, cache, hashing, storage
from vaeclip.detector.card import SavedModel
from vaeclip.detector.settings import LoadSettings
from vaeclip.errors import VaeclipError
from vaeclip.manifest import MANIFEST, ModelManifest
from vaeclip.ownership import FILES_OF_KIND
from vaeclip.runtime.tracking import Run, tracking_uri
from vaeclip.store.outputs import Output, open_output

_PYFUNC_LOADER = "vaeclip.jobs.models"


def is_mlflow_uri(model: storage.PathLike) -> bool:
    return os.fspath(model).startswith(("runs:/", "models:/"))


def open_model(model: storage.PathLike, allowed: LoadSettings) -> SavedModel:
    """A model folder, or a copy in the cache of what a runs:/ or models:/ URI names."""
    folder = _download(os.fspath(model)) if is_mlflow_uri(model) else storage.absolute(model)
    return SavedModel.open(folder, allowed)


def copy_model(model: SavedModel, folder: str) -> SavedModel:
    _copy_files(model.output, folder)
    return replace(model, output=replace(model.output, url=folder))


def log_model(run: Run, model: SavedModel) -> None:
    def write(client: Any, run_id: str) -> None:
        import mlflow.pyfunc

        with tempfile.TemporaryDirectory() as folder:
            mlflow.pyfunc.save_model(
                f"{folder}/pyfunc",
                loader_module=_PYFUNC_LOADER,
                data_path=copy_model(model, f"{folder}/model").url,
                pip_requirements=[f"vaeclip=={__version__}"],
            )
            client.log_artifacts(run_id, f"{folder}/pyfunc", "model")

    run.record(write)


def _download(uri: str) -> str:
    import mlflow

    with tempfile.TemporaryDirectory(dir=cache.folder("models")) as folder:
        try:
            pyfunc = mlflow.artifacts.download_artifacts(
                uri,
                dst_path=folder,
                tracking_uri=tracking_uri(),
                registry_uri=os.environ.get("MLFLOW_REGISTRY_URI", tracking_uri()),
            )
        except (mlflow.exceptions.MlflowException, OSError, sqlite3.Error) as error:
            raise VaeclipError(f"Cannot fetch {uri} from MLflow: {error}. Check MLFLOW_TRACKING_URI.") from None
        if not os.path.exists(f"{pyfunc}/data/model/{MANIFEST}"):
            raise VaeclipError(f"{uri} is not a vaeclip model. A run's model is at runs:/RUN_ID/model.")
        downloaded = open_output(f"{pyfunc}/data/model", ModelManifest)
        kept = str(cache.folder("models") / hashing.digest(downloaded.manifest.model_dump()))
        _copy_files(downloaded, kept)
    return kept


def _copy_files(model: Output[ModelManifest], folder: str) -> None:
    for name in FILES_OF_KIND["model"]:
        if model.checksum(name) or storage.info(f"{model.url}/{name}"):  # a matcher alone has no baselines
            storage.write(f"{folder}/{name}", model.read(name))
    model.manifest.save(folder)
