"""Phrases for how doctored and plain photos look. The encoder knows the difference before it has seen a label.

Each store keeps the phrases' embeddings, so that training needs no encoder.
"""

from collections.abc import Callable, Collection

import numpy as np

from vaeclip import storage
from vaeclip.errors import DamagedFile
from vaeclip.manifest import StoreManifest
from vaeclip.store.outputs import Output, read_json
from vaeclip.store.writer import Writer

CUES_FILE = "_cues.json"
CUES = {
    "doctored": [
        "a photoshopped image",
        "a fake photo",
        "a hoax",
        "a meme",
        "a digitally manipulated picture",
        "a viral hoax photo",
        "a still from a movie",
    ],
    "plain": [
        "a news photo",
        "a real photo",
        "an authentic photograph",
        "a photo taken by a witness",
        "a press photograph",
        "an ordinary phone photo",
    ],
}


def write_cues(folder: str, embed: Callable[[list[str]], list[list[float]]]) -> None:
    embedded = {kind: dict(zip(phrases, embed(phrases))) for kind, phrases in CUES.items()}
    storage.write_json(f"{folder}/{CUES_FILE}", embedded)


def read_cue(store: Output[StoreManifest]) -> np.ndarray:
    """[width]: the direction from plain to doctored."""
    cues = store.read_json(CUES_FILE)
    doctored, plain = (np.mean(list(cues[kind].values()), axis=0) for kind in ("doctored", "plain"))
    return (doctored - plain).astype(np.float32)


def has_cues(writer: Writer, intact: Collection[str]) -> bool:
    """Whether the store that is being written has its cues already, published or in the draft."""
    places = [writer.draft]
    is_published = writer.same_job and CUES_FILE in writer.own
    if is_published and (CUES_FILE in intact or writer.own[CUES_FILE] is None):  # older stores have no checksums
        places.append(writer.url)
    for folder in places:
        if storage.info(f"{folder}/{CUES_FILE}"):
            try:
                read_json(f"{folder}/{CUES_FILE}")
            except DamagedFile:
                return False
            return True
    return False
