import io
import random

import numpy as np
import pyarrow as pa
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vaeclip import VaeclipError
from vaeclip.copies import neighbours, splits
from vaeclip.copies.duplicates import duplicate_groups, near_copies
from vaeclip.features.fingerprints import FINGERPRINTS
from vaeclip.features.in_memory import InMemoryEncoder, as_posts
from vaeclip.settings import DEFAULT_ENCODER
from vaeclip.store.column_groups import with_group_columns
from vaeclip.store.columns import embedding_column


def fingerprints(texts, images=None, vectors=None):
    posts = {
        "text": pa.array(texts, pa.string()),
        "text_hash": pa.array(texts, pa.string()),
        "text_embedding": embedding_column([None] * len(texts), 64),
        "image_embedding": embedding_column(vectors or [None] * len(texts), 64),
        "image_hashes": pa.array(images or [[]] * len(texts), pa.list_(pa.string())),
        "image_phashes": pa.array([[]] * len(texts), pa.list_(pa.int64())),
        "missing_images": pa.array([[]] * len(texts), pa.list_(pa.string())),
    }
    return with_group_columns(pa.table(posts), [FINGERPRINTS])


def photos(name, vectors):
    return fingerprints([None] * len(vectors), [[f"{name}{n}"] for n in range(len(vectors))], list(vectors))


def partition(groups):
    return sorted(np.flatnonzero(groups == group).tolist() for group in set(groups))


def test_retweets_and_small_edits_share_a_group():
    texts = [
        "A shark was seen swimming on the highway in New Jersey http://t.co/a1",
        "RT @someone: a SHARK was seen swimming on the highway in New Jersey!! https://t.co/zz",
        "wow. A shark was seen swimming on the highway in N. Jersey",
        "The council approved a budget for the new library on Tuesday",
        "震惊，转发求证：在美国一桶食用油只要八元人民币，而且是绿色纯天然的",
        "转发求证：在美国一桶食用油只要八元人民币，而且是绿色纯天然的！@某人",
        "#storm http://t.co/1",
        "#storm http://t.co/2",
    ]
    assert partition(duplicate_groups(fingerprints(texts))) == [[0, 1, 2], [3], [4, 5], [6], [7]]
    assert near_copies(fingerprints(texts[1:4]), fingerprints(texts[:1]))["text"].tolist() == [True, True, False]


def test_resized_recompressed_and_cropped_photos_share_a_group():
    def jpeg(image, quality=80):
        image.save(content := io.BytesIO(), "JPEG", quality=quality)
        return content.getvalue()

    images = []
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo = Image.fromarray(getattr(skimage.data, name)())
        cropped = photo.crop((20, 15, photo.width - 20, photo.height - 15))
        images += [jpeg(photo), jpeg(photo.reduce(2)), jpeg(photo, 25), jpeg(cropped)]
    (posts,) = InMemoryEncoder(DEFAULT_ENCODER, None, "auto")(as_posts(None, images))
    assert (
        partition(duplicate_groups(with_group_columns(posts, [FINGERPRINTS]))) == np.arange(16).reshape(4, 4).tolist()
    )


def test_every_variant_of_a_training_photo_counts_as_leaked_however_many_there_are():
    rng = np.random.default_rng(0)
    known, others = rng.standard_normal((2, 60, 64))
    variants = known[0] + 0.2 * rng.standard_normal(64) + 0.02 * rng.standard_normal((30, 64))  # closer to each other

    new = photos("new", np.concatenate([variants, others]))
    assert near_copies(new, photos("known", known))["image"].tolist() == [True] * 30 + [False] * 60
    assert not near_copies(new, photos("known", known)[:0])["image"].any()


@pytest.mark.parametrize("sizes", [(7, 7), (7, 300), (40, 40), (150, 20, 150)])
def test_clusters_of_variants_of_one_photo_share_a_group(sizes):
    rng = np.random.default_rng(0)
    others = rng.standard_normal((3000, 64))
    clusters = [others[0] + 0.2 * rng.standard_normal(64) + 0.02 * rng.standard_normal((n, 64)) for n in sizes]
    groups = duplicate_groups(photos("photo", np.concatenate([*clusters, others[1:]])))
    assert partition(groups)[0] == list(range(sum(sizes))) and len(set(groups)) == 3000


