"""How MLflow loads a model. Every logged model records this module's name, so it cannot move."""

from typing import Any

import pandas as pd

from vaeclip.detector.api import Detector


class _Pyfunc:
    def __init__(self, detector: Detector) -> None:
        self.detector = detector

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Takes a table with a `text` column, an `image` column, or both."""
        return self.detector.predict(pd.DataFrame(model_input), **params or {})


def _load_pyfunc(path: str) -> _Pyfunc:
    return _Pyfunc(Detector.load(path))
