"""The column group of the text encoder, and which text encoder a store has. It imports no torch until it computes."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from vaeclip.features.checkpoint import TEXT, Checkpoint, find_checkpoint
from vaeclip.features.settings import default_text_encoder
from vaeclip.manifest import ColumnGroupManifest, EncoderIdentity, StoreManifest, read_manifest
from vaeclip.settings import NO_TEXT_ENCODER
from vaeclip.store.column_groups import FOLDER, Column, ColumnGroup
from vaeclip.store.columns import embedding_column
from vaeclip.store.reader import Store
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
    checkpoint: Checkpoint,
    also_reads: Sequence[str] = (),
    precision: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
) -> ColumnGroup:
    """The encoder reads `text`, and then the columns `also_reads`. It is loaded only to compute a value."""
    encode = functools.partial(_encode, checkpoint.name, checkpoint.identity(), precision, device, threads)
    columns = dict.fromkeys((MEANING, STYLE), Column(["text", *also_reads], encode))
    version = " ".join(["1", checkpoint.weights, *also_reads])
    return ColumnGroup(name=NAME, version=version, columns=columns, encoder=checkpoint.identity())


def kept_sentence_group(store: Store, named: str | None) -> ColumnGroup | None:
    """The group that the store keeps, if it does. `named` says where its encoder is now."""
    if not named and read_manifest(f"{store.url}/{FOLDER}/{NAME}") is None:
        return None  # there is no need to download an encoder
    checkpoint = find_text_encoder(store.url, named)
    return group if checkpoint and store.keeps(group := sentence_group(checkpoint)) else None


def joined_texts(columns: pa.Table) -> list[str]:
    """The distinct texts of each row as one, without links."""
    rows = zip(*(map(without_links, column.to_pylist()) for column in columns.columns))
    return [" ".join(dict.fromkeys(filter(None, texts))) for texts in rows]


def without_links(text: str | None) -> str:
    """The start of a text, with single spaces."""
    return " ".join(_LINK.sub(" ", (text or "")[:_READ_CHARACTERS]).split())


def _encode(
    name: str, identity: EncoderIdentity, precision: str, device: str, threads: int | None, posts: pa.Table
) -> pa.Table:
    """Both columns are null for a text that is nothing but links."""
    texts = joined_texts(posts)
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
