"""Sources of evidence, and what follows from them: calibration, reasons, baselines and saved weights."""

import json
import math
import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from gradients import on_two_workers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import tensor
from world import QUICK, cli, table

import vaeclip
from vaeclip import VaeclipError
from vaeclip.detector.calibration import shift_prevalence
from vaeclip.detector.fitting import fit_detector, load_data
from vaeclip.evidence import catalogue
from vaeclip.evidence.linear import LinearSource
from vaeclip.evidence.ngrams import count_ngrams
from vaeclip.evidence.source import Evidence, EvidenceSource
from vaeclip.evidence.views import View
from vaeclip.jobs.settings import TrainSettings
from vaeclip.store.reader import Store
from vaeclip.training.loop import Loop
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.sampling import balance_across_modalities
from vaeclip.training.selection import select

SHOUTING = "shouting:Shouting"


def test_a_source_from_outside_the_package_is_weighed_explained_and_saved(tmp_path, corpus, store):
    """Without the n-grams, only this source can see that HOAX is in capitals."""
    model, settings = tmp_path / "model", QUICK | {"folds": 3, "linear_paths": False}
    without = vaeclip.train(store, tmp_path / "without", **settings)
    detector = vaeclip.train(store, model, evidence=SHOUTING, **settings)
    assert detector.card.sources == ["network", "shouting"]
    assert detector.card.validation["log_loss"] < without.card.validation["log_loss"] - 0.05
    assert {"sources.shouting.folds.2.mean", "calibrator.sources.shouting.slopes"} < set(
        safetensors.torch.load_file(model / "weights.safetensors")
    )

    command = ["score", store, "--model", model, "--out", tmp_path / "scores"]
    assert f"pass --allow-evidence {SHOUTING}" in cli(*command).stderr
    assert cli(*command, env=os.environ | {"VAECLIP_ALLOW_EVIDENCE": SHOUTING}).returncode == 0
    posts, scores = pd.read_csv(corpus), table(tmp_path / "scores")
    shouts = posts["text"].str.contains("HOAX")
    assert scores["reason_shouting"][shouts].min() > 1 and (scores["reason_shouting"][~shouts] == 0).all()

    predicted = detector.predict(posts["text"][:20], [corpus.parent / name for name in posts["image"][:20]])
    np.testing.assert_allclose(predicted["reason_shouting"], scores["reason_shouting"][:20], atol=1e-4)
    vaeclip.evaluate(store, model, tmp_path / "evaluation")
    assert ", shouting +" in (tmp_path / "evaluation/report.html").read_text()


class Length(View):
    def __init__(self, width):
        super().__init__(1)

    def forward(self, batch):
        return np.float32([[len(text or "") / 30] for text in batch.raw_texts]).reshape(-1, 1)


class LengthPath(LinearSource):
    name = "length"
    reason = "style"
    requires = ("text",)
    view_type = Length


def test_a_linear_source_brings_its_baseline_and_leaves_earlier_models_alone(tmp_path, store, model, monkeypatch):
    before = vaeclip.evaluate(store, model, tmp_path / "before")
    monkeypatch.setattr(catalogue, "BUILT_IN", [*catalogue.BUILT_IN, LengthPath])
    assert vaeclip.evaluate(store, model, tmp_path / "after") == before
    vaeclip.train(store, tmp_path / "model", **QUICK)
    baselines = vaeclip.evaluate(store, tmp_path / "model", tmp_path / "evaluation")["baselines"]
    assert list(baselines) == [*before["baselines"], "length"]
    test = table(store)[table(tmp_path / "model/posts.parquet")["side"] == "test"]
    assert baselines["length"]["auc"] == pytest.approx(roc_auc_score(test["label"] == "fake", test["text"].str.len()))
    assert json.loads((tmp_path / "model/model.json").read_text())["sources"][-1] == "length"


class Memoriser(EvidenceSource):
    """It is always right on the posts that it has learned from, and knows nothing of any others."""

    name = "memoriser"
    reason = "memory"
    requires = ("image",)
    trust = (0.0,)

    def __init__(self, width, classes):
        super().__init__(width, classes)
        self.register_buffer("images", torch.zeros(400, width))
        self.register_buffer("labels", torch.zeros(400, classes))

    def fit(self, fold):
        batch, labels, _ = fold.examples()
        self.images[: len(batch)] = batch.embeddings["image"]
        self.labels[: len(batch)] = torch.eye(self.classes)[labels]

    def forward(self, batch):
        is_same = (batch.embeddings["image"][:, None] == self.images).all(2)
        return Evidence.from_logits(10 * (is_same.float() @ self.labels)[:, None])


