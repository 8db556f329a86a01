"""Training on a fixed toy store gives the losses, scores and baselines in golden.json.

A refactoring must not move them. After a change that is meant to, record them again: python tests/test_golden.py
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from world import table, unpack_released_outputs

import vaeclip

GOLDEN = Path(__file__).with_name("golden.json")
SHORT = {"epochs": 4, "style_epochs": 2, "matcher_epochs": 3}
RECIPES = {
    "default": ("store", {}),
    "vae-clip": ("store", SHORT | {"preset": "vae-clip"}),
    "robust-matching": ("store", SHORT | {"preset": "robust-matching"}),
    "matcher-only": ("pairs", {}),
}


def figures(released, recipe, folder):
    """Each figure's name, with its values by epoch or by post."""
    store, settings = RECIPES[recipe]
    store, model = released / store, folder / "model"
    vaeclip.train(store, model, workers=0, remember=False, **settings)  # memory would hide the scores of its posts
    vaeclip.score(store, model, folder / "scores")
    metrics = vaeclip.evaluate(store, model, folder / "evaluation")
    card = json.loads((model / "model.json").read_text())

    found = {f"validation.{name}": [value] for name, value in card["validation"].items()}
    for stage, epochs in pd.DataFrame(card["history"]).groupby("stage"):
        for name, values in epochs.drop(columns="stage").dropna(axis=1, how="all").items():
            found[f"{stage}.{name}"] = values
    for name, values in table(folder / "scores")[:40].select_dtypes("number").filter(regex="^(?!reason_known)").items():
        found[f"scores.{name}"] = values
    if card["classes"]:
        found["baselines.auc"] = [baseline["auc"] for baseline in metrics["baselines"].values()]
    return {name: np.array(values, dtype=float) for name, values in found.items()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_gives_the_golden_figures(tmp_path, released, recipe):
    found, wanted = figures(released, recipe, tmp_path), json.loads(GOLDEN.read_text())[recipe]
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        # The margin allows for the rounding of other CPUs and thread counts.
        np.testing.assert_allclose(found[name], np.array(values, dtype=float), rtol=1e-3, atol=1e-3, err_msg=name)


def record():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        released = unpack_released_outputs(Path(folder, "released"))
        blocks = []
        for recipe in RECIPES:
            lines = [
                f'  "{name}": {pd.Series(values).to_json(orient="values", double_precision=5)}'
                for name, values in figures(released, recipe, Path(folder, recipe)).items()
            ]
            blocks.append(f' "{recipe}": {{\n' + ",\n".join(lines) + "\n }")
    GOLDEN.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    record()
