"""format-1.tar.xz holds a store, a model and scores that release 0.1.0 wrote for a toy corpus. Never remake it."""

import tarfile
from pathlib import Path

import pandas as pd
from world import table

import vaeclip


def test_outputs_of_format_one_open_whole(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    store, model, old = (tmp_path / name for name in ("store", "model", "scores"))
    summary = vaeclip.score(store, model, tmp_path / "new", compare=old, top=3)
    pd.testing.assert_frame_equal(table(tmp_path / "new"), table(old), atol=1e-4)
    assert summary["posts"] == sum(move["posts"] for move in summary["changes"] if move["old"] == move["new"]) == 40
    assert vaeclip.evaluate(store, model, tmp_path / "evaluation")["n"] == (table(old)["split"] == "test").sum()
    assert vaeclip.audit(store, tmp_path / "audit")["pairs"] == 39
