"""Embedding and scoring: statuses, resuming, growing archives and refusals."""

import io
import json
import os
import random
import runpy
import shutil
from collections import Counter
from itertools import zip_longest
from pathlib import Path
from unittest import mock

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st
from world import assert_same_rows, make_corpus, make_encoder, make_tar, picture, table, write_csv

import vaeclip
from vaeclip import VaeclipError
from vaeclip.features import shards
from vaeclip.features.backbone import Backbone
from vaeclip.manifest import Part, PartsManifest
from vaeclip.review import changes
from vaeclip.store import staging
from vaeclip.store.outputs import Output
from vaeclip.store.parts import write_part


def test_the_store_opens_in_pandas_and_duckdb(store):
    posts = table(store)
    assert list(posts["id"]) == [f"p{n}" for n in range(400)] and posts["key"].is_unique and "reposts" in posts
    vectors = np.stack(posts["image_embedding"])
    assert vectors.dtype == np.float16 and np.allclose(np.linalg.norm(vectors.astype(float), axis=1), 1, atol=2e-3)
    assert duckdb.sql(f"select count(distinct key) from '{store}/**/*.parquet'").fetchall() == [(400,)]


def test_every_row_gets_a_score_row_and_a_status(tmp_path, corpus, model):
    shutil.copy(corpus.parent / "images/0.png", tmp_path / "wrong-extension.jpg")
    (tmp_path / "bad.jpg").write_text("<html>404</html>")
    cases = {
        ("red", "wrong-extension.jpg"): "ok",
        ("red", ""): "no_image",
        ("", "wrong-extension.jpg"): "no_text",
        ("red", "bad.jpg"): "image_unreadable",
        ("red", "gone.jpg|wrong-extension.jpg"): "image_missing",
        ("x" * 200_001, "wrong-extension.jpg"): "text_too_long",
        ("", "gone.jpg"): "image_missing,no_text",
    }
    posts = write_csv(tmp_path / "posts.csv", [{"id": "same", "text": text, "image": image} for text, image in cases])
    summary = vaeclip.score(posts, model, tmp_path / "scores")
    scores = table(tmp_path / "scores")
    assert list(scores["status"]) == list(cases.values()) == list(summary["status"])
    assert list(scores["p_fake"].isna()) == list(scores["prediction"].isna()) == [False] * 6 + [True]
    assert list(scores["similarity"].notna()) == [True, False, False, False, True, False, False]
    assert scores["p_fake"][1] == scores["p_fake"][3] and scores["p_fake"][2] == scores["p_fake"][5]
    assert duckdb.sql(f"select count(*) from '{tmp_path}/scores/**/*.parquet'").fetchall() == [(7,)]


def test_mostly_missing_images_stop_the_job_before_encoding(tmp_path, encoder):
    corpus = make_corpus(
        tmp_path / "corpus", 10, edit=lambda n, post: post | {"image": f"elsewhere/{n}.png"} if n > 3 else post
    )
    with pytest.raises(
        VaeclipError, match=f"6 of the 10 images.*elsewhere/4.png.*{corpus.parent}.*--allow-missing-images"
    ):
        vaeclip.embed(corpus, tmp_path / "store", encoder=encoder)
    assert not list(tmp_path.glob("store/*"))
    assert vaeclip.embed(corpus, tmp_path / "store", encoder=encoder, allow_missing_images=True).rows == 10


class Failing(LocalFileSystem):
    protocol, cachable, failures = "failing", False, 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("failing://"))

    def cat_file(self, path, *arguments):
        if path.endswith("/30.png") and Failing.failures:
            Failing.failures -= 1
            raise PermissionError("The provided token has expired")
        return super().cat_file(path, *arguments)


def test_a_storage_error_is_retried_then_fails_the_job_and_costs_no_image(tmp_path, encoder, encoded, monkeypatch):
    fsspec.register_implementation("failing", Failing, clobber=True)
    monkeypatch.setattr(Failing, "failures", 6)
    corpus, settings = f"failing://{make_corpus(tmp_path / 'corpus', 40)}", {"encoder": encoder, "shard_size": 16}
    with pytest.raises(VaeclipError, match="30.png.*token has expired"):
        vaeclip.embed(corpus, tmp_path / "store", **settings)
    with pytest.raises(VaeclipError, match="unfinished"):
        vaeclip.audit(tmp_path / "store", tmp_path / "audit")
    encoded.clear()
    vaeclip.embed(corpus, tmp_path / "store", **settings)
    assert list(table(tmp_path / "store")["status"]) == ["ok"] * 40 and len(encoded) <= 17