def test_a_drift_of_small_edits_does_not_chain_the_corpus():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(1040)]
    sizes = np.bincount(duplicate_groups(fingerprints([" ".join(words[start : start + 40]) for start in range(1000)])))
    assert 20 < sizes.max() <= 150


@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.lists(st.integers(0, 60), max_size=2), st.none() | st.integers(0, 30)),
        min_size=1,
        max_size=60,
    ),
    st.integers(0, 99),
)
def test_an_image_a_text_or_a_group_never_lands_on_two_sides(posts, seed):
    texts, images, named = zip(*posts)
    found = fingerprints(list(map(str, texts)), [list(map(str, some)) for some in images])
    groups = duplicate_groups(found, pa.chunked_array([pa.array(named, pa.int64())]))
    sides, seen = splits.assign_groups(groups, np.arange(len(posts)) % 2, splits.SHARES, seed), {}
    for side, (text, some, group) in zip(sides, posts):
        for thing in [("text", text), *(("image", image) for image in some), *[("group", group)] * (group is not None)]:
            assert seen.setdefault(thing, side) == side


@pytest.mark.parametrize("n", [300, 20_000])
def test_each_side_gets_its_share_of_each_class(n):
    labels = (np.random.default_rng(0).random(n) < 0.2).astype(int)
    sides = splits.assign_groups(np.arange(n), labels, splits.SHARES, 0)
    for label in (0, 1):
        np.testing.assert_allclose(
            np.bincount(sides[labels == label]) / (labels == label).sum(), [0.7, 0.1, 0.2], atol=0.025
        )
    assert (sides != splits.assign_groups(np.arange(n), labels, splits.SHARES, 1)).mean() > 0.3


def test_a_corpus_keeps_its_own_sides_and_gets_the_missing_one():
    own, groups = np.repeat([0, 2], [160, 40]), np.arange(200) // 2
    sides = splits.complete_split(own, groups, np.arange(200) % 2, 0)
    assert ((sides == 2) == (own == 2)).all() and 16 <= (sides == 1).sum() <= 24 and (sides[::2] == sides[1::2]).all()
    assert (splits.complete_split(sides, groups, np.arange(200) % 2, 1) == sides).all()


def test_times_in_several_spellings():
    cells = [
        "2013-04-17 18:57:37",
        "Wed Apr 17 18:57:37 +0000 2013",
        "1366225057",
        "1366225057000",
        "2013-04-17T20:57:37+02:00",
    ]
    assert set(splits.times_to_split_by(pa.chunked_array([cells]), "time")) == {1366225057}
    assert splits.by_time(np.arange(100.0)[::-1]).tolist() == [2] * 20 + [1] * 10 + [0] * 70
    with pytest.raises(VaeclipError, match="01/02/2024"):
        splits.times_to_split_by(pa.chunked_array([["01/02/2024"]]), "time")
    assert splits.times_to_split_by(pa.chunked_array([["7", "2020", "3"]]), "day").tolist() == [7, 2020, 3]


def test_a_side_of_nearly_one_class_is_refused():
    sides, labels = np.repeat([0, 1, 2], 100), np.r_[np.arange(200) % 2, np.ones(99, int), 0]
    with pytest.raises(VaeclipError, match="test with nearly one class"):
        splits.check_split(sides, labels, ["real", "fake"], "split by time", drawn=True)


def test_the_index_for_large_sets_finds_what_the_exact_search_does(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = np.repeat(rng.normal(size=(600, 48)), 5, 0) + 0.3 * rng.normal(size=(3000, 48)) + 1
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)
    exact = np.argsort(-(vectors[:300].astype(float) @ vectors.T.astype(float)))[:, 1]
    assert (neighbours.nearest_vectors(vectors[:300], vectors, 4)[:, 1] == exact).mean() > 0.99
    monkeypatch.setattr(neighbours, "_EXACT_UP_TO", 100)
    assert (neighbours.nearest_vectors(vectors[:300], vectors, 4)[:, 1] == exact).mean() > 0.95
