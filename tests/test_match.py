"""`match`, `search` and `score --known`."""

import random
import shutil

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skimage.data
from edits import EDITS, jpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from world import assert_same_rows, claim, cli, make_corpus, put, snapshot, table, write_csv, zero_the_middle

import vaeclip
from vaeclip import VaeclipError
from vaeclip.copies import vectors
from vaeclip.copies.multimap import Keyed, Multimap
from vaeclip.copies.whitening import Whitening
from vaeclip.corpus.times import parse_times

MARKUP = "</p><script>alert(1)</script>"


@pytest.fixture(scope="module")
def world(home, encoder, text_encoder):
    """An archive, and known items: one post, one photo and forty claims."""
    folder, rng = home / "matching", random.Random(0)
    for name in ("astronaut", "coffee"):
        photo = Image.fromarray(getattr(skimage.data, name)())
        put(folder / f"known/{name}.jpg", jpeg(photo))
        put(folder / f"posts/{name}.jpg", jpeg(photo))
        put(folder / f"posts/{name}-cropped.jpg", jpeg(EDITS["cropped"](photo, rng, 0.85, 0.9)))
    put(folder / "posts/cat.jpg", jpeg(Image.fromarray(skimage.data.chelsea())))
    known = [
        {"id": "post", "claim": claim(1000), "image": "coffee.jpg", "rating": "False"},
        {"id": "photo", "image": "astronaut.jpg", "rating": "Altered photo"},
        *({"id": f"c{n}", "claim": claim(n), "rating": {1: "True", 2: "Mixture"}.get(n, "False")} for n in range(40)),
    ]
    pd.DataFrame(known).assign(url=lambda known: "https://example.org/" + known["id"]).to_csv(
        folder / "known/known.csv", index=False
    )

    corpus = make_corpus(folder / "posts", 60, edit=lambda n, post: post | {"text": claim(2000 + n), "time": 1e9 + n})
    posts = [
        {"id": "repost", "text": f"RT @a: {claim(1000)}", "image": "coffee.jpg", "time": "2021-03-01"},
        {"id": "recaptioned", "text": f"{claim(1001)} {MARKUP}", "image": "coffee-cropped.jpg", "time": "4 May 2020"},
        {"id": "cropped", "text": claim(1002), "image": "astronaut-cropped.jpg"},
        {"id": "cat", "text": claim(1003), "image": "cat.jpg"},
        {"id": "quoted", "text": claim(3)},
        *({"id": f"reworded{n}", "text": " ".join(claim(n, extra=3).split()[::-1])} for n in range(3)),
        {"id": "translated", "text": claim(4, "x")},
        {"id": "related", "text": " ".join([*claim(5).split()[:4], *claim(1004).split()])},
        {"id": "blank"},
    ]
    pd.concat([pd.DataFrame(posts), pd.read_csv(corpus, dtype=str)]).to_csv(corpus, index=False)
    vaeclip.embed(corpus, folder / "store", encoder=encoder, text_encoder=text_encoder, shard_size=32)
    vaeclip.match(folder / "store", folder / "known/known.csv", folder / "matches")
    return folder


def confirmed(folder):
    matches = table(folder)
    return {(row.id, row.known_id, row.kind) for row in matches[matches["confirmed"]].itertuples()}


def test_each_kind_of_copy_is_confirmed_and_nothing_else(world):
    assert confirmed(world / "matches") == {
        ("repost", "post", "post"),
        ("recaptioned", "post", "image"),
        ("cropped", "photo", "image"),
        ("quoted", "c3", "post"),
        *((f"reworded{n}", f"c{n}", "claim") for n in range(3)),
        ("translated", "c4", "claim"),
    }
    matches = table(world / "matches")
    best = matches[matches["rank"] == 1].set_index("id")
    assert best.loc["related", ["known_id", "confirmed", "known_url"]].tolist() == [
        "c5",
        False,
        "https://example.org/c5",
    ]
    assert best.loc["repost", "known_label"] == "false" and "blank" not in best.index
    assert ((matches["match_score"] > 0.5) == matches["confirmed"]).all()
    for _, ranked in matches.groupby("key"):
        assert (
            ranked["rank"].tolist() == [1, 2, 3, 4, 5][: len(ranked)] and ranked["match_score"].is_monotonic_decreasing
        )
    assert duckdb.sql(f"select count(*) from '{world}/matches/**/*.parquet'").fetchall() == [(len(matches),)]


