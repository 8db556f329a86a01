"""Phrases for how doctored and plain photos look. The encoder knows the difference before it has seen a label.

Each store keeps the phrases' embeddings, so that training needs no encoder.
"""

import json

import numpy as np

from vaeclip import storage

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


def read_cue(store: str) -> np.ndarray:
    """[width]: the direction from plain to doctored."""
    cues = json.loads(storage.read(f"{store}/{CUES_FILE}"))
    doctored, plain = (np.mean(list(cues[kind].values()), axis=0) for kind in ("doctored", "plain"))
    return (doctored - plain).astype(np.float32)
