"""Flags in, one job call out."""

import argparse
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
    takes_model: bool = False


COMMANDS = {
    "demo": Command(summary="run the whole job on a small synthetic corpus", settings=settings.DemoSettings),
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
        takes_model=True,
    ),
    "score": Command(
        summary="score every post of a corpus or a store",
        settings=settings.ScoreSettings,
        reads="CORPUS|STORE",
        writes="SCORES",
        takes_model=True,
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
    model = " --model MODEL" if command.takes_model else ""
    return f"%(prog)s {command.reads}{model} --out {command.writes} [options]"


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    groups = {heading: parser.add_argument_group(heading.value) for heading in Heading}  # empty ones are not shown
    if command.reads:
        parser.add_argument("source", metavar=command.reads, help="A path or an fsspec URL.")
    if command.takes_model:
        parser.add_argument("--model", required=True, help="A model folder, or an MLflow runs:/ or models:/ URI.")
    parser.add_argument("--config", metavar="FILE", help="Settings in YAML or JSON. Flags win over it.")
    groups[Heading.OUTPUT].add_argument(
        "--out", metavar=command.writes, required=bool(command.reads), help="The folder to write."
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
