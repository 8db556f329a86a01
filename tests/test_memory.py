"""A model remembers its labelled posts, and `score --labels` applies new verdicts."""

import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from world import QUICK, claim, make_corpus, table, write_csv

import vaeclip
from vaeclip import VaeclipError
from vaeclip.copies.relations import Relation
from vaeclip.evidence.known import Links, apply_links


def scores_by_id(store, model, out, **settings):
    vaeclip.score(store, model, out, **settings)
    return table(out).set_index("id")


@pytest.fixture(scope="module")
def world(home, encoder):
    """Labels have nothing to do with content here, so only memory can tell them."""

    def edit(number, post):
        split = "train" if number < 120 else "val" if number < 150 else "test"
        return post | {"text": claim(number), "label": "fake" if number % 4 < 2 else "real", "split": split}

    folder = home / "remembered"
    corpus = make_corpus(folder, 190, edit=edit)
    copies = [
        {"id": "repost", "text": f"RT @someone: {claim(0).upper()}! https://t.co/x", "image": "images/0.png"},
        {"id": "image", "text": claim(500), "image": "images/0.png"},
        {"id": "text", "text": claim(0)},
        {"id": "copy-of-test", "text": claim(160), "image": "images/160.png"},
        {"id": "blank"},
    ]
    pd.concat([pd.read_csv(corpus), pd.DataFrame(copies)]).to_csv(corpus, index=False)
    vaeclip.embed(corpus, folder / "store", encoder=encoder, shard_size=64)
    vaeclip.train(folder / "store", folder / "model", **QUICK)
    vaeclip.train(folder / "store", folder / "forgetful", remember=False, **QUICK)
    return folder


def test_remembered_posts_and_reposts_get_their_label_and_no_other_score_moves(tmp_path, world):
    scores = scores_by_id(world / "store", world / "model", tmp_path / "scores")
    plain = scores_by_id(world / "store", world / "forgetful", tmp_path / "plain")
    labels = table(world / "store").set_index("id")["label"]
    assert (scores["prediction"][:150] == labels[:150]).all() and (plain["prediction"][:150] != labels[:150]).any()
    assert scores.loc["repost", "p_fake"] > 0.99 and scores.loc["repost", "reason_known"] > 3
    found = scores.loc[["repost", "image", "text"], ["known_id", "known_kind"]].to_numpy().tolist()
    assert found == [["p0", "post"], ["p0", "image"], ["p0", "text"]]
    assert plain.loc["image", "p_fake"] < scores.loc["image", "p_fake"] < 0.95

    unknown = scores["known_id"].isna()
    assert unknown[150:190].all() and unknown["copy-of-test"]  # test posts are never remembered
    pd.testing.assert_frame_equal(scores[unknown], plain[unknown], check_exact=True)


def test_prevalence_does_not_talk_a_verdict_away(tmp_path, world):
    scores = scores_by_id(world / "store", world / "model", tmp_path / "scores", prevalence=0.0001)
    assert scores.loc["repost", "p_fake"] > 0.99 and scores["p_fake"][150:190].max() < 0.1


def test_predict_and_the_mlflow_model_remember(world):
    posts = pd.DataFrame({"text": [claim(0), claim(2)], "image": [str(world / f"images/{n}.png") for n in (0, 2)]})
    run = mlflow.search_runs(
        experiment_names=["vaeclip"], filter_string=f"params.model = '{world}/model' and tags.mlflow.runName = 'train'"
    )["run_id"][0]
    for model in (vaeclip.Detector.load(world / "model"), mlflow.pyfunc.load_model(f"runs:/{run}/model")):
        scores = model.predict(posts)
        assert scores[["prediction", "known_id"]].to_numpy().tolist() == [["fake", "p0"], ["real", "p2"]]


def test_a_preset_remembers_nothing(tmp_path, world):
    vaeclip.train(world / "store", tmp_path / "model", preset="vae-clip", **QUICK)
    assert scores_by_id(world / "store", tmp_path / "model", tmp_path / "scores")["known_id"].isna().all()


