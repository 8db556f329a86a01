"""Running a command again: after posts have gone, after the corpus has moved, and to repair damage."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from world import QUICK, assert_same_rows, make_corpus, make_tar, snapshot, table, zero_the_middle

import vaeclip
from vaeclip import VaeclipError
from vaeclip.features import shards
from vaeclip.training.checkpoints import Checkpoints, SavedState


@pytest.fixture
def archive(tmp_path):
    """Ten days of ten posts. Each day numbers its posts and images alike."""
    for day in range(10):
        make_corpus(tmp_path / f"archive/day{day}", 10, seed=day)
    return tmp_path / "archive"


@pytest.mark.parametrize("job", ["embed", "score"])
def test_a_rerun_that_would_drop_many_posts_stops_until_it_is_confirmed(tmp_path, archive, encoder, model, job, capsys):
    def rerun(**settings):
        given = {"encoder": encoder} if job == "embed" else {"model": model}
        getattr(vaeclip, job)(archive, out=tmp_path / "out", **given | settings)

    rerun()
    posts = archive / "day0/posts.csv"
    posts.write_text("\n".join(posts.read_text().splitlines()[:-2]))
    rerun()
    assert "Removed 2 of 100 posts and 2 of 100 images" in capsys.readouterr().out
    before = snapshot(tmp_path / "out")
    for day in range(1, 10):
        shutil.rmtree(archive / f"day{day}")
    make_corpus(archive / "new", 100, seed=99, edit=lambda n, post: post | {"id": f"new{n}"})  # gains hide no loss
    for settings in ({}, {"overwrite": True}):
        with pytest.raises(VaeclipError, match="remove 90 of 98 posts.*--allow-removals"):
            rerun(**settings)
        assert snapshot(tmp_path / "out") == before
    rerun(allow_removals=True)
    assert len(table(tmp_path / "out")) == 108


def test_lost_images_stop_a_rerun_too_but_edits_do_not(tmp_path, archive, encoder, monkeypatch):
    out = tmp_path / "store"
    vaeclip.embed(archive, out, encoder=encoder)
    for posts in archive.glob("*/posts.csv"):
        posts.write_text(posts.read_text().replace(" over ", " above "))
    with monkeypatch.context() as patch, pytest.raises(VaeclipError, match="10 of 100 images"):
        build = shards.ShardDecoder.__init__  # this runs after the corpus has been read
        patch.setattr(
            shards.ShardDecoder,
            "__init__",
            lambda *given: ((archive / "day3/images").rename(tmp_path / "away"), build(*given))[1],
        )
        vaeclip.embed(archive, out, encoder=encoder)
    with pytest.raises(VaeclipError, match="0 of 100 posts and 10 of 100 images"):
        vaeclip.embed(archive, out, encoder=encoder)
    (tmp_path / "away").rename(archive / "day3/images")
    vaeclip.embed(archive, out, encoder=encoder)
    assert set(table(out)["status"]) == {"ok"} and table(out)["text"].str.contains(" above ").all()


def test_a_corpus_or_store_that_has_only_moved_is_not_encoded_again(tmp_path, archive, encoder, model, encoded):
    make_tar(archive / "more.tar", 5)
    store, scores, direct = (tmp_path / name for name in ("store", "scores", "direct"))
    vaeclip.embed(archive, store, encoder=encoder)
    vaeclip.score(store, model, scores)
    vaeclip.score(archive, model, direct)
    vaeclip.score(store.rename(store := tmp_path / "moved-store"), model, scores)
    encoded.clear()
    moved = shutil.copytree(archive, tmp_path / "moved", copy_function=shutil.copy)  # with new modification times
    shutil.rmtree(archive)
    assert vaeclip.embed(moved, store, encoder=encoder).manifest.root == str(moved)
    vaeclip.score(moved, model, direct)
    assert not encoded
    assert_same_rows(direct, scores)

    for day in range(10):
        make_corpus(tmp_path / f"another/day{day}", 11, seed=20 + day)
    with pytest.raises(VaeclipError, match="another corpus.*--overwrite"):
        vaeclip.embed(tmp_path / "another", store, encoder=encoder)
    assert vaeclip.embed(tmp_path / "another", store, encoder=encoder, overwrite=True).rows == 110
    with pytest.raises(VaeclipError, match="differs in: source"):
        vaeclip.score(store.rename(tmp_path / "third"), model, scores)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [zero_the_middle, truncate, lambda path: path.unlink()])
def test_a_damaged_store_or_scores_file_is_named_and_repaired(tmp_path, corpus, store, model, encoder, encoded, damage):
    copy, scores = shutil.copytree(store, tmp_path / "store"), tmp_path / "scores"
    damage(part := sorted(copy.glob("part-*"))[1])
    with pytest.raises(VaeclipError, match=f"{part.name} is missing or damaged"):
        vaeclip.score(copy, model, scores)
    vaeclip.embed(corpus, copy, encoder=encoder, shard_size=128)
    assert len(encoded) == len(table(part)) and snapshot(copy).keys() == snapshot(store).keys()
    assert_same_rows(copy, store)

    damage(copy / "_cues.json")
    with pytest.raises(VaeclipError, match="_cues.json is missing or damaged"):
        vaeclip.train(copy, tmp_path / "model", **QUICK)
    encoded.clear()
    vaeclip.embed(corpus, copy, encoder=encoder, shard_size=128)
    assert not encoded and (copy / "_cues.json").read_bytes() == (store / "_cues.json").read_bytes()

    vaeclip.score(copy, model, scores)
    whole = table(scores)
    damage(part := sorted(scores.glob("part-*"))[0])
    vaeclip.score(copy, model, scores)
    assert table(scores).equals(whole)


def test_other_programs_can_check_the_pages_too(tmp_path, store):
    part = min(store.glob("part-*"))
    vector = table(part)["image_embedding"][0].tobytes()
    (tmp_path / "part").write_bytes(part.read_bytes().replace(vector, bytes(len(vector))))
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(tmp_path / "part", page_checksum_verification=True)


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_part_without_a_checksum_is_checked_before_it_counts_as_done(tmp_path, corpus, store, encoder, is_complete):
    """As an earlier release, or a job that was killed, leaves them."""
    copy = shutil.copytree(store, tmp_path / "store")
    manifest = json.loads((copy / "_manifest.json").read_text())
    del manifest["files"]
    (copy / "_manifest.json").write_text(json.dumps(manifest | {"complete": is_complete}))
    first, second, *_ = sorted(copy.glob("part-*"))
    truncate(first)
    pq.write_table(pq.read_table(second), second, compression="none", use_dictionary=False)
    zero_the_middle(second)
    vaeclip.embed(corpus, copy, encoder=encoder, shard_size=128)
    assert_same_rows(copy, store)


def test_a_damaged_model_file_is_named_and_repaired(tmp_path, store, other_model):
    for name in ("model.json", "weights.safetensors", "baselines.safetensors", "posts.parquet"):
        copy = shutil.copytree(other_model, tmp_path / "model", dirs_exist_ok=True)
        zero_the_middle(copy / name)
        with pytest.raises(VaeclipError, match=f"{name} is missing or damaged"):
            vaeclip.evaluate(store, copy, tmp_path / "evaluation")
    vaeclip.train(store, copy, seed=1, **QUICK)
    assert snapshot(copy) == snapshot(other_model)


def test_a_damaged_checkpoint_is_not_continued_from(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))
    checkpoints.save(
        "stage", SavedState({"epoch": 3}, {"best": {"weights": torch.ones(10_000), "step": torch.tensor(1.0)}})
    )
    assert checkpoints.load("stage").progress == {"epoch": 3}
    zero_the_middle(tmp_path / "stage.safetensors")
    assert checkpoints.load("stage") is None
