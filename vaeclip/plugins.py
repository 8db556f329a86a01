"""Which custom fusions may be imported. A model names its fusion, and a model may come from anyone."""

import os
import sys
from collections.abc import Collection

from vaeclip.errors import VaeclipError

ALLOW_VARIABLE = "VAECLIP_ALLOW_FUSION"


def refuse_unallowed_fusion(fusion: str, allowed: Collection[str], model: str) -> None:
    """Importing a module runs it. A fusion that the user's own program has imported already runs nothing new."""
    module, _, attribute = fusion.partition(":")
    is_built_in = not attribute
    is_imported = attribute in getattr(sys.modules.get(module), "__dict__", ())
    if not (is_built_in or is_imported or fusion in [*allowed, *os.environ.get(ALLOW_VARIABLE, "").split(",")]):
        raise VaeclipError(
            f"The model {model} needs the custom fusion {fusion}, and importing it would run its code. If you trust "
            f"that code, pass --allow-fusion {fusion} (in Python, allow_fusion=), or put its name in {ALLOW_VARIABLE}."
        )


def refuse_unfindable_fusion(fusion: str) -> None:
    """A model is of no use if another process cannot import its fusion."""
    module, _, attribute = fusion.partition(":")
    package = module.partition(".")[0]
    is_script = package in ("__main__", "__mp_main__")
    if attribute and (is_script or not any(finder.find_spec(package, None) for finder in sys.meta_path)):
        raise VaeclipError(
            f"Cannot import the fusion {fusion} by that name in another process, so the model could never be loaded. "
            "Put the class in a module of its own, and that module on PYTHONPATH."
        )