@pytest.mark.parametrize("name", ["posts.csv", "0.tar"])
def test_a_source_that_fails_in_the_middle_is_read_on(tmp_path, encoder, monkeypatch, name):
    make_corpus(tmp_path, 300)
    make_tar(tmp_path / "0.tar", 300)
    opened, failures = LocalFileSystem._open, [ConnectionResetError("Connection reset by peer")] * 2

    class Flaky(io.FileIO):
        def readinto(self, buffer):
            if self.tell() > 8192 and failures:
                raise failures.pop()
            return super().readinto(memoryview(buffer)[:512])

    def flaky_open(self, path, *arguments, **options):
        return io.BufferedReader(Flaky(path)) if path.endswith(name) else opened(self, path, *arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "_open", flaky_open)
    vaeclip.embed(tmp_path / name, tmp_path / "store", encoder=encoder, shard_size=64)
    assert not failures and list(table(tmp_path / "store")["status"]) == ["ok"] * 300


def test_a_growing_archive_redoes_only_what_changed(tmp_path, model, encoded):
    archive, settings = tmp_path / "archive", {"shard_size": 16}
    for seed, name in enumerate("abc"):
        make_corpus(archive / name, 40, seed)
    (archive / "a/images/5.png").rename(tmp_path / "late.png")
    vaeclip.score(archive, model, tmp_path / "scores", **settings)
    encoded.clear()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("scores/part-*")}
    vaeclip.score(archive, model, tmp_path / "scores", **settings)
    assert not encoded and before == {path: path.stat().st_mtime_ns for path in tmp_path.glob("scores/part-*")}

    (tmp_path / "late.png").rename(archive / "a/images/5.png")
    picture("red", "red", random.Random(0)).save(archive / "a/images/35.png")
    header, *rows = (archive / "b/posts.csv").read_text().splitlines()
    (archive / "b/posts.csv").write_text("\n".join([header, "new,blue over red,images/0.png,real,1", *rows]))
    shutil.rmtree(archive / "c")
    make_corpus(archive / "d", 3, seed=9)
    vaeclip.score(archive, model, tmp_path / "scores", allow_removals=True, **settings)
    assert len(encoded) == 1 + 1 + 3
    vaeclip.score(archive, model, tmp_path / "fresh", **settings)
    assert_same_rows(tmp_path / "scores", tmp_path / "fresh")
    assert len(table(tmp_path / "scores")) == 40 + 41 + 3


def test_posts_are_not_encoded_again_when_their_rows_move_far_or_their_file_is_renamed(tmp_path, encoder, encoded):
    corpus, settings = make_corpus(tmp_path / "archive", 120), {"encoder": encoder, "shard_size": 8}
    header, *rows = corpus.read_text().splitlines()
    corpus.write_text("\n".join([header, *rows[50:]]))
    vaeclip.embed(corpus.parent, tmp_path / "store", **settings)
    encoded.clear()
    corpus.unlink()
    corpus.with_name("newest-first.csv").write_text("\n".join([header, *rows]))
    vaeclip.embed(corpus.parent, tmp_path / "store", **settings)
    assert len(encoded) == 50
    vaeclip.embed(corpus.parent, tmp_path / "fresh", **settings)
    assert_same_rows(tmp_path / "store", tmp_path / "fresh")


