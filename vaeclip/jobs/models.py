"""Models in MLflow: logged as a pyfunc without pickling, and found again by URI."""

import json
import os
import tempfile
from typing import Any

from vaeclip import __version__, storage
from vaeclip.errors import VaeclipError
from vaeclip.jobs.tracking import Run, tracking_uri
from vaeclip.store.outputs import MANIFEST, Output

_FILES = ("model.json", "weights.safetensors", "baselines.safetensors", "posts.parquet", MANIFEST)


def open_model(model: storage.PathLike) -> Output:
    """A model folder, or a copy of what a runs:/ or models:/ URI names."""
    name = os.fspath(model)
    if not name.startswith(("runs:/", "models:/")):
        return Output.open(storage.absolute(name), "model")
    import mlflow

    with tempfile.TemporaryDirectory(dir=storage.cache_folder("models")) as folder:
        try:
            copy = mlflow.artifacts.download_artifacts(
                name,
                dst_path=folder,
                tracking_uri=tracking_uri(),
                registry_uri=os.environ.get("MLFLOW_REGISTRY_URI", tracking_uri()),
            )
        except (mlflow.exceptions.MlflowException, OSError) as error:
            raise VaeclipError(f"Cannot fetch {name} from MLflow at {tracking_uri()}: {error}") from None
        if not os.path.exists(f"{copy}/data/model/{MANIFEST}"):
            raise VaeclipError(f"{name} is not a vaeclip model. A run's model is at runs:/RUN_ID/model.")
        downloaded = Output.open(f"{copy}/data/model", "model")
        kept = str(storage.cache_folder("models") / downloaded.manifest["id"])
        copy_model(downloaded.url, kept)
    return Output.open(kept, "model")


def copy_model(source: str, target: str) -> None:
    for name in _FILES:
        if storage.info(f"{source}/{name}"):
            storage.write(f"{target}/{name}", storage.read(f"{source}/{name}"))


def log_model(run: Run, model: str) -> None:
    import mlflow.pyfunc

    with tempfile.TemporaryDirectory() as folder:
        copy_model(model, f"{folder}/model")
        mlflow.pyfunc.save_model(
            f"{folder}/pyfunc",
            loader_module=__name__,
            data_path=f"{folder}/model",
            pip_requirements=[f"vaeclip=={__version__}"],
        )
        run.client.log_artifacts(run.id, f"{folder}/pyfunc", "model")


def read_card(model: str) -> dict[str, Any]:
    return json.loads(storage.read(f"{model}/model.json"))


class _Pyfunc:
    def __init__(self, detector: Any) -> None:
        self.detector = detector

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Takes a table with a `text` column, an `image` column, or both."""
        import pandas as pd

        posts = pd.DataFrame(model_input)
        if "text" not in posts and "image" not in posts:
            raise VaeclipError(f"The input needs a column called text or image, but has {list(posts.columns)}.")
        return self.detector.predict(posts.get("text"), posts.get("image"), **params or {}).set_axis(posts.index)


def _load_pyfunc(path: str) -> _Pyfunc:
    """MLflow calls this by name."""
    from vaeclip.detector import Detector

    return _Pyfunc(Detector.load(path))
