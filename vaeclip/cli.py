"""Flags in, one job call out."""

import argparse
import gc
import typing
from dataclasses import dataclass

from pydantic.fields import FieldInfo

import vaeclip
from vaeclip.jobs import settings
from vaeclip.settings import Heading, Settings, flag_of
from vaeclip.store.settings import OutputSettings


@dataclass(frozen=True, kw_only=True)
class Command:
    summary: str
    settings: type[Settings]
    reads: str | None = None  # what the help calls its input
    writes: str = "DIR"
    needs: str | None = None  # a further flag that must be given
    needs_out: bool = True


_NEEDED_FLAGS = {
    "model": "A model folder, or an MLflow runs:/ or models:/ URI.",
    "known": "A table of fact-checks or posts, a folder of images, or a store. The column flags describe it.",
}
COMMANDS = {
    "demo": Command(
        summary="run the whole job on a small synthetic corpus", settings=settings.DemoSettings, needs_out=False
    ),
    "run": Command(summary="embed, train, evaluate and score a corpus", settings=settings.RunSettings, reads="CORPUS"),
    "embed": Command(
        summary="encode a corpus's images and texts into a store",
        settings=settings.EmbedSettings,
        reads="CORPUS",
        writes="STORE",
    ),
    "train": Command(
        summary="train a model on a store", settings=settings.TrainSettings, reads="STORE", writes="MODEL"
    ),
    "tune": Command(
        summary="search the GMM threshold and the KL weight, and save the best model",
        settings=settings.TuneSettings,
        reads="STORE",
        writes="MODEL",
    ),
    "evaluate": Command(
        summary="measure a model beside baselines, and write a report",
        settings=settings.EvaluateSettings,
        reads="STORE",
        needs="model",
    ),
    "score": Command(
        summary="score every post of a corpus or a store",
        settings=settings.ScoreSettings,
        reads="CORPUS|STORE",
        writes="SCORES",
        needs="model",
    ),
    "match": Command(
        summary="find each post's known items: reposts, edited photos and fact-checked claims",
        settings=settings.MatchSettings,
        reads="STORE",
        writes="MATCHES",
        needs="known",
    ),
    "search": Command(
        summary="find the posts that are most like one image, text or post",
        settings=settings.SearchSettings,
        reads="STORE",
        needs_out=False,
    ),
    "audit": Command(
        summary="find mismatched pairs and duplicates, without labels", settings=OutputSettings, reads="STORE"
    ),
    "finetune": Command(
        summary="train the encoder itself on noisy pairs",
        settings=settings.FinetuneSettings,
        reads="CORPUS",
        writes="ENCODER",
    ),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vaeclip", description="Find fake and mismatched image-text posts.")
    parser.add_argument("--version", action="version", version=vaeclip.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage=_usage(command),
            argument_default=argparse.SUPPRESS,  # a flag that is left out must not override --config or the preset
            allow_abbrev=False,
        )
        _add_arguments(subparser, command)
    return parser


def _usage(command: Command) -> str:
    if not command.reads:
        return "%(prog)s [options]"
    needed = f" --{command.needs} {command.needs.upper()}" if command.needs else ""
    out = f" --out {command.writes}" if command.needs_out else ""
    return f"%(prog)s {command.reads}{needed}{out} [options]"


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    groups = {heading: parser.add_argument_group(heading.value) for heading in Heading}  # empty ones are not shown
    if command.reads:
        parser.add_argument("source", metavar=command.reads, help="A path or an fsspec URL.")
    if command.needs:
        parser.add_argument(f"--{command.needs}", required=True, help=_NEEDED_FLAGS[command.needs])
    parser.add_argument("--config", metavar="FILE", help="Settings in YAML or JSON. Flags win over it.")
    groups[Heading.OUTPUT].add_argument(
        "--out", metavar=command.writes, required=command.needs_out, help="The folder to write."
    )
    for name, field in command.settings.model_fields.items():
        group = groups[command.settings.heading_of(name)]
        group.add_argument(flag_of(name), help=_help(field), **_flag_options(name, field))


def _help(field: FieldInfo) -> str:
    text = (field.description or "").replace("%", "%%")
    has_default = field.default not in (None, [], "") and field.default is not False
    return f"{text} Default: {field.default}." if has_default else text


def _flag_options(name: str, field: FieldInfo) -> dict[str, typing.Any]:
    """Values stay text here. The settings convert and check them."""
    kind = typing.get_origin(field.annotation)
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    if kind is typing.Literal:
        return {"choices": typing.get_args(field.annotation)}
    last_word = name.rpartition("_")[2]
    return {"action": "append" if kind is list else "store", "metavar": last_word.upper()}


def main() -> None:
    given = vars(build_parser().parse_args())
    name = given.pop("command")
    inputs = [given.pop("source")] if "source" in given else []

    from vaeclip.runtime.capture import capture_logs

    with capture_logs(name):
        getattr(vaeclip, name)(*inputs, **given)
    gc.freeze()  # or Python spends seconds on collecting torch's and transformers' objects as it exits
