"""No post gets another post's picture, or one from outside its corpus."""

import re
import shutil

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from world import make_corpus, put, table, write_csv

import vaeclip
from vaeclip import VaeclipError
from vaeclip.cli import build_parser


@pytest.fixture
def lay_out(tmp_path, corpus, encoder):
    """Writes tables that name images, and a different picture at each path. Returns the paths that the posts get."""

    def embedded(tables, pictures, **settings):
        for number, path in enumerate(pictures):
            put(tmp_path / "corpus" / path, (corpus.parent / f"images/{number}.png").read_bytes())
        for path, names in tables.items():
            put(tmp_path / "corpus" / path, "text,image\n" + "".join(f"red,{name}\n" for name in names))
        vaeclip.embed(tmp_path / "corpus", tmp_path / "store", encoder=encoder, allow_missing_images=True, **settings)
        posts = table(tmp_path / "store")
        assert list(posts["status"]) == ["ok" if len(found) else "image_missing" for found in posts["images"]]
        return [next(iter(found), None) for found in posts["images"]]

    return embedded


LAYOUTS = {
    "another day's folder": (
        {"day1/posts.csv": ["images/1.png"], "day2/posts.csv": ["images/1.png", "2.png", "/old/day2/images/1.png"]},
        ["day1/images/1.png", "day1/images/2.png"],
        ["day1/images/1.png", None, None, None],
    ),
    "another day's part of a pool": (
        {"day1/posts.csv": ["1.png"], "day2/posts.csv": ["1.png"]},
        ["images/day1/1.png"],
        ["images/day1/1.png", None],
    ),
    "each day has its own": (
        {"day1/posts.csv": ["1"], "day2/posts.csv": ["1", "day1/images/1.png"]},
        ["day1/images/1.png", "day2/images/1.png"],
        ["day1/images/1.png", "day2/images/1.png", "day1/images/1.png"],
    ),
    "a table named after its folder": (
        {"train.csv": ["1.png"], "val.csv": ["1.png", "2.png"]},
        ["train/1.png", "train/2.png"],
        ["train/1.png", None, "train/2.png"],
    ),
    "the root's own images": (
        {"day2/posts.csv": ["images/1.png", "images/2.png"], "posts.csv": ["images/1.png"]},
        ["images/1.png", "images/2.png"],
        [None, "images/2.png", "images/1.png"],
    ),
    "a pool that tables share": (
        {"a/posts.csv": ["images/1.png", "2.png"], "b/posts.csv": ["images/1.png", "2.png"]},
        ["images/1.png", "images/2.png"],
        ["images/1.png", "images/2.png"] * 2,
    ),
    "two hosts": (
        {
            "a.csv": ["https://a.invalid/1.png", "https://a.invalid/2.png"],
            "b.csv": ["https://b.invalid/1.png", "http://a.invalid/2.png"],
        },
        ["images/1.png", "images/2.png"],
        [None, "images/2.png", None, "images/2.png"],
    ),
    "the better fit wins": (
        {
            "a.csv": [
                "C:\\x\\fake\\1.png",
                "C:\\x\\real\\1.png",
                "real/2.png",
                "https://a.invalid/2.png",
                "ab.png",
                "AB.png",
            ]
        },
        ["real/1.png", "real/2.png", "real/ab.png"],
        [None, "real/1.png", "real/2.png", None, "real/ab.png", None],
    ),
    "the address of a page": (
        {"a.csv": ["https://a.invalid/status/7", "https://a.invalid/media/Gx8?format=png"]},
        ["7.png", "Gx8.png"],
        [None, "Gx8.png"],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_loose_match_must_be_unambiguous_across_the_corpus(lay_out, name):
    tables, pictures, expected = LAYOUTS[name]
    assert lay_out(tables, pictures) == expected


def test_loose_and_ambiguous_matches_are_counted(lay_out, capsys):
    lay_out(*LAYOUTS["two hosts"][:2])
    said = capsys.readouterr().out
    assert re.search("Images: 2 matched loosely.*2.png as images/2.png", said) and "Images: 2 left out" in said


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3)), max_size=6), min_size=1, max_size=3))
def test_a_claim_stands_only_if_it_outranks_every_other_name(tables):
    from vaeclip.corpus.claims import CERTAIN, Claim, rejected_claims

    rank = {1: 0, 2: 0, 3: 1}
    claims = {
        f"{number}": [Claim(file, name, rank[name]) for file, name in some] + [Claim(number, 0, CERTAIN)]
        for number, some in enumerate(tables)
    }
    everyone = {claim for some in claims.values() for claim in some}
    losers = {a for a in everyone for b in everyone if a != b and a.file == b.file and b.rank >= a.rank}
    expected = {name: losers.intersection(some) for name, some in claims.items() if losers.intersection(some)}
    assert rejected_claims(list(claims), lambda name: np.array(claims[name], np.int64).tobytes()) == expected


