import copy
import dataclasses

import numpy as np
import pytest
import torch
from gradients import first_gradients, on_two_workers
from torch.nn.functional import normalize
from world import make_corpus, make_pairs, table

import vaeclip
from vaeclip.detector.fitting import fit_detector
from vaeclip.detector.settings import VerdictSettings
from vaeclip.jobs.settings import TrainSettings
from vaeclip.papers.matcher import Matcher
from vaeclip.papers.settings import MatcherSettings
from vaeclip.store.reader import Store
from vaeclip.training import loop as loops
from vaeclip.training.checkpoints import Checkpoints
from vaeclip.training.data import TrainingData
from vaeclip.training.loop import Loop
from vaeclip.training.matching import Matching
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.selection import select

QUICK = {"folds": 1, "epochs": 3, "style_epochs": 2, "matcher_epochs": 2}


@pytest.fixture(scope="module")
def posts(store):
    return TrainingData.load(select(Store(store), TrainSettings()).selection)


def probabilities(posts, loop=None, seed=0, **settings):
    model = fit_detector(posts, TrainSettings.of(QUICK | settings), seed, loop or Loop()).model
    scores = model.score(posts.sample_batch(np.arange(len(posts.sample))), VerdictSettings())
    return torch.tensor(scores["p_fake"].to_pylist())


def detector_stages(posts, group):
    found = {}
    robust = {"key_library": True, "pair_weights": "look-ahead", "matcher_batch_size": 33, "batch_size": 33}
    for name, settings in {
        "default": {},
        "robust": robust,
        "tiny batch": {"batch_size": 1, "style": "conv", "matcher": False},
    }.items():
        settings = TrainSettings.of(QUICK | settings)
        found[name] = first_gradients(lambda loop, settings=settings: fit_detector(posts, settings, 0, loop), group)
    return found


def test_two_workers_give_the_gradients_of_one(posts, tmp_path):
    one, two = detector_stages(posts, ProcessGroup()), on_two_workers(detector_stages, posts, tmp_path)
    assert list(one["default"]) == ["matcher", "style", "classifier"]
    assert all(gradient.abs().max() > 1e-4 for stages in one.values() for gradient in stages.values())
    torch.testing.assert_close(two, one, rtol=1e-3, atol=2e-5)


def test_a_seed_reproduces_the_result(posts):
    assert torch.equal(probabilities(posts), probabilities(posts))
    assert not torch.equal(probabilities(posts), probabilities(posts, seed=1))


@pytest.mark.parametrize("change", [{"gmm_threshold": 0.97}, {"kl_weight": 5}])
def test_both_searched_settings_act_on_the_default_model(posts, change):
    # Captions that half match, as real ones do. A threshold has nothing to decide where every pair is certain.
    texts = posts.embeddings["text"]
    share = np.linspace(0, 1, len(texts))[:, None]
    vague = normalize(torch.from_numpy(texts + share * np.roll(texts, 2, 0))).half().numpy()
    posts = dataclasses.replace(posts, embeddings=posts.embeddings | {"text": vague})
    defaults = {name: TrainSettings.model_fields[name].default for name in QUICK}
    assert (probabilities(posts, **defaults) - probabilities(posts, **defaults | change)).abs().max() > 1e-3


