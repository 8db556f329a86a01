"""The column group of the text encoder, and which text encoder a store has. It imports no torch until it computes."""

import functools
import re
import threading
from typing import TYPE_CHECKING

import pyarrow as pa

from vaeclip.features.checkpoint import TEXT, Checkpoint, find_checkpoint
from vaeclip.features.settings import default_text_encoder
from vaeclip.manifest import ColumnGroupManifest, EncoderIdentity, StoreManifest, read_manifest
from vaeclip.settings import NO_TEXT_ENCODER
from vaeclip.store.column_groups import FOLDER, Column, ColumnGroup
from vaeclip.store.columns import embedding_column
from vaeclip.threads import cores

if TYPE_CHECKING:
    from vaeclip.features.sentence_encoder import SentenceEncoder

NAME = "sentences"
MEANING, STYLE = "sentence_embedding", "sentence_style"

_READ_CHARACTERS = 2000  # far more than the encoder's tokens
_LINK = re.compile(r"https?:\S*|\bpic\.twitter\.com/\S*")
_loading = threading.Lock()


def text_encoder_name(store_url: str, named: str | None) -> str:
    """The one that the user names, or else the store's own, or else the default. It may be "none"."""
    if named:
        return named
    store, group = read_manifest(store_url), read_manifest(f"{store_url}/{FOLDER}/{NAME}")
    recorded = store.text_encoder if isinstance(store, StoreManifest) else None
    if isinstance(group, ColumnGroupManifest) and group.encoder:
        return group.encoder.name
    return recorded or default_text_encoder()


def find_text_encoder(store_url: str, named: str | None) -> Checkpoint | None:
    name = text_encoder_name(store_url, named)
    return None if name.lower() == NO_TEXT_ENCODER else find_checkpoint(name, kind=TEXT)


def sentence_group(
    checkpoint: Checkpoint, precision: str = "auto", device: str = "cpu", threads: int | None = None
) -> ColumnGroup:
    """The encoder is loaded only when a value has to be computed."""
    encode = functools.partial(_encode, checkpoint.name, checkpoint.identity(), precision, device, threads)
    columns = dict.fromkeys((MEANING, STYLE), Column(["text"], encode))
    return ColumnGroup(name=NAME, version=f"1 {checkpoint.weights}", columns=columns, encoder=checkpoint.identity())


def without_links(text: str | None) -> str:
    """The start of a text, with single spaces."""
    return " ".join(_LINK.sub(" ", (text or "")[:_READ_CHARACTERS]).split())


def _encode(
    name: str, identity: EncoderIdentity, precision: str, device: str, threads: int | None, posts: pa.Table
) -> pa.Table:
    """Both columns are null for a text that is nothing but links."""
    texts = [without_links(text) for text in posts["text"].to_pylist()]
    vectors = {}
    if distinct := list(dict.fromkeys(filter(None, texts))):
        with _loading:
            encoder = _load(name, identity.weights, precision, device, threads or cores())
        vectors = dict(zip(distinct, encoder.encode(distinct)))
    return pa.table(
        {
            column: embedding_column([vectors[text][at] if text else None for text in texts], identity.width)
            for at, column in enumerate((MEANING, STYLE))
        }
    )


@functools.lru_cache(1)
def _load(name: str, weights: str, precision: str, device: str, threads: int) -> "SentenceEncoder":
    from vaeclip.features.sentence_encoder import SentenceEncoder

    return SentenceEncoder(find_checkpoint(name, weights, TEXT), precision, device, threads)