def test_the_calibrator_sees_only_evidence_on_posts_that_a_source_has_not_learned_from(tmp_path, store):
    settings = QUICK | {"folds": 3, "linear_paths": False}
    without = vaeclip.train(store, tmp_path / "without", **settings)
    detector = vaeclip.train(store, tmp_path / "model", evidence="test_evidence:Memoriser", **settings)
    assert detector.card.thresholds == without.card.thresholds
    vaeclip.score(store, tmp_path / "model", tmp_path / "scores")
    scores = table(tmp_path / "scores")
    assert ((scores["reason_memory"] != 0) == (scores["split"] == "train")).all()


def sources_fitted_by(store, group):
    settings = TrainSettings.of(QUICK | {"folds": 3, "evidence": SHOUTING})
    data = load_data(select(Store(store), settings).selection, settings)
    weights = fit_detector(data, settings, 0, Loop(group)).model.state_dict()
    return {name: values for name, values in weights.items() if not name.startswith("sources.network")}


def test_two_workers_share_out_the_folds_and_end_with_the_weights_of_one(tmp_path, store):
    one = sources_fitted_by(store, ProcessGroup())
    assert one["sources.shouting.folds.1.std"] != 1 and one["sources.ngrams.folds.0.coefficients"].any()
    torch.testing.assert_close(on_two_workers(sources_fitted_by, store, tmp_path), one, atol=0.02, rtol=0)


class Misshapen(EvidenceSource):
    name = reason = "misshapen"
    slopes = (0.0, 0.0)

    def forward(self, batch):
        return Evidence.from_features(torch.ones(len(batch), 1), self.classes)


class Undefined(Misshapen):
    def forward(self, batch):
        return Evidence.from_features(torch.full((len(batch), 2), torch.nan), self.classes)


class Namesake(Misshapen):
    name = "cue"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"evidence": "test_evidence:Misshapen"}, "gave logits and features of the shapes"),
        ({"evidence": "test_evidence:Undefined"}, "not finite"),
        ({"evidence": "test_evidence:Namesake"}, "needs a `reason`, and a `name`"),
        ({"evidence": "test_evidence:Length"}, "not a subclass of vaeclip.evidence.source.EvidenceSource"),
        ({"evidence": "absent:Source"}, "Cannot import the evidence absent:Source"),
        ({"evidence": "shouting"}, "--evidence: .*must be module:Class"),
        ({"evidence": SHOUTING, "preset": "vae-clip"}, "--calibrate: .*must be on"),
    ],
)
def test_a_mistake_in_a_custom_source_is_named(tmp_path, store, settings, cause):
    with pytest.raises(VaeclipError, match=cause):
        vaeclip.train(store, tmp_path / "model", linear_paths=False, **settings)


@given(st.lists(st.none() | st.text("ab字!", max_size=8), max_size=5))
def test_ngrams_are_counted_within_each_text(texts):
    counted = count_ngrams(texts)
    for row, text in enumerate(texts):
        framed = f"^{text}$" if text else ""
        grams = Counter(framed[at : at + n] for n in (1, 2, 3) for at in range(len(framed) - n + 1))
        assert sorted(counted[[row]].data) == pytest.approx(sorted(1 + math.log(n) for n in grams.values()))


def test_the_lack_of_an_image_is_made_independent_of_the_class():
    masks, labels = np.repeat([3, 3, 2, 2, 1], [50, 30, 10, 90, 5]), np.repeat([0, 1, 0, 1, 1], [50, 30, 10, 90, 5])
    weights = balance_across_modalities(masks, labels, np.ones(185), np.array([0.4, 0.6]))
    for mask in (2, 3):
        assert np.average(labels[masks == mask], weights=weights[masks == mask]) == pytest.approx(0.6)
    assert not weights[masks == 1].any()


def test_a_shift_of_prevalence_is_bayes_rule():
    shifted = shift_prevalence(tensor([[0.1, 0.9]]).log(), tensor([0.4, 0.6]), 0.02).softmax(1)
    odds = 9 / (0.6 / 0.4) * (0.02 / 0.98)
    assert shifted[0, 1].item() == pytest.approx(odds / (1 + odds))
