"""Whether one picture is an edited copy of another, from their pixels.

No threshold on embeddings tells a cropped or framed copy from a look-alike. So the two are aligned by local features,
and must then agree in most of their detail. Screenshots of one app and memes on one template pass that too. They are
told apart by having different writing in the same place.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from vaeclip.features.decode import decode

_PIXELS = 200_000  # a picture is compared at no more than this size
_SIFT_PIXELS = 70_000
_KEYPOINTS = 500
_RATIO = 0.8  # Lowe's test: a keypoint's best match must be this much closer than its second
_FEWEST_INLIERS = 8
_MOST_STRETCH = 2.0  # of one axis against the other

# The part that they have in common must be at least this share of one picture, and of the other.
_LEAST_COVERED, _LEAST_OF_OTHER = 0.4, 0.06
_WINDOW = (9, 9)  # pixels over which detail is compared
_SQUARE = np.ones(_WINDOW, np.uint8)
_DETAIL = 5.0  # standard deviation of grey levels, under which a window is plain
_FEWEST_DETAILED = 100  # pixels
_SAME_DETAIL = 0.6  # correlation
_LEAST_AGREEMENT, _CLEAR_AGREEMENT = 0.5, 0.95
# Writing is many upright strokes of strong contrast. Two texts in one style have the same darkest, lightest and mean
# grey levels, and yet do not correlate.
_STROKE_PIXELS, _SHORT_WORD, _LONG_WORD = 2, (15, 5), (31, 9)
_INK_CONTRAST, _STROKE_DENSITY, _SAME_PAPER, _SAME_INK, _SAME_SHADE = 80, 25, 6, 60, 18  # grey levels
_OTHER_WRITING = 0.65  # correlation
_MOST_OTHER_WRITING = 0.003  # share of the common part


class Keypoints(NamedTuple):
    places: np.ndarray  # [K, 2]: x and y
    descriptors: np.ndarray  # [K, 128]


class Aligned(NamedTuple):
    """Two pictures in one frame."""

    first: np.ndarray
    second: np.ndarray
    common: np.ndarray  # where both have pixels


class Photo:
    def __init__(self, content: bytes) -> None:
        """Raises `UnusableImage`."""
        self.grey = _at_most(np.asarray(decode(content, int(_PIXELS**0.5)).convert("L")), _PIXELS)
        self.keypoints = _find_keypoints(self.grey)


def is_copy(first: Photo, second: Photo) -> bool:
    overlays = (_overlay(first.grey, second.grey, transform) for transform in _alignments(first, second))
    best = None  # a symmetric picture can be aligned in a wrong way too
    for aligned in filter(None, overlays):
        correlation, agreement = _compare_detail(aligned)
        if best is None or agreement > best[0]:
            best = agreement, aligned, correlation
        if agreement >= _CLEAR_AGREEMENT:
            break
    return best is not None and best[0] >= _LEAST_AGREEMENT and _other_writing(*best[1:]) <= _MOST_OTHER_WRITING


def _overlay(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> Aligned | None:
    """At the coarser of their two scales, or None if they have little in common. `transform` maps first to second."""
    area_scale = abs(np.linalg.det(transform[:, :2]))
    if area_scale > 1:
        first, second, transform, area_scale = second, first, cv2.invertAffineTransform(transform), 1 / area_scale
    size = second.shape[::-1]
    common = cv2.erode(cv2.warpAffine(np.ones_like(first), transform, size), _SQUARE) > 0
    covered = np.count_nonzero(common) / np.array([second.size, first.size * area_scale])
    if covered.min() < _LEAST_OF_OTHER or covered.max() < _LEAST_COVERED:
        return None
    smoothed = cv2.GaussianBlur(first, (0, 0), 0.5 * max(1 / area_scale - 1, 0.01) ** 0.5)
    return Aligned(cv2.warpAffine(smoothed, transform, size, borderMode=cv2.BORDER_REPLICATE), second, common)


def _compare_detail(aligned: Aligned) -> tuple[np.ndarray, float]:
    """The correlation around each pixel, and the share of their detail that is the same."""
    # The blur forgives an alignment that is a pixel out.
    a, b = (cv2.GaussianBlur(picture.astype(np.float32), (0, 0), 1.0) - 128 for picture in aligned[:2])
    mean_a, mean_b = cv2.blur(a, _WINDOW), cv2.blur(b, _WINDOW)
    spread_a = np.sqrt(np.maximum(cv2.blur(a * a, _WINDOW) - mean_a**2, 0.01))
    spread_b = np.sqrt(np.maximum(cv2.blur(b * b, _WINDOW) - mean_b**2, 0.01))
    correlation = (cv2.blur(a * b, _WINDOW) - mean_a * mean_b) / (spread_a * spread_b)
    # Detail that only one picture has may have been added to it, so the better of the two shares counts.
    is_same = correlation > _SAME_DETAIL
    detailed = [aligned.common & (spread > _DETAIL) for spread in (spread_a, spread_b)]
    return correlation, max((each & is_same).sum() / max(each.sum(), _FEWEST_DETAILED) for each in detailed)


def _other_writing(aligned: Aligned, correlation: np.ndarray) -> float:
    """The share of the common part in which both have writing in the same style, but not the same writing."""
    pictures = aligned[:2]
    light, dark = (np.array([each(p, _SQUARE) for p in pictures], np.int16) for each in (cv2.dilate, cv2.erode))
    ink_gaps = np.abs([light[0] - light[1], dark[0] - dark[1]])
    strokes = [cv2.blur(cv2.absdiff(p, np.roll(p, _STROKE_PIXELS, axis=1)), _SHORT_WORD) for p in pictures]
    differs = (
        aligned.common
        & ((light - dark).min(0) >= _INK_CONTRAST)
        & (ink_gaps.min(0) <= _SAME_PAPER)
        & (ink_gaps.max(0) <= _SAME_INK)
        & (cv2.absdiff(*(cv2.blur(p, _LONG_WORD) for p in pictures)) < _SAME_SHADE)
        & (np.minimum(*strokes) >= _STROKE_DENSITY)
        & (cv2.blur(correlation, (_WINDOW[0], 1)) < _OTHER_WRITING)
    )
    # Letters are joined into lines. What is then shorter than a word is noise.
    lines = cv2.morphologyEx(differs.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((1, 5), np.uint8))
    lines = cv2.morphologyEx(lines, cv2.MORPH_OPEN, np.ones((1, 13), np.uint8))
    return np.count_nonzero(lines) / np.count_nonzero(aligned.common)


def _find_keypoints(grey: np.ndarray) -> Keypoints:
    small = _at_most(grey, _SIFT_PIXELS)
    # The low threshold on contrast finds points in fog and at night too. The strongest are kept in any case.
    sift = cv2.SIFT_create(_KEYPOINTS, contrastThreshold=0.02, enable_precise_upscale=True)
    points, descriptors = sift.detectAndCompute(small, None)
    if descriptors is None or not points:
        return Keypoints(np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32))
    places = (cv2.KeyPoint_convert(points) + 0.5) * np.divide(grey.shape, small.shape)[::-1] - 0.5
    # The square roots of normalised histograms match better (RootSIFT), and have unit length.
    return Keypoints(places, np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1)))


def _alignments(first: Photo, second: Photo) -> Iterator[np.ndarray]:
    """Affine maps that may put the first picture on the second."""
    places, descriptors = first.keypoints
    # A mirror turns over each descriptor's grid of 4 x 4 cells, and reverses the eight directions in a cell.
    mirrored = descriptors.reshape(-1, 4, 4, 8)[:, ::-1, :, -np.arange(8)].reshape(-1, 128)
    for each in (descriptors, mirrored):
        if (transform := _fit(Keypoints(places, each), second.keypoints)) is not None:
            yield transform
    # A plain picture has too few keypoints, but may only have been resized.
    scale_y, scale_x = np.divide(second.grey.shape, first.grey.shape)
    if 0.9 < scale_x / scale_y < 1.1:
        yield np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2]])


def _fit(first: Keypoints, second: Keypoints) -> np.ndarray | None:
    if min(len(first.places), len(second.places)) < _FEWEST_INLIERS:
        return None
    cosines = first.descriptors @ second.descriptors.T
    rows, best = np.arange(len(cosines)), cosines.argmax(1)
    is_mutual, closest = cosines.argmax(0)[best] == rows, cosines[rows, best]
    cosines[rows, best] = 0
    matched = is_mutual & (1 - closest < _RATIO**2 * (1 - cosines.max(1)))  # these are squared distances
    if matched.sum() < _FEWEST_INLIERS:
        return None
    transform, inliers = cv2.estimateAffine2D(
        first.places[matched], second.places[best[matched]], ransacReprojThreshold=3, maxIters=1000
    )
    if transform is None or inliers.sum() < _FEWEST_INLIERS:
        return None
    longest, shortest = np.linalg.svd(transform[:, :2], compute_uv=False)
    return transform if longest < _MOST_STRETCH * shortest and 0.1 < shortest < 10 else None


def _at_most(grey: np.ndarray, pixels: int) -> np.ndarray:
    scale = (pixels / grey.size) ** 0.5
    size = [max(1, round(length * scale)) for length in grey.shape[::-1]]
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA) if scale < 1 else grey
