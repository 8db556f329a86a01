import signal
import subprocess

import pytest
import torch
import transformers
from gradients import first_gradients, on_two_workers
from servers import wait_for
from world import CHECKPOINTS, VAECLIP, make_encoder, make_pairs, table

import vaeclip
from vaeclip import VaeclipError
from vaeclip.features.checkpoint import FAMILIES, find_checkpoint
from vaeclip.settings import FinetuneSettings
from vaeclip.training.finetuning import Finetuning, Preparer
from vaeclip.training.loop import Loop
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.selection import select


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return make_pairs(tmp_path_factory.mktemp("pairs"), 600, shuffled=0.25)


def prepared(pairs, encoder, folder, **settings):
    settings = FinetuneSettings.of({"precision": "fp32", "matcher_batch_size": 15} | settings)
    store = vaeclip.embed(pairs, folder / "store", encoder=encoder, precision="fp32")
    job = Finetuning.plan(
        select(store, settings, True)[0], settings, find_checkpoint(encoder), str(pairs.parent), str(folder)
    )
    list(map(Preparer(job, "cpu", 1), job.chunks()))
    return job


def gradient(job, team):
    return first_gradients(lambda loop: job.train(f"{job.scratch}/saved", loop), team)["matcher"]


def test_two_workers_give_the_gradients_of_one_in_every_layer(tmp_path, pairs, encoder):
    job = prepared(pairs, encoder, tmp_path, layers="all", preset="robust-matching", gmm_threshold=0.5)
    assert "test" not in set(table(job.pairs.store.url)["split"][job.pairs.rows])
    one = gradient(job, ProcessGroup())
    assert len(one) > 40_000 and one.abs().max() > 0.01
    torch.testing.assert_close(on_two_workers(gradient, job, tmp_path), one, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_frozen_blocks_computed_once_give_the_same_gradients(tmp_path, family):
    job = prepared(
        make_pairs(tmp_path / "pairs", 40), make_encoder(tmp_path / "encoder", family), tmp_path, pair_weights="none"
    )
    afresh = Finetuning(**vars(job) | {"frozen_once": False})
    list(map(Preparer(afresh, "cpu", 1), afresh.chunks()))
    assert (
        job.frozen_once
        and torch.cosine_similarity(gradient(job, ProcessGroup()), gradient(afresh, ProcessGroup()), dim=0) > 0.999
    )


def test_a_killed_run_resumes_and_retrieval_improves_despite_noise(tmp_path, pairs, corpus, model):
    start, out = make_encoder(tmp_path / "start", seed=3), tmp_path / "tuned"
    # A random encoder cannot tell clean pairs from noise yet, so all of them count, by their influence.
    flags = [
        "--encoder",
        start,
        "--layers=all",
        "--matcher-learning-rate=2e-3",
        "--matcher-epochs=14",
        "--pair-weights=look-ahead",
        "--patience=14",
    ]
    program = "import vaeclip.cli, vaeclip.training.loop as loop; loop.CHECKPOINT_SECONDS = 0.5; vaeclip.cli.main()"
    with subprocess.Popen(
        [VAECLIP[0], "-c", program, "finetune", pairs, "--out", out, "--workers=0", *flags]
    ) as process:
        wait_for(lambda: list(out.glob(f"{CHECKPOINTS}/*/*.safetensors")), process)
        process.send_signal(signal.SIGKILL)
    with pytest.raises(VaeclipError, match="unfinished"):
        find_checkpoint(str(out))
    (checkpoint,) = out.glob(f"{CHECKPOINTS}/*/*.safetensors")
    loop = Loop(scratch=str(checkpoint.parent))
    progress, tensors = loop.load(checkpoint.stem)
    progress["history"][0]["marked"] = 1  # survives only if the run continues from this file
    loop.save(checkpoint.stem, progress, {"": tensors})

    history = vaeclip.finetune(
        pairs,
        out,
        encoder=start,
        layers="all",
        matcher_learning_rate=2e-3,
        matcher_epochs=14,
        pair_weights="look-ahead",
        patience=14,
        workers=2,
    )
    assert history[0]["marked"] and [record["epoch"] for record in history] == list(range(15))
    assert history[-1]["recall_sum"] > history[0]["recall_sum"] + 150
    assert isinstance(transformers.AutoModel.from_pretrained(out), transformers.SiglipModel)
    assert vaeclip.run(corpus, tmp_path / "run", encoder=out, folds=1)["auc"] > 0.7
    with pytest.raises(VaeclipError, match="needs the encoder"):
        vaeclip.score(tmp_path / "run/store", model, tmp_path / "scores")


def test_only_the_last_blocks_change_and_harm_is_not_kept(tmp_path, pairs, encoder, capsys):
    settings = {"encoder": encoder, "matcher_learning_rate": 0.3, "matcher_epochs": 1, "workers": 0}
    vaeclip.finetune(pairs, tmp_path / "best", **settings)
    assert "No epoch beat the starting weights" in capsys.readouterr().out
    assert find_checkpoint(str(tmp_path / "best")).weights == find_checkpoint(encoder).weights
    vaeclip.finetune(pairs, tmp_path / "last", patience=0, **settings)
    before, after = (
        transformers.AutoModel.from_pretrained(folder).state_dict() for folder in (encoder, tmp_path / "last")
    )
    changed = {".".join(name.split(".")[:4]) for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"vision_model.encoder.layers.1", "text_model.encoder.layers.1"}