def test_new_verdicts_reach_copies_and_replace_remembered_ones(tmp_path, world):
    def scores(*verdicts):
        labels = write_csv(tmp_path / "labels.csv", [{"id": name, "label": label} for name, label in verdicts])
        return scores_by_id(world / "store", world / "model", tmp_path / "scores", labels=labels)

    found = scores(("p160", "fake"), ("p0", "real"), ("blank", "fake"))
    assert found.loc[["p160", "blank", "p0"], "p_fake"].tolist() == [1, 1, 0]
    assert found.loc["copy-of-test", "p_fake"] > 0.99 and found.loc["repost", "p_fake"] < 0.01
    assert scores(("p160", "real")).loc["copy-of-test", "p_fake"] < 0.01  # the same command follows an edited table
    assert 0.3 <= scores(("p160", "real"), ("p160", "fake")).loc["copy-of-test", "p_fake"] <= 0.7
    with pytest.raises(VaeclipError, match=r"\['satire'\] are not among the model's classes"):
        scores(("p160", "satire"))


@pytest.mark.parametrize("agree", [True, False])
def test_a_shared_image_counts_as_much_as_such_copies_agree(tmp_path, encoder, agree):
    def edit(number, post):
        label = None if number % 3 == 2 else "fake" if (number // 3 if agree else number) % 2 else "real"
        return post | {"text": claim(number), "image": f"images/{number - number % 3}.png", "label": label}

    vaeclip.embed(make_corpus(tmp_path / "corpus", 300, edit=edit), tmp_path / "store", encoder=encoder)
    vaeclip.train(tmp_path / "store", tmp_path / "model", **QUICK)
    scores = scores_by_id(tmp_path / "store", tmp_path / "model", tmp_path / "scores")[2::3]
    scores = scores[scores["known_kind"] == "image"]
    confidence = scores[["p_real", "p_fake"]].max(axis=1)
    assert len(scores) > 50 and (confidence.min() > 0.95 if agree else scores["reason_known"].abs().max() < 0.01)


def test_evaluate_sets_remembered_copies_apart(tmp_path, world):
    labels = write_csv(tmp_path / "labels.csv", [{"id": name, "label": "fake"} for name in ("repost", "image", "text")])
    before, after, forgetful = (
        vaeclip.evaluate(world / "store", world / model, tmp_path / f"out-{number}", labels=given)["slices"]
        for number, (model, given) in enumerate([("model", None), ("model", labels), ("forgetful", labels)])
    )
    assert after["near_copy_in_train"]["yes"]["n"] == before["near_copy_in_train"]["yes"]["n"] + 3
    assert after["near_copy_in_train"]["no"] == forgetful["near_copy_in_train"]["no"]


def test_a_released_model_takes_verdicts(tmp_path, released):
    store, model = shutil.copytree(released / "store", tmp_path / "store"), released / "three-classes/model"
    label = vaeclip.Detector.load(model).classes[2]
    labels = write_csv(tmp_path / "labels.csv", [{"id": "p4", "label": label}])
    assert scores_by_id(store, model, tmp_path / "scores", labels=labels).loc["p4", f"p_{label}"] == 1


links = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 7), st.integers(-1, 2), st.floats(0, 1)), max_size=12)


def as_links(some):
    posts, relations, labels, weights = np.array(some).reshape(-1, 4).T
    ids = np.array([f"k{n}" for n in range(len(some))], object)
    return Links(posts.astype(int), relations.astype(np.int8), labels.astype(int), weights, ids)


@given(links, st.integers(0, 99))
def test_links_keep_probabilities_whole_in_any_order_and_leave_other_posts_alone(some, seed):
    before = np.random.default_rng(seed).dirichlet([0.5] * 3, 4).astype(np.float32)
    after = apply_links(before, as_links(some)).probabilities
    np.testing.assert_allclose(after.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(after, apply_links(before, as_links(some[::-1])).probabilities, atol=1e-6)
    assert after.min() >= 0 and (after[3] == before[3]).all()


@given(st.integers(1, 5), st.integers(1, 5), st.floats(0, 1))
def test_reposts_that_conflict_give_no_confident_verdict(real, fake, suspicion):
    some = [(0, Relation.REPOST, label, 0.999) for label in [0] * real + [1] * fake]
    assert apply_links(np.array([[1 - suspicion, suspicion]]), as_links(some)).probabilities.max() < 0.7