def test_ray_workers_give_the_same_matches(tmp_path, world):
    vaeclip.match(world / "store", world / "known/known.csv", tmp_path / "matches", workers=2)
    pd.testing.assert_frame_equal(table(tmp_path / "matches"), table(world / "matches"), atol=1e-3)


def test_known_items_may_be_a_folder_of_images_or_a_store(tmp_path, world, encoder, text_encoder):
    put(tmp_path / "photos/hoax.jpg", (world / "known/astronaut.jpg").read_bytes())
    vaeclip.match(world / "store", tmp_path / "photos", tmp_path / "by-folder")
    assert [(post, kind) for post, _, kind in confirmed(tmp_path / "by-folder")] == [("cropped", "image")]

    known = tmp_path / "known"
    vaeclip.embed(world / "known/known.csv", known, encoder=encoder, text_column="claim", text_encoder=text_encoder)
    before = snapshot(known), snapshot(world / "store")
    vaeclip.match(world / "store", known, tmp_path / "by-store")
    assert confirmed(tmp_path / "by-store") == confirmed(world / "matches")
    assert (snapshot(known), snapshot(world / "store")) == before


def test_a_rerun_follows_the_known_items_and_encodes_only_new_ones(tmp_path, world, encoded, sentences):
    known = shutil.copytree(world / "known", tmp_path / "known") / "known.csv"
    vaeclip.match(world / "store", known, tmp_path / "matches")
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "matches").glob("part-*")}
    vaeclip.match(world / "store", known, tmp_path / "matches")
    assert {path: path.stat().st_mtime_ns for path in written} == written

    zero_the_middle(min(written))
    vaeclip.match(world / "store", known, tmp_path / "matches")
    assert_same_rows(tmp_path / "matches", world / "matches")

    encoded.clear(), sentences.clear()
    grown = pd.concat([pd.DataFrame([{"id": "new", "claim": claim(2007)}]), pd.read_csv(known)])
    grown.to_csv(known, index=False)
    vaeclip.match(world / "store", known, tmp_path / "matches")
    assert confirmed(tmp_path / "matches") == confirmed(world / "matches") | {("p7", "new", "text")}
    assert not encoded and sentences == [claim(2007)]

    grown[grown["id"] != "photo"].to_csv(known, index=False)
    vaeclip.match(world / "store", known, tmp_path / "matches")
    assert "photo" not in set(table(tmp_path / "matches")["known_id"])


def test_a_grown_archive_is_matched_only_where_it_has_grown(tmp_path, world, encoder, text_encoder):
    def match_after_adding(name, text):
        write_csv(tmp_path / f"posts/{name}.csv", [{"id": name, "text": text}])
        vaeclip.embed(tmp_path / "posts", tmp_path / "store", encoder=encoder, text_encoder=text_encoder)
        vaeclip.match(tmp_path / "store", world / "known/known.csv", tmp_path / "matches")
        return {(path, path.stat().st_mtime_ns) for path in (tmp_path / "matches").glob("part-*")}

    (tmp_path / "posts").mkdir()
    assert match_after_adding("monday", claim(6)) < match_after_adding("tuesday", claim(7))
    assert confirmed(tmp_path / "matches") == {("monday", "c6", "post"), ("tuesday", "c7", "post")}


def test_a_photo_that_cannot_be_read_is_not_confirmed_until_it_is_back(tmp_path, world, capsys):
    photo = world / "posts/astronaut-cropped.jpg"
    away = photo.rename(tmp_path / "away.jpg")
    try:
        assert vaeclip.match(world / "store", world / "known/known.csv", tmp_path / "matches")["unchecked"] == 1
    finally:
        away.rename(photo)
    assert "could not be read" in "".join(capsys.readouterr())
    assert confirmed(world / "matches") - confirmed(tmp_path / "matches") == {("cropped", "photo", "image")}
    vaeclip.match(world / "store", world / "known/known.csv", tmp_path / "matches")
    assert confirmed(tmp_path / "matches") == confirmed(world / "matches")


