"""The text encoder, and the column group that it fills."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from world import claim, make_corpus, make_text_encoder, snapshot, table, write_csv, zero_the_middle

import vaeclip
from vaeclip import VaeclipError
from vaeclip.features.checkpoint import TEXT, find_checkpoint
from vaeclip.features.sentence_encoder import SentenceEncoder, pack
from vaeclip.features.sentences import MEANING, STYLE, kept_sentence_group
from vaeclip.store.reader import Store


def stored_vectors(folder):
    store = Store(folder)
    return store.rows_at(np.arange(store.rows), [MEANING, STYLE], [kept_sentence_group(store, None)]).to_pandas()


@pytest.mark.parametrize(("family", "precision"), [("xlm-roberta", "auto"), ("bert", "fp32"), ("mpnet", "auto")])
def test_it_gives_the_mean_of_the_tokens_that_transformers_gives(tmp_path, family, precision):
    folder = make_text_encoder(tmp_path / "encoder", family)
    encoder = SentenceEncoder(find_checkpoint(folder, kind=TEXT), precision, "cpu", 1)
    texts = [claim(number, extra=extra) for number, extra in enumerate([0, -11, 30, 0, 300, 5, 100])]
    model, found = transformers.AutoModel.from_pretrained(folder).eval(), encoder.encode(texts)
    for text, vectors in zip(texts, found):
        ids = torch.tensor([encoder.tokenizer.encode(text).ids])
        with torch.no_grad():
            hidden = model(ids, output_hidden_states=True).hidden_states
        for vector, tokens in zip(vectors, (hidden[3], hidden[2])):
            cosine = torch.cosine_similarity(torch.from_numpy(vector), tokens[0].mean(0), dim=0)
            assert cosine > (0.99999 if precision == "fp32" else 0.998)
    np.testing.assert_allclose(encoder.encode(texts[3:4])[0], found[3], atol=2e-3)  # whatever it is packed with


@given(st.lists(st.integers(1, 20)))
def test_packing_places_every_text_once_and_overfills_no_row(lengths):
    rows = pack(lengths, 20)
    assert sorted(position for row in rows for position in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[position] for position in row) <= 20 for row in rows)


def test_a_store_gains_it_without_encoding_an_image_and_then_keeps_it(tmp_path, encoder, text_encoder, encoded):
    def edit(number, post):
        return post | {"text": {0: "", 1: "https://example.org/a"}.get(number, claim(number))}

    corpus, store = make_corpus(tmp_path / "corpus", 20, edit=edit), tmp_path / "store"
    vaeclip.embed(corpus, store, encoder=encoder, text_encoder="none")
    posts = table(store)
    assert kept_sentence_group(Store(store), None) is None

    encoded.clear()
    vaeclip.embed(corpus, store, encoder=encoder, text_encoder=text_encoder)
    assert not encoded and table(store).astype(str).equals(posts.astype(str))
    assert stored_vectors(store)[MEANING].notna().tolist() == [False] * 2 + [True] * 18

    make_corpus(tmp_path / "corpus", 25, edit=edit)
    vaeclip.embed(corpus, store, encoder=encoder)
    assert stored_vectors(store)[STYLE].notna().sum() == 23


def test_rows_that_have_moved_are_not_encoded_again(tmp_path, encoder, text_encoder, sentences):
    def embed(numbers, out):
        corpus = write_csv(tmp_path / "posts.csv", [{"text": claim(number)} for number in numbers])
        sentences.clear()
        vaeclip.embed(corpus, tmp_path / out, encoder=encoder, text_encoder=text_encoder, shard_size=16)
        return np.stack(stored_vectors(tmp_path / out)[MEANING])

    embed(range(200), "store")
    grown = embed([900, 901, *range(100), 902, *range(100, 200)], "store")
    assert sorted(sentences) == sorted(map(claim, (900, 901, 902))) and len(Store(tmp_path / "store").parts) > 2
    np.testing.assert_allclose(grown, embed([900, 901, *range(100), 902, *range(100, 200)], "fresh"), atol=2e-3)

    zero_the_middle(next((tmp_path / "store/_columns/sentences").glob("part-*")))
    np.testing.assert_allclose(embed([900, 901, *range(100), 902, *range(100, 200)], "store"), grown, atol=2e-3)
    assert 0 < len(sentences) < 200


def test_another_text_encoder_replaces_the_first(tmp_path, released, text_encoder):
    store = shutil.copytree(released / "store", tmp_path / "store")
    vaeclip.add_columns(store, text_encoder=text_encoder)
    first = stored_vectors(store)[MEANING].dropna()
    vaeclip.add_columns(store, text_encoder=make_text_encoder(tmp_path / "other", seed=1))
    assert abs(first.iloc[0] @ stored_vectors(store)[MEANING].dropna().iloc[0]) < 0.7


def test_a_wrong_text_encoder_is_refused_before_any_work(tmp_path, corpus, encoder):
    with pytest.raises(VaeclipError, match=r"text encoder .* is of type 'siglip'"):
        vaeclip.embed(corpus, tmp_path / "store", encoder=encoder, text_encoder=encoder)
    assert not snapshot(tmp_path)