@pytest.mark.parametrize("way", ["absolute", "parent", "file URL", "linked file", "linked folder", "sample"])
def test_an_image_outside_the_corpus_needs_its_folder_named(tmp_path, corpus, encoder, encoded, way):
    secret = put(tmp_path / "private/photos/1.png", (corpus.parent / "images/1.png").read_bytes())
    folder = put(tmp_path / "corpus/inside.png", (corpus.parent / "images/0.png").read_bytes()).parent
    name = {"absolute": secret, "parent": "../private/photos/1.png", "file URL": secret.as_uri()}.get(way, "x/1.png")
    if way == "linked folder":
        (folder / "x").symlink_to(secret.parent)
    elif way in ("linked file", "sample"):
        (folder / "x").mkdir()
        (folder / "x/1.png").symlink_to(secret)
    if way == "sample":
        put(folder / "x/1.txt", "red")
    names = [folder / "inside.png", *[name] * (way != "sample")]
    write_csv(folder / "posts.csv", [{"text": "red", "image": name} for name in names])
    for settings in ({}, {"allow_missing_images": True}, {"image_root": tmp_path / "priv"}):
        with pytest.raises(VaeclipError, match=f"1 images lie outside.*add --image-root {secret.parent}$"):
            vaeclip.embed(folder, tmp_path / "store", encoder=encoder, **settings)
    assert not encoded and not (tmp_path / "store").exists()
    vaeclip.embed(folder, tmp_path / "store", encoder=encoder, image_root=secret.parent)
    assert list(table(tmp_path / "store")["status"]) == ["ok", "ok"]


def test_image_roots_may_be_several_and_remote_and_serve_relative_paths(tmp_path, corpus, encoder):
    picture, bucket = (corpus.parent / "images/0.png").read_bytes(), f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}.png": picture for name in ("a/1", "a/2", "b/3")})
    put(tmp_path / "local/4.png", picture)
    posts = f"text,image\nred,{bucket}/a/1.png\nred,2.png\nred,../b/3.png\nred,4.png\n"
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/corpus/posts.csv", posts.encode())
    flags = ["--image-root", f"{bucket}/a", "--image-root", str(tmp_path / "local")]
    roots = build_parser().parse_args(["embed", "corpus", "--out", "store", *flags]).image_root
    with pytest.raises(VaeclipError, match=f"--image-root {bucket}/b$"):
        vaeclip.embed(f"{bucket}/corpus", tmp_path / "store", encoder=encoder, image_root=roots)
    vaeclip.embed(f"{bucket}/corpus", tmp_path / "store", encoder=encoder, image_root=[*roots, f"{bucket}/b"])
    assert list(table(tmp_path / "store")["status"]) == ["ok"] * 4


def test_a_report_shows_only_pictures_that_were_embedded_and_allowed(tmp_path, encoder):
    from vaeclip.evaluation.pages import example_posts
    from vaeclip.store.reader import Store

    outside = make_corpus(tmp_path / "outside", 1, seed=1).parent / "images/0.png"
    corpus = make_corpus(tmp_path / "corpus", 3, edit=lambda n, post: post | {"image": outside} if n == 2 else post)
    store = vaeclip.embed(corpus, tmp_path / "store", encoder=encoder, image_root=outside.parent)
    shutil.copy(outside, corpus.parent / "images/1.png")

    def shown():
        return [bool(post["thumbnail"]) for post in example_posts(Store(store.url), np.arange(3))]

    assert shown() == [True, False, True]
    store.manifest.model_copy(update={"image_roots": None}).save(store.url)  # as from a release that read any path
    assert shown() == [True, False, False]


@pytest.mark.parametrize("pattern", ["", "/*/posts.csv", "/**/*.csv"])
def test_a_link_to_a_folder_doubles_no_post(tmp_path, encoder, pattern):
    make_corpus(tmp_path / "corpus/day1", 3)
    make_corpus(tmp_path / "elsewhere", 2, edit=lambda n, post: post | {"image": n})
    for name, target in {"current": "day1", "latest": "day1", "day1/up": "..", "day2": "../elsewhere"}.items():
        (tmp_path / "corpus" / name).symlink_to(target)
    vaeclip.embed(f"{tmp_path}/corpus{pattern}", tmp_path / "store", encoder=encoder)
    posts = table(tmp_path / "store")
    assert [key.split("/")[0] for key in posts["key"]] == ["day1"] * 3 + ["day2"] * 2 and set(posts["status"]) == {"ok"}
