"""How a post relates to a known item, given how alike their images and their texts are."""

import enum

import numpy as np


class Likeness(enum.IntEnum):
    """Of two posts' images, or of their texts."""

    NONE = 0
    PARTLY = 1  # one image of several, an edited copy of a photo, or most of a text's wording
    NEARLY = 2  # a resized or re-compressed image, or a text that differs only in links, mentions, case or punctuation
    SAME = 3
    BOTH_LACK = 4


class Relation(enum.IntEnum):
    """A higher one is closer."""

    NONE = 0
    CLAIM = 1  # the text makes the same claim in other words
    TEXT = 2
    IMAGE = 3
    EDITED = 4  # both the image and the text are copies, but they have been changed
    REPOST = 5
    IDENTICAL = 6
    ITSELF = 7  # the known item is this very row of the store


# By relation, what the outputs call it: `kind` in matches and `known_kind` in scores, and `relation` in matches.
KINDS = [None, "claim", "text", "image", "post", "post", "post", "post"]
RELATION_NAMES = [relation.name.lower() for relation in Relation]


def relation_of(image: np.ndarray, text: np.ndarray, is_long: np.ndarray) -> np.ndarray:
    """The `Relation` of each pair, from its two `Likeness`es. A text that is not long says nothing by itself."""
    shares_image = (image != Likeness.NONE) & (image != Likeness.BOTH_LACK)
    shares_text = (text != Likeness.NONE) & (text != Likeness.BOTH_LACK)
    has_same_image, has_same_text = image >= Likeness.SAME, text >= Likeness.SAME
    shares_any = shares_image | shares_text

    # A doctored photo is nearly its original. Only a whole caption in common makes such a pair a repost.
    is_repost = (has_same_image & (text >= Likeness.NEARLY)) | (
        (image == Likeness.NEARLY) & (text >= Likeness.NEARLY) & is_long
    )
    is_edited = (shares_text & (image != Likeness.NONE)) | ((image == Likeness.NEARLY) & (text == Likeness.BOTH_LACK))
    conditions = {
        Relation.IDENTICAL: shares_any & has_same_image & has_same_text,
        Relation.REPOST: shares_any & is_repost,
        Relation.EDITED: is_edited,
        Relation.IMAGE: shares_image,
        Relation.TEXT: shares_text & is_long,
    }
    return np.select(list(conditions.values()), list(conditions), Relation.NONE).astype(np.int8)