def test_unchanged_shards_of_an_archive_are_not_read_again(tmp_path, encoder, monkeypatch):
    archive, out, read, stage = tmp_path / "archive", tmp_path / "store", [], staging.Stager.__call__
    monkeypatch.setattr(
        staging.Stager, "__call__", lambda self, asked: read.append(asked.source.name) or stage(self, asked)
    )

    def reads(out=out):
        read.clear()
        vaeclip.embed(archive, out, encoder=encoder, shard_size=8, allow_removals=True)
        return read

    first, _, last = (make_tar(archive / f"{seed}.tar", 10, seed) for seed in range(3))
    last.write_bytes(last.read_bytes()[:5000])
    with pytest.raises(VaeclipError, match="2.tar is damaged"):
        reads()
    make_tar(last, 10, 2)
    assert reads() == ["2.tar"] and reads() == []

    before = first.stat()
    os.utime(make_tar(first, 10, seed=7), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first.stat().st_size == before.st_size and reads() == ["0.tar"]
    next(out.glob("part-1_tar*")).unlink()
    assert reads() == ["1.tar"]
    write_csv(archive / "more.csv", [{"text": "red", "new_column": "x"}])
    assert len(reads()) == 4 == len(reads(tmp_path / "fresh"))
    assert_same_rows(out, tmp_path / "fresh")


def while_encoding(monkeypatch, action):
    """Do something after the corpus has been read, and before any image is."""
    build = shards.ShardDecoder.__init__
    monkeypatch.setattr(shards.ShardDecoder, "__init__", lambda *arguments: (action(), build(*arguments))[1])


def test_an_image_that_is_away_during_the_job_is_picked_up_by_the_next(tmp_path, model, encoded, monkeypatch):
    corpus, image = make_corpus(tmp_path / "corpus", 8), tmp_path / "corpus/images/3.png"
    with monkeypatch.context() as patch:
        while_encoding(patch, lambda: image.rename(tmp_path / "away"))
        assert vaeclip.score(corpus, model, tmp_path / "scores")["status"] == {"ok": 7, "image_missing": 1}
    (tmp_path / "away").rename(image)
    encoded.clear()
    assert vaeclip.score(corpus, model, tmp_path / "scores")["status"] == {"ok": 8} and len(encoded) == 1
    assert len(table(tmp_path / "scores")) == 8


def test_a_tar_that_is_rewritten_during_the_job_gives_no_post_another_image(tmp_path, encoder, monkeypatch):
    archive = make_tar(tmp_path / "0.tar", 5)
    with monkeypatch.context() as patch, pytest.raises(VaeclipError, match="0.tar changed while the job ran"):
        while_encoding(patch, lambda: make_tar(archive, 5, seed=1))
        vaeclip.embed(archive, tmp_path / "store", encoder=encoder)
    for name in ("store", "fresh"):
        vaeclip.embed(archive, tmp_path / name, encoder=encoder)
    assert_same_rows(tmp_path / "store", tmp_path / "fresh")


def test_a_file_name_that_is_not_unicode_is_named(tmp_path, encoder):
    (tmp_path / "corpus").mkdir()
    for suffix in (".jpg", ".txt"):
        (tmp_path / "corpus" / os.fsdecode("图".encode("gbk")[:1] + suffix.encode())).write_text("red")
    with pytest.raises(VaeclipError, match="is not UTF-8. Rename"):
        vaeclip.embed(tmp_path / "corpus", tmp_path / "store", encoder=encoder)


def test_another_job_or_encoder_is_refused(tmp_path, corpus, store, model, encoder):
    other, small = make_encoder(tmp_path / "other", seed=1), make_corpus(tmp_path / "small", 4)
    vaeclip.embed(small, out := tmp_path / "store", encoder=encoder)
    (out / "_notes.txt").write_text("mine")
    with pytest.raises(VaeclipError, match="differs in: encoder.*--overwrite"):
        vaeclip.embed(small, out, encoder=other)
    vaeclip.embed(small, out, encoder=other, overwrite=True)
    assert (out / "_notes.txt").exists()
    for job in (vaeclip.score, vaeclip.evaluate):
        with pytest.raises(VaeclipError, match="needs the encoder"):
            job(out, model, tmp_path / "scores")
    with pytest.raises(VaeclipError, match="differs in: kl_weight"):
        vaeclip.train(store, model, folds=3, kl_weight=1)
    with pytest.raises(VaeclipError, match="another kind"):
        vaeclip.train(store, out, overwrite=True)
    with pytest.raises(VaeclipError, match="other files"):
        vaeclip.embed(small, small.parent / "images", encoder=encoder, overwrite=True)
    vaeclip.score(store, model, tmp_path / "scores")
    with pytest.raises(VaeclipError, match="differs in: threshold"):
        vaeclip.score(store, model, tmp_path / "scores", threshold=0.9)


def test_a_newer_format_is_refused(tmp_path, model):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "_manifest.json").write_text(
        json.dumps(json.loads((copy / "_manifest.json").read_text()) | {"format_version": 99})
    )
    with pytest.raises(VaeclipError, match="Upgrade vaeclip"):
        vaeclip.Detector.load(copy)


@pytest.mark.parametrize(("name", "field"), [("_manifest.json", "encoder"), ("model.json", "classes")])
def test_a_manifest_or_card_of_the_wrong_shape_is_named(tmp_path, released, name, field):
    path = shutil.copytree(released / "vae-clip/model", tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: 7}))
    with pytest.raises(VaeclipError, match=f"{name} is .*damaged .{field}"):
        vaeclip.Detector.load(path.parent)


