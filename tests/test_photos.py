"""Telling an edited copy of a photo from a look-alike, by their pixels."""

import itertools
import random

import pytest
import skimage.data
from edits import EDITS, LOOK_ALIKES, jpeg
from PIL import Image

from vaeclip.copies.photos import Photo, is_copy

PHOTOS = [Image.fromarray(photo()) for photo in (skimage.data.astronaut, skimage.data.coffee, skimage.data.chelsea)]


def photo(image):
    return Photo(jpeg(image))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_photo_is_a_copy_of_its_original_alone(edit):
    edited = photo(EDITS[edit](PHOTOS[0], random.Random(0)))
    assert is_copy(edited, photo(PHOTOS[0])) and is_copy(photo(PHOTOS[0]), edited)
    assert not is_copy(edited, photo(PHOTOS[1]))


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_look_alikes_are_no_copies(kind):
    first, second = LOOK_ALIKES[kind](PHOTOS[1:], random.Random(0))
    assert not is_copy(photo(first), photo(second))
    assert is_copy(photo(first), photo(EDITS["recompressed"](first, random.Random(0))))


def test_pictures_without_detail_are_no_copies_of_anything():
    plain = [
        Image.new("RGB", size, colour) for size, colour in [((1, 1), "red"), ((300, 200), "white"), ((3000, 2), 0)]
    ]
    for first, second in itertools.product(plain, [*plain, PHOTOS[0]]):
        assert not is_copy(photo(first), photo(second))
