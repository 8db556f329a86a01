"""The list of sources. To add one to vaeclip, write its class and name it here."""

from collections.abc import Callable
from functools import partial

from vaeclip.errors import VaeclipError
from vaeclip.evidence.cue import Cue
from vaeclip.evidence.linear import ImagePath, LinearSource, NgramPath, ProductPath, TextPath
from vaeclip.evidence.network import NetworkSource
from vaeclip.evidence.settings import EvidenceSettings
from vaeclip.evidence.source import EvidenceSource
from vaeclip.evidence.views import View
from vaeclip.plugins import Plugin

# The sources beside the network. `--no-linear-paths` switches them off.
BUILT_IN: list[type[EvidenceSource]] = [ImagePath, TextPath, ProductPath, NgramPath, Cue]


def source_types(settings: EvidenceSettings) -> dict[str, type[EvidenceSource]]:
    """The sources beside the network that these settings ask for, by name."""
    built_in = BUILT_IN if settings.linear_paths else []
    return {source.name: source for source in [*built_in, *_custom_sources(settings)]}


def source_builders(
    settings: EvidenceSettings, names: list[str], width: int, classes: int
) -> dict[str, Callable[[], EvidenceSource]]:
    """How to build each named source. A saved model lists its own, so a later addition here does not change it."""
    builders: dict[str, Callable[[], EvidenceSource]] = {
        name: partial(source, width, classes) for name, source in source_types(settings).items()
    }
    builders[NetworkSource.name] = partial(NetworkSource, width, classes, settings)
    if unknown := [name for name in names if name not in builders]:
        raise VaeclipError(
            f"The model needs a source of evidence called {unknown[0]!r}, but has only {list(builders)}."
        )
    return {name: builders[name] for name in names}


def source_names(settings: EvidenceSettings) -> list[str]:
    """The sources of a model that is trained now."""
    return [NetworkSource.name, *source_types(settings)]


def baseline_views(settings: EvidenceSettings) -> dict[str, type[View]]:
    """One baseline for each linear source, whether or not the model itself uses the built-in ones."""
    sources = [*BUILT_IN, *_custom_sources(settings)]
    return dict(source.baseline() for source in sources if issubclass(source, LinearSource))


def _custom_sources(settings: EvidenceSettings) -> list[type[EvidenceSource]]:
    sources: list[type[EvidenceSource]] = []
    for class_name in settings.evidence:
        source = Plugin("evidence", class_name).load(EvidenceSource)
        taken = [NetworkSource.name, *(other.name for other in [*BUILT_IN, *sources])]
        name = getattr(source, "name", "")
        if not name.isidentifier() or name in taken or not getattr(source, "reason", None):
            raise VaeclipError(
                f"The evidence {class_name} needs a `reason`, and a `name` of letters, digits and underscores "
                f"that is none of {taken}."
            )
        sources.append(source)
    return sources