def test_rescoring_needs_no_encoder_and_says_what_changed(tmp_path, store, model, monkeypatch):
    monkeypatch.delattr(Backbone, "__init__")
    vaeclip.score(store, model, tmp_path / "old")
    summary = vaeclip.score(store, model, tmp_path / "new", prevalence=0.1, threshold=0.8, compare=tmp_path / "old")
    old, new = table(tmp_path / "old"), table(tmp_path / "new")
    assert (new["p_fake"] < old["p_fake"]).all() and ((new["prediction"] == "fake") == (new["p_fake"] >= 0.8)).all()
    changed = old["id"][old["prediction"] != new["prediction"]]
    assert {"old": "fake", "new": "real", "posts": len(changed)} in summary["changes"]
    assert set(pd.read_csv(tmp_path / "new/_changes.csv")["id"]) == set(changed)
    assert old["split"].value_counts(normalize=True)["test"] == pytest.approx(0.2, abs=0.03)


verdicts = st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from(["real", "fake", None])), min_size=1)


@given(verdicts, verdicts)
def test_verdicts_are_matched_by_id_and_then_by_order(tmp_path_factory, old, new):
    def saved(rows):
        folder, names = tmp_path_factory.mktemp("scores"), {}
        for start in range(0, len(rows), 4):
            part = pd.DataFrame(rows[start : start + 4], columns=["id", "prediction"], dtype="string[python]")
            write_part(f"{folder}/{start}", pa.table(part).cast(pa.schema(dict.fromkeys(part, pa.string()))))
            names[str(start)] = len(part)
        return Output(
            str(folder), PartsManifest(kind="scores", parts=[Part(name=name, rows=n) for name, n in names.items()])
        )

    moves = Counter(
        (name, *move)
        for name in "abcdefgh"
        for move in zip_longest(
            *([verdict or "(no score)" for own, verdict in rows if own == name] for rows in (old, new)),
            fillvalue="(absent)",
        )
    )
    with mock.patch.object(changes, "_ROWS_AT_ONCE", 3):
        counts, sheet = changes.compare_verdicts(saved(old), saved(new))
    assert {(row["old"], row["new"]): row["posts"] for row in counts} == Counter(m[1:] for m in moves.elements())
    listed = pd.read_csv(io.BytesIO(sheet)).itertuples(index=False, name=None)
    assert sorted(listed) == sorted(move for move in moves.elements() if move[1] != move[2])


def test_the_rescoring_pipeline_follows_a_growing_archive(tmp_path, model, encoder, monkeypatch):
    script = Path(__file__).parents[1] / "pipelines/rescore_archive.py"
    for seed, more in enumerate(([], ["--old", tmp_path / "scores-0"])):
        make_tar(tmp_path / f"archive/{seed}.tar", 10, seed)
        given = [tmp_path / "archive/*.tar", tmp_path / "store", model, tmp_path / f"scores-{seed}", *more]
        monkeypatch.setattr("sys.argv", [str(word) for word in (script, *given, "--encoder", encoder, "--top=3")])
        runpy.run_path(str(script))
    changed = pd.read_csv(tmp_path / "scores-1/_changes.csv")
    assert list(changed["id"]) == [f"1-{n}" for n in range(10)] and set(changed["old"]) == {"(absent)"}
    assert len(table(tmp_path / "scores-1")) == 20 and len(pd.read_csv(tmp_path / "scores-1/_review_queue.csv")) == 3


def test_the_review_queue_has_one_safe_row_a_group(tmp_path, model):
    def edit(number, post):
        return post | {"text": "=HYPERLINK(1) HOAX", "image": "images/1.png"} if number % 4 == 1 else post

    vaeclip.score(make_corpus(tmp_path / "corpus", 60, edit=edit), model, tmp_path / "scores", top=20)
    queue, scores = pd.read_csv(tmp_path / "scores/_review_queue.csv"), table(tmp_path / "scores")
    assert (
        len(queue) == 20
        and queue["p_fake"].is_monotonic_decreasing
        and queue["id"][0] == scores["id"][scores["p_real"].idxmin()]
    )
    (viral,) = queue[queue["text"].str.contains("HYPERLINK")].itertuples()
    assert viral.text.startswith("'=") and viral.suspicious_copies >= 14
