"""The format-1 archives hold what releases 0.1.0 and 0.2.0 wrote for toy corpora. Never remake them."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from world import table

import vaeclip


def assert_same_scores(new, old):
    """Those models remember nothing, so the columns about known items are blank."""
    new, old = table(new), table(old)
    pd.testing.assert_frame_equal(new[old.columns], old, atol=1e-4)
    assert new.filter(["known_id", "known_kind"]).isna().all(axis=None)


def test_outputs_of_format_one_open_whole(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    store, model, old = (tmp_path / name for name in ("store", "model", "scores"))
    summary = vaeclip.score(store, model, tmp_path / "new", compare=old, top=3)
    assert_same_scores(tmp_path / "new", old)
    assert summary["posts"] == sum(move["posts"] for move in summary["changes"] if move["old"] == move["new"]) == 40
    assert vaeclip.evaluate(store, model, tmp_path / "evaluation")["n"] == (table(old)["split"] == "test").sum()
    assert vaeclip.audit(store, tmp_path / "audit")["pairs"] == 39


@pytest.mark.parametrize(
    "name", ["three-classes", "no-linear-paths", "text-only", "vae-clip", "robust-matching", "matcher-only"]
)
def test_each_kind_of_released_model_gives_its_scores_and_metrics(tmp_path, released, name):
    store, model = released / ("pairs" if name == "matcher-only" else "store"), released / name / "model"
    vaeclip.score(store, model, tmp_path / "scores")
    assert_same_scores(tmp_path / "scores", released / name / "scores")

    labels = released / "three-classes.csv" if name == "three-classes" else None
    found = pd.json_normalize(vaeclip.evaluate(store, model, tmp_path / "evaluation", labels=labels))
    wanted = pd.json_normalize(json.loads((released / name / "metrics.json").read_text())).select_dtypes("number")
    assert any(column.startswith("baselines.") for column in wanted)
    pd.testing.assert_frame_equal(found[wanted.columns], wanted, atol=0.005)
