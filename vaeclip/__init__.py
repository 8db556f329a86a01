"""Find fake and mismatched image-text posts. Each command of `vaeclip` is a function here."""

import importlib
import os
from typing import Any

__version__ = "0.5.0"

# The libraries read these when they are first imported, here and in every Ray worker.
NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "DO_NOT_TRACK": "true",
}
for _name, _value in NO_TELEMETRY.items():
    os.environ.setdefault(_name, _value)

_JOBS = (
    "demo",
    "run",
    "embed",
    "train",
    "tune",
    "evaluate",
    "score",
    "audit",
    "match",
    "search",
    "finetune",
    "add_columns",
)
_HOMES = {"Detector": "detector.api", "VaeclipError": "errors"} | {job: f"jobs.{job}" for job in _JOBS}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import vaeclip` loads neither torch nor Ray."""
    if name not in _HOMES:
        raise AttributeError(f"module 'vaeclip' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vaeclip.{_HOMES[name]}"), name)
