"""Users' own classes, named as module:Class. A model names those that it needs, and a model may come from anyone."""

import importlib
import os
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from vaeclip.errors import VaeclipError

CLASS_NAME = re.compile(r"[\w.]+:\w+")


@dataclass(frozen=True)
class Plugin:
    kind: Literal["fusion", "evidence"]  # the setting that names it
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def load(self, parent: type) -> Any:
        """Import the class, which must be a subclass of `parent`."""
        module, _, attribute = self.name.partition(":")
        try:
            found = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError) as error:
            raise VaeclipError(f"Cannot import the {self} ({error}). Put its module on PYTHONPATH.") from None
        if not (isinstance(found, type) and issubclass(found, parent)):
            raise VaeclipError(f"The {self} is not a subclass of {parent.__module__}.{parent.__name__}.")
        return found

    def refuse_unless_allowed(self, allowed: Collection[str], model: str) -> None:
        """Importing a module runs it. A class that the user's own program has imported already runs nothing new."""
        module, _, attribute = self.name.partition(":")
        variable = f"VAECLIP_ALLOW_{self.kind.upper()}"
        is_imported = attribute in getattr(sys.modules.get(module), "__dict__", ())
        is_listed = self.name in allowed or self.name in os.environ.get(variable, "").split(",")
        if not (is_imported or is_listed):
            raise VaeclipError(
                f"The model {model} needs the custom {self}, and importing it would run its code. If you trust that "
                f"code, pass --allow-{self} (in Python, allow_{self.kind}=), or put its name in {variable}."
            )

    def refuse_if_unfindable(self) -> None:
        """A model is of no use if another process cannot import its classes."""
        package = re.split("[.:]", self.name)[0]
        is_script = package in ("__main__", "__mp_main__")
        if is_script or not any(finder.find_spec(package, None) for finder in sys.meta_path):
            raise VaeclipError(
                f"Cannot import the {self} by that name in another process, so the model could never be loaded. "
                "Put the class in a module of its own, and that module on PYTHONPATH."
            )