@pytest.mark.parametrize("saves", [3, 7, 13, 24])
def test_an_interrupted_training_continues_to_the_same_weights(posts, tmp_path, monkeypatch, saves):
    monkeypatch.setattr(loops, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(loops.time, "monotonic", lambda: 0)
    monkeypatch.setattr(loops, "max", min, raising=False)
    settings, steps, step = {"batch_size": 64, "matcher_batch_size": 64}, [], Loop._step
    monkeypatch.setattr(Loop, "_step", lambda *given: steps.append(1) or step(*given))
    wanted, whole = probabilities(posts, **settings), len(steps)

    saved = []

    def interrupt(url):
        saved.append(url)
        if len(saved) == saves:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        probabilities(posts, Loop(checkpoints=Checkpoints(str(tmp_path), on_save=interrupt)), **settings)
    assert torch.equal(probabilities(posts, Loop(checkpoints=Checkpoints(str(tmp_path))), **settings), wanted)
    assert len(steps) == 2 * whole


def test_training_stops_early_and_keeps_the_best_epoch(posts):
    history = fit_detector(
        posts, TrainSettings.of(QUICK | {"epochs": 200, "learning_rate": 0.03}), 0, Loop()
    ).card.history
    epochs = [record for record in history if record["stage"] == "classifier"]
    assert len(epochs) < 200 and epochs[-4]["kept"] and epochs[-4]["validation"] == min(r["validation"] for r in epochs)


def test_a_store_too_large_for_memory_is_mapped_from_disk(posts, monkeypatch):
    monkeypatch.setattr("vaeclip.training.data.IN_MEMORY_BYTES", 0)
    mapped = TrainingData.load(posts.selection)
    assert isinstance(mapped.embeddings["image"], np.memmap) and torch.equal(
        probabilities(mapped), probabilities(posts)
    )


def test_a_real_post_is_not_flagged_for_losing_its_image(tmp_path, encoder):
    """Only fake posts lack images here, and their texts give nothing away."""

    def edit(number, post):
        if number % 2:
            return post | {"text": post["text"].removesuffix(" HOAX"), "image": "" if number % 8 > 1 else post["image"]}
        return post

    corpus = make_corpus(
        tmp_path / "corpus",
        900,
        edit=lambda number, post: edit(number, post) if number % 2 == 0 or number < 600 else None,
    )
    detector = vaeclip.train(
        vaeclip.embed(corpus, tmp_path / "store", encoder=encoder, workers=0).url, tmp_path / "model"
    )
    new = vaeclip.embed(make_corpus(tmp_path / "new", 200, seed=1), tmp_path / "new-store", encoder=encoder)
    texts = table(new.url).query("label == 'real'")["text"]
    scores = detector.predict(texts, [b"corrupt"] * len(texts))
    assert set(scores["status"]) == {"image_unreadable"}
    assert (
        abs(scores["p_fake"].mean() - 0.4) < 0.1 and (scores["prediction"] == "fake").mean() < 0.15
    )  # 40% of train is fake


def matching(n=40, **settings):
    torch.manual_seed(0)
    images = normalize(torch.randn(n, 16))
    texts, matcher = normalize(images + 0.1 * torch.randn(n, 16)), Matcher(16)
    rows = np.arange(n)
    embeddings = {"image": images, "text": texts}
    task = Matching(
        encode=lambda modality, some: matcher.project(modality, embeddings[modality][some]),
        ids={"image": rows, "text": rows},
        train=rows,
        val=rows,
        scale=5.0,
        settings=MatcherSettings(**settings),
        group=ProcessGroup(),
    )
    return task, torch.optim.Adam(matcher.parameters(), 0.01), images @ texts.T * 5


def test_weights_apply_to_each_pair_before_averaging_and_the_library_has_a_gradient():
    task, optimizer, logits = matching(4, key_library=True)

    def each(rows):
        some = logits[rows][:, rows]
        return -(some.log_softmax(1).diag() + some.log_softmax(0).diag())

    batch = {
        "pairs": torch.arange(4),
        "weights": torch.tensor([1, 0, 0.5, 0]),
        "by_image": torch.tensor([1, 2, 3, 0]),
        "by_text": torch.tensor([2, -1, 0, -1]),
    }
    found = task.losses(batch, None, optimizer)
    torch.testing.assert_close(found["pairs"], each([0, 1, 2, 3]) @ batch["weights"] / 4)
    torch.testing.assert_close(found["library"], (each([1, 2, 3, 0]).sum() + each([2, 0]).sum()) / 4)
    torch.testing.assert_close(found["loss"], found["pairs"] + found["library"])
    found["library"].backward()
    assert max(p.grad.abs().max() for p in optimizer.param_groups[0]["params"]) > 1e-3


def test_the_twin_leaves_the_model_and_its_optimiser_as_they_were():
    task, optimizer, _ = matching(pair_weights="look-ahead")
    optimizer.param_groups[0]["lr"] = 0.1  # long enough a step to harm some key pairs
    batch = task.plan_epoch(torch.Generator().manual_seed(0))
    loops.optimizer_step(ProcessGroup(), optimizer, task.losses(batch, None, optimizer)["loss"])
    before = copy.deepcopy((optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]))
    weights = task.look_ahead(batch, optimizer)
    torch.testing.assert_close(
        (optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]), before, rtol=0, atol=0
    )
    assert weights.max() == 1 and 0 < weights.min() < 0.77


def test_known_fakes_stay_out_of_the_matcher(posts, monkeypatch):
    plans, plan = [], Matching.plan_epoch
    monkeypatch.setattr(Matching, "plan_epoch", lambda *given: plans.append(plan(*given)) or plans[-1])
    probabilities(posts, key_library=True)
    used = torch.cat([each[name] for each in plans for name in ("pairs", "by_image", "by_text")])
    assert len(used) and not posts.selection.labels[used[used >= 0]].any()


@pytest.fixture(scope="module")
def noisy_pairs(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("pairs")
    return vaeclip.embed(make_pairs(folder / "corpus", 600, shuffled=0.4), folder / "store", encoder=encoder).url


def test_unlabelled_pairs_train_the_matcher_alone_and_it_withstands_noise(noisy_pairs, tmp_path):
    found = {}
    for name, settings in {"default": {}, "plain": {"pair_weights": "none"}}.items():
        detector = vaeclip.train(
            noisy_pairs, tmp_path / name, matcher_learning_rate=0.02, matcher_epochs=12, patience=0, **settings
        )
        found[name] = vaeclip.evaluate(noisy_pairs, tmp_path / name, tmp_path / f"{name}-test")
    assert detector.classes == [] and found["default"]["n"] == 60
    assert (
        found["default"]["retrieval"]["image_to_text"]["r5"] > found["plain"]["retrieval"]["image_to_text"]["r5"] + 10
    )
    vaeclip.score(noisy_pairs, tmp_path / "default", tmp_path / "scores", top=5)
    mismatch = table(tmp_path / "scores")["mismatch_probability"]
    assert mismatch[:240].mean() > 0.6 and mismatch[240:].mean() < 0.3


@pytest.mark.parametrize("preset", ["default", "robust-matching"])
def test_an_empty_clean_set_gives_a_result_and_a_message(noisy_pairs, tmp_path, capsys, monkeypatch, preset):
    monkeypatch.setattr(Matching, "clean_probability", lambda self, rows, *_: np.zeros(len(rows), np.float32))
    detector = vaeclip.train(noisy_pairs, tmp_path, preset=preset, matcher_epochs=1)
    assert "clean set and the key library were empty" in capsys.readouterr().out
    assert all(values.isfinite().all() for values in detector.model.state_dict().values())


def test_audit_finds_the_shuffled_pairs(noisy_pairs, tmp_path):
    vaeclip.audit(noisy_pairs, tmp_path)
    pairs = table(tmp_path / "pairs")
    flagged = pairs["mismatch_probability"] >= 0.5
    assert len(pairs) == 600 and pairs["duplicate_group"].notna().all()
    assert flagged[:240].mean() > 0.7 and flagged[240:].mean() < 0.05
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") >= 20
