"""Flags in, one job call out."""

import argparse
import typing
from typing import NamedTuple

import vaeclip
from vaeclip import settings


class Command(NamedTuple):
    summary: str
    source: str | None
    out: str
    settings: type[settings.Settings]
    takes_model: bool = False


COMMANDS = {
    "demo": Command("run the whole job on a small synthetic corpus", None, "DIR", settings.DemoSettings),
    "run": Command("embed, train, evaluate and score a corpus", "CORPUS", "DIR", settings.RunSettings),
    "embed": Command("encode a corpus's images and texts into a store", "CORPUS", "STORE", settings.EmbedSettings),
    "train": Command("train a model on a store", "STORE", "MODEL", settings.TrainSettings),
    "tune": Command(
        "search the GMM threshold and the KL weight, and save the best model", "STORE", "MODEL", settings.TuneSettings
    ),
    "evaluate": Command(
        "measure a model beside baselines, and write a report", "STORE", "DIR", settings.EvaluateSettings, True
    ),
    "score": Command("score every post of a corpus or a store", "CORPUS|STORE", "SCORES", settings.ScoreSettings, True),
    "audit": Command("find mismatched pairs and duplicates, without labels", "STORE", "DIR", settings.AuditSettings),
    "finetune": Command("train the encoder itself on noisy pairs", "CORPUS", "ENCODER", settings.FinetuneSettings),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vaeclip", description="Find fake and mismatched image-text posts.")
    parser.add_argument("--version", action="version", version=vaeclip.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        flags = commands.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if command.source:
            flags.add_argument("source", metavar=command.source, help="a path or an fsspec URL")
        if command.takes_model:
            flags.add_argument("--model", required=True, help="A model folder, or an MLflow runs:/ or models:/ URI.")
        flags.add_argument("--out", metavar=command.out, required=bool(command.source), help="The folder to write.")
        flags.add_argument("--config", metavar="FILE", help="Settings in YAML or JSON. Flags win over it.")
        for field_name, field in command.settings.model_fields.items():
            flag = "--" + field_name.replace("_", "-")
            text = (field.description or "").replace("%", "%%")
            text += "" if field.default in (None, []) or field.default is False else f" Default: {field.default}."
            if field.annotation is bool:
                flags.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
            elif typing.get_origin(field.annotation) is typing.Literal:
                flags.add_argument(flag, choices=typing.get_args(field.annotation), help=text)
            else:
                action = "append" if typing.get_origin(field.annotation) is list else "store"
                flags.add_argument(flag, action=action, metavar=field_name.rpartition("_")[2].upper(), help=text)
    return parser


def main() -> None:
    given = vars(build_parser().parse_args())
    name, source = given.pop("command"), given.pop("source", None)

    from vaeclip.runtime import console

    with console.capture_logs(name):
        getattr(vaeclip, name)(*([] if source is None else [source]), **given)
