import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from vaeclip.detector.thresholds import threshold_table
from vaeclip.evaluation import metrics
from vaeclip.papers.retrieval import recalls, retrieval_ranks
from vaeclip.review.spreadsheet import spreadsheet


@given(st.integers(0, 999), st.sampled_from([2, 3]))
def test_weighted_figures_equal_scikit_learns(seed, classes):
    rng = np.random.default_rng(seed)
    labels, weights = np.arange(60) % classes, rng.integers(1, 4, 60).astype(float)
    probabilities = rng.multinomial(8, np.ones(classes) / classes, 60) / 8  # with many ties
    predicted, given_weights = probabilities.argmax(1), {"sample_weight": weights}
    wanted = [
        sk.accuracy_score(labels, predicted, **given_weights),
        sk.roc_auc_score(
            labels, probabilities if classes > 2 else probabilities[:, 1], multi_class="ovr", **given_weights
        ),
        sk.f1_score(labels, predicted, average="macro", **given_weights),
        sk.average_precision_score(labels > 0, 1 - probabilities[:, 0], **given_weights),
        *np.array(sk.precision_recall_fscore_support(labels, predicted, **given_weights)[:3]).T.ravel(),
    ]
    np.testing.assert_allclose(metrics.RankedPredictions(labels, probabilities).figures(weights), wanted)


def test_copies_of_a_post_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(2, size=50), rng.dirichlet([1, 1], 50)
    once, copied = (
        metrics.summarise(labels[rows], probabilities[rows], rows, ["real", "fake"])
        for rows in (np.arange(50), np.arange(1000) % 50)
    )
    low, high = once["intervals"]["accuracy"]
    assert copied["intervals"]["accuracy"] == pytest.approx([low, high]) and 0.2 < high - low < 0.35


def test_the_threshold_table_and_the_calibration_error():
    suspect, suspicion = (
        np.array([1, 1, 1, 1, 0, 0, 0, 0], bool),
        np.array([0.95, 0.95, 0.95, 0.05, 0.95, 0.05, 0.05, 0.05]),
    )
    row = threshold_table(suspect, suspicion, np.ones(8), 0.5)[2]
    assert [row[name] for name in ("threshold", "precision", "recall", "false_positive_rate", "share_flagged")] == [
        0.5,
        0.75,
        0.75,
        0.25,
        0.5,
    ]
    assert row["precision_at_prevalence"]["0.01"] == pytest.approx(0.0075 / (0.0075 + 0.2475))
    assert metrics.calibration_error(suspect, suspicion) == pytest.approx(0.2)


def test_retrieval_with_several_captions_an_image():
    images = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    texts = torch.tensor([[1.0, 0], [0.1, 0.9], [0.2, 0.8], [0.3, 0.7]])
    ids = {"image": np.array([0, 0, 1, 1]), "text": np.arange(4)}
    found = recalls(retrieval_ranks({"image": images, "text": texts}, ids))
    assert (found["image_to_text"]["r1"], found["text_to_image"]["r1"], found["image_to_text"]["r5"]) == (50, 75, 100)
    tied = recalls(retrieval_ranks({"image": images * 0, "text": texts}, ids))
    assert tied["text_to_image"]["r1"] == 0


def test_no_cell_of_a_spreadsheet_is_a_formula():
    lines = spreadsheet(["text"], [["=1+1"], ["\t@SUM(1)"], ["a;=1"], [-0.5]]).decode().splitlines()
    assert lines == ['\ufeff"text"', '"\'=1+1"', '"\'\t@SUM(1)"', '"a;=1"', "-0.5"]