def test_without_a_text_encoder_claims_are_only_suggested(tmp_path, world):
    vaeclip.match(world / "store", world / "known/known.csv", tmp_path / "matches", text_encoder="none")
    best = table(tmp_path / "matches").query("rank == 1").set_index("id")
    assert best.loc[["reworded0", "quoted"], ["known_id", "confirmed"]].to_numpy().tolist() == [
        ["c0", False],
        ["c3", True],
    ]


def test_score_applies_debunks_but_no_true_or_mixed_rating_of_a_claim(tmp_path, world, model):
    vaeclip.score(world / "store", model, tmp_path / "plain", prevalence=0.001)
    vaeclip.score(world / "store", model, tmp_path / "scores", known=world / "known/known.csv", prevalence=0.001)
    plain, scores = (table(tmp_path / name).set_index("id") for name in ("plain", "scores"))
    debunked = ["repost", "cropped", "quoted", "reworded0", "translated"]
    assert scores.loc[debunked, "known_id"].tolist() == ["post", "photo", "c3", "c0", "c4"]
    assert (scores.loc[debunked, "prediction"] == "fake").all() and (plain.loc[debunked, "prediction"] == "real").all()
    untouched = ["reworded1", "reworded2", "related", "cat"]
    assert scores.loc[untouched, "p_fake"].equals(plain.loc[untouched, "p_fake"])

    vaeclip.score(world / "store", model, tmp_path / "scores", prevalence=0.001)
    assert_same_rows(tmp_path / "scores", tmp_path / "plain")


def test_a_true_post_clears_its_reposts_but_not_its_photo_under_another_caption(tmp_path, world, model):
    def suspicion(*labels):
        items = [{"text": claim(1000), "image": "coffee.jpg", "label": label} for label in labels]
        vaeclip.score(world / "posts/posts.csv", model, tmp_path / "scores", known=write_csv(known, items))
        return table(tmp_path / "scores").set_index("id")

    known = shutil.copytree(world / "known", tmp_path / "known") / "known.csv"
    scores = suspicion("true")
    assert scores.loc["repost", "p_fake"] < 0.01 and scores.loc["recaptioned", "reason_known"] == 0
    assert 0.3 < suspicion("true", *["false"] * 20).loc["repost", "p_fake"] < 0.7
    with pytest.raises(VaeclipError, match=r"No label of the known items, such as \['blue'\]"):
        suspicion("blue")


def test_search_by_image_text_or_id(world):
    store = world / "store"
    found = vaeclip.search(store, image=world / "known/coffee.jpg", top=4)
    assert found["id"].tolist()[:2] == ["repost", "recaptioned"] and found["confirmed"].tolist() == [1, 1, 0, 0]
    assert vaeclip.search(store, image=world / "known/coffee.jpg", earliest=True)["id"].tolist() == [
        "recaptioned",
        "repost",
    ]
    assert vaeclip.search(store, text=claim(4))["id"][0] == "translated"
    assert vaeclip.search(store, text=claim(2011).split()[3].upper(), top=70)["id"].tolist().count("p11") == 1
    found = vaeclip.search(store, id="repost")
    assert found["id"][0] == "recaptioned" and "repost" not in found["id"].tolist()


def test_a_text_is_sought_in_pictures_too(tmp_path, world):
    """These pictures were drawn with the same seed, and here a real post's caption still names the colours."""
    captions = pd.read_csv(make_corpus(tmp_path, 60)).set_index("id")["text"]
    for post in ("p0", "p2", "p4"):
        found = vaeclip.search(world / "store", text=captions[post])
        assert post in found["id"][found["kind"] == "image"].tolist()


def test_the_command_prints_posts_and_writes_a_page_on_which_text_stays_text(tmp_path, world):
    done = cli("search", world / "store", "--id", "repost", "--top", 3, "--out", tmp_path / "page")
    assert " 1. recaptioned · same image (confirmed)" in done.stdout, done.stderr
    page = (tmp_path / "page/report.html").read_text()
    assert page.count("data:image/jpeg") >= 3 and "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({}, "Say what to search for"),
        ({"id": "repost", "text": "a"}, "Say what to search for"),
        ({"id": "nobody"}, "has no post with the id 'nobody'"),
        ({"image": "nowhere.jpg"}, "is not a file"),
        ({"image": __file__}, "nothing to search for"),
        ({"id": "repost", "time_column": "when"}, "has no column 'when'"),
    ],
)
def test_a_bad_query_is_refused(world, query, message):
    with pytest.raises(VaeclipError, match=message):
        vaeclip.search(world / "store", **query)


