import dataclasses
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
from vaeclip.features.checkpoint import IMAGE_TEXT, find_checkpoint
from vaeclip.jobs.settings import FinetuneSettings
from vaeclip.training.checkpoints import Checkpoints
from vaeclip.training.finetuning import finetune_encoder
from vaeclip.training.prepared import ChunkWriter, PreparedPairs
from vaeclip.training.process_group import ProcessGroup
from vaeclip.training.selection import select


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return make_pairs(tmp_path_factory.mktemp("pairs"), 600, shuffled=0.25)


def prepare(pairs, encoder, folder, layers):
    store = vaeclip.embed(pairs, folder / "store", encoder=encoder, precision="fp32")
    selection = select(store, FinetuneSettings(), pairs_only=True).selection
    return PreparedPairs.plan(selection, find_checkpoint(encoder), layers, root=str(pairs.parent), folder=str(folder))


def written(prepared, **settings):
    list(map(ChunkWriter(prepared, "cpu", 1), prepared.chunks()))
    return prepared, FinetuneSettings.of({"matcher_batch_size": 15} | settings)


def gradient(job, group):
    prepared, settings = job

    def train(loop):
        finetune_encoder(prepared, f"{prepared.folder}/saved", loop, settings=settings, seed=0, precision="fp32")

    return first_gradients(train, group)["matcher"]


def test_two_workers_give_the_gradients_of_one_in_every_layer(tmp_path, pairs, encoder):
    prepared = prepare(pairs, encoder, tmp_path, "all")
    assert "test" not in set(table(prepared.pairs.store.url)["split"][prepared.pairs.rows])
    job = written(prepared, preset="robust-matching", gmm_threshold=0.5)
    one = gradient(job, ProcessGroup())
    assert len(one) > 40_000 and one.abs().max() > 0.01
    torch.testing.assert_close(on_two_workers(gradient, job, tmp_path), one, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", IMAGE_TEXT.families)
def test_the_frozen_blocks_computed_once_give_the_same_gradients(tmp_path, family):
    once = prepare(make_pairs(tmp_path / "pairs", 40), make_encoder(tmp_path / "encoder", family), tmp_path, 1)
    afresh = dataclasses.replace(once, holds_hidden=False)
    gradients = [gradient(written(prepared, pair_weights="none"), ProcessGroup()) for prepared in (once, afresh)]
    assert once.holds_hidden and torch.cosine_similarity(*gradients, dim=0) > 0.999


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
    checkpoints = Checkpoints(str(checkpoint.parent))
    state = checkpoints.load(checkpoint.stem)
    state.progress["history"][0]["marked"] = 1  # survives only if the run continues from this file
    checkpoints.save(checkpoint.stem, state)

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
