"""Features that are computed once from a store, and kept beside its parts."""

import dataclasses
import shutil

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from world import QUICK, make_corpus, snapshot, table, zero_the_middle

import vaeclip
from vaeclip import VaeclipError
from vaeclip.features import fingerprints
from vaeclip.features.fingerprints import FINGERPRINT_COLUMNS, FINGERPRINTS, load_fingerprints
from vaeclip.store.column_groups import Column, ColumnGroup
from vaeclip.store.reader import Store


@pytest.fixture
def computed():
    """The ids of the posts that the group `lengths` has been computed for."""
    return []


@pytest.fixture
def lengths(computed):
    def length(posts):
        computed.extend(posts["id"].to_pylist())
        return pc.utf8_length(posts["text"])

    # The corpus has a column of this name too.
    return ColumnGroup(name="lengths", version=1, columns={"reposts": Column(["id", "text"], length)})


def read_lengths(store, group):
    store = Store(store)
    return store.rows_at(np.arange(store.rows), ["reposts"], [group])["reposts"].to_pylist()


def test_a_released_store_gains_a_group_without_its_corpus_or_encoder(tmp_path, released):
    store = shutil.copytree(released / "store", tmp_path / "store")
    posts, files, rows = table(store), snapshot(store), np.arange(300)
    before = load_fingerprints(Store(store), rows, ["text_bits"])
    vaeclip.add_columns(store)
    assert snapshot(store).items() > files.items() and table(store).equals(posts)
    assert duckdb.sql(f"select count(*) from '{store}/**/*.parquet'").fetchall() == [(300,)]
    assert load_fingerprints(Store(store), rows, ["text_bits"]).equals(before)

    # A released model recognises copies by the fingerprints that its own release computed.
    saved = table(released / "no-linear-paths/model/posts.parquet")
    kept = pd.read_parquet(sorted(store.glob("_columns/fingerprints/part-*")))[posts["key"].isin(saved["key"])]
    columns = ["image_bits", "text_bits", "min_hashes"]
    assert (kept[columns].to_numpy() == saved[columns].to_numpy()).mean() > 0.99


def test_no_job_computes_the_fingerprints_that_embed_has_written(tmp_path, store, monkeypatch):
    for name in ("sign_bits", "min_hashes"):
        monkeypatch.delattr(fingerprints, name)
    files = snapshot(store)
    vaeclip.train(store, tmp_path / "model", **QUICK)
    assert vaeclip.evaluate(store, tmp_path / "model", tmp_path / "evaluation")["n"] > 50
    assert vaeclip.audit(store, tmp_path / "audit")["posts"] == 400
    vaeclip.score(store, tmp_path / "model", tmp_path / "scores", top=3)
    assert len(pd.read_csv(tmp_path / "scores/_review_queue.csv")) == 3 and snapshot(store) == files


def test_only_the_new_posts_of_a_grown_store_are_computed(tmp_path, encoder, lengths, computed):
    archive, store = tmp_path / "archive", tmp_path / "store"
    make_corpus(archive / "a", 20)
    vaeclip.embed(archive, store, encoder=encoder, shard_size=8)
    vaeclip.add_columns(store, lengths)
    vaeclip.add_columns(store, lengths)
    assert read_lengths(store, lengths) == list(table(store)["text"].str.len()) and len(computed) == 20

    make_corpus(archive / "b", 5, seed=1, edit=lambda number, post: post | {"id": "new"})
    vaeclip.embed(archive, store, encoder=encoder, shard_size=8)
    computed.clear()
    assert read_lengths(store, lengths) == list(table(store)["text"].str.len()) and computed == ["new"] * 5
    vaeclip.add_columns(store, lengths)
    read_lengths(store, lengths)
    assert computed == ["new"] * 10


def test_what_was_stored_for_another_version_or_other_embeddings_is_not_used(tmp_path, encoder, lengths, computed):
    corpus, store = make_corpus(tmp_path / "corpus", 10), tmp_path / "store"
    vaeclip.embed(corpus, store, encoder=encoder)
    vaeclip.add_columns(store, lengths)
    read_lengths(store, dataclasses.replace(lengths, version=2))
    assert len(computed) == 20

    parts = Store(store).parts
    assert vaeclip.embed(corpus, store, encoder=encoder, precision="fp32", overwrite=True).parts == parts
    read_lengths(store, lengths)
    assert len(computed) == 30


def test_a_damaged_part_of_a_group_is_named_and_embed_repairs_it(tmp_path, corpus, store, encoder, encoded):
    copy = shutil.copytree(store, tmp_path / "store")
    zero_the_middle(part := min(copy.glob("_columns/fingerprints/part-*")))
    with pytest.raises(VaeclipError, match=f"{part.name} is missing or damaged"):
        vaeclip.train(copy, tmp_path / "model")
    vaeclip.embed(corpus, copy, encoder=encoder, shard_size=128)
    assert not encoded and snapshot(copy / "_columns") == snapshot(store / "_columns")


@given(st.lists(st.integers(0, 399), min_size=1, max_size=30))
def test_stored_and_computed_columns_agree_on_any_rows(store, rows):
    opened, columns = Store(store), ["id", *FINGERPRINT_COLUMNS]
    stored = opened.rows_at(np.array(rows), columns, [FINGERPRINTS])
    computed = opened.rows_at(np.array(rows), columns, [dataclasses.replace(FINGERPRINTS, version="other")])
    assert stored["id"].to_pylist() == [f"p{row}" for row in rows]
    assert stored["min_hashes"].equals(computed["min_hashes"])
    bits = [np.frombuffer(b"".join(each["image_bits"].to_pylist()), np.uint8) for each in (stored, computed)]
    assert np.bitwise_count(bits[0] ^ bits[1]).sum() <= 1  # a product next to zero may round either way


@pytest.mark.parametrize(("needs", "cause"), [("id", "'one' has 1 values for"), ("txet", "is computed from 'txet'")])
def test_a_mistake_in_a_column_is_named(tmp_path, store, needs, cause):
    group = ColumnGroup(name="short", version=1, columns={"one": Column([needs], lambda posts: pa.array([1]))})
    with pytest.raises(VaeclipError, match=cause):
        vaeclip.add_columns(shutil.copytree(store, tmp_path / "store"), group)