def test_the_approximate_index_finds_what_exact_search_finds(monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", 100)
    rng = np.random.default_rng(0)
    items = rng.normal(size=(2000, 32))
    queries = items[1::10] + rng.normal(size=(200, 32)) / 3
    items, queries = ((each / np.linalg.norm(each, axis=1)[:, None]).astype(np.float32) for each in (items, queries))
    index = vectors.VectorIndex(items, np.arange(1, 2000, 2))
    assert not index.is_exact and (index.nearest(queries, 1)[1] == np.arange(1, 2000, 10)).mean() >= 0.98


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4))))
def test_pair_cosines_are_those_of_numpy_whatever_the_arrays_layout(pairs):
    first, second = np.random.default_rng(0).normal(size=(2, 7, 5)).transpose(0, 2, 1)
    rows = np.array(pairs, np.int32).reshape(-1, 2).T
    wanted = np.vecdot(first[rows[0]], second[rows[1]])
    np.testing.assert_allclose(vectors.pair_cosines(first, second, *rows), wanted, atol=1e-5)


def test_after_whitening_a_screenshot_is_nearer_to_its_photo_than_to_other_screenshots():
    rng = np.random.default_rng(0)
    photos, app = rng.normal(size=(300, 64)), 1.5 * rng.normal(size=64)
    known, screenshots = np.vstack([photos[:200], photos[200:] + app]), photos[:200] + app
    known, screenshots = ((x / np.linalg.norm(x, axis=1)[:, None]).astype(np.float32) for x in (known, screenshots))
    whitening = Whitening(known, np.arange(len(known)))

    def share_found(scores):
        return (scores.argmax(1) == np.arange(200)).mean()

    assert share_found(screenshots @ known.T) < 0.2
    assert share_found(whitening(screenshots) @ whitening(known).T) > 0.95
    assert share_found(np.stack([known @ whitening.for_plain_vectors(each) for each in screenshots])) > 0.95


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 1))), st.lists(st.integers(0, 5)))
def test_a_multimap_finds_the_first_few_rows_of_each_label(items, wanted):
    keys, labels = np.array(items, np.uint64).reshape(-1, 2).T
    found = Multimap(Keyed(np.arange(len(items)), keys), labels, 2).find(
        Keyed(np.arange(len(wanted)), np.array(wanted, np.uint64))
    )
    assert sorted(zip(*found)) == [
        (post, row)
        for post, key in enumerate(wanted)
        for row, item in enumerate(items)
        if item[0] == key and items[:row].count(item) < 2
    ]


@pytest.mark.parametrize("exact_up_to", [0, 1000])
def test_a_fact_check_of_the_same_day_beats_many_that_are_a_little_nearer(
    tmp_path, encoder, text_encoder, monkeypatch, exact_up_to
):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", exact_up_to)
    words = [word for n in range(10, 60) for word in claim(n).split()]
    older = [{"id": f"old{n}", "claim": f"{claim(0)} {words[n]}", "date": "2011-01-01"} for n in range(60)]
    fresh = {"id": "fresh", "claim": f"{claim(0)} {words[-1]} {words[-2]}", "date": "2020-03-04"}
    pd.DataFrame([*older, fresh]).to_csv(tmp_path / "known.csv", index=False)
    reworded = " ".join(claim(0).split()[::-1])
    pd.DataFrame([{"text": reworded, "time": "2020-03-04"}]).to_csv(tmp_path / "posts.csv", index=False)
    vaeclip.embed(tmp_path / "posts.csv", tmp_path / "store", encoder=encoder, text_encoder=text_encoder)
    vaeclip.match(tmp_path / "store", tmp_path / "known.csv", tmp_path / "matches")
    assert table(tmp_path / "matches")["known_id"][0] == "fresh"


def test_times_are_read_as_people_write_them_and_never_guessed():
    same = ["2020-03-04", "4 March 2020", "March 4, 2020", "1583280000", "1583280000000", "2020-03-04T01:00+01:00"]
    assert set(parse_times(pa.chunked_array([same]))) == {1583280000}
    assert np.isnan(parse_times(pa.chunked_array([["03/04/2020", "March 4", "soon", "", None]]))).all()
