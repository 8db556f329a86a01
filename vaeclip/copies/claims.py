"""Whether a post makes a known item's claim in other words.

The weights and thresholds were chosen on the training and validation tweets of CheckThat!. See docs/matching.md.
"""

from typing import NamedTuple

import numpy as np

_WORDING_WEIGHT = 2.0
# A claim is mostly checked within days of going round. So a fact-check of the post's own day gains this much.
_SAME_DAY_BONUS = 0.3
_HALF_BONUS_SECONDS = 7 * 86_400
_UNDATED_BONUS = 0.045
HIGHEST_SCORE = 1 + _WORDING_WEIGHT + _SAME_DAY_BONUS

_CONFIRMED_BY_TEXT = 1.32
_CONFIRMED_WITH_DATES = 1.47
_CONFIRMED_BY_MEANING = 0.85  # a translation shares no wording
_SUGGESTED_BY_MEANING, _SUGGESTED_BY_WORDING = 0.4, 0.1


def date_bonus(seconds_apart: np.ndarray) -> np.ndarray:
    return np.nan_to_num(_SAME_DAY_BONUS / (1 + seconds_apart / _HALF_BONUS_SECONDS), nan=_UNDATED_BONUS)


class Claims(NamedTuple):
    """Each array has one entry a pair of a post and a known item."""

    meaning: np.ndarray  # the cosine of the text encoder's vectors, or 0 without them
    wording: np.ndarray  # the cosine of the n-grams
    seconds_apart: np.ndarray  # NaN unless both have a time

    @property
    def scores(self) -> np.ndarray:
        return self._text_scores + date_bonus(self.seconds_apart)

    @property
    def are_confirmed(self) -> np.ndarray:
        is_close = (self._text_scores >= _CONFIRMED_BY_TEXT) | (self.scores >= _CONFIRMED_WITH_DATES)
        return is_close | (self.meaning >= _CONFIRMED_BY_MEANING)

    @property
    def are_suggested(self) -> np.ndarray:
        return (self.meaning >= _SUGGESTED_BY_MEANING) | (self.wording >= _SUGGESTED_BY_WORDING)

    @property
    def _text_scores(self) -> np.ndarray:
        return self.meaning + _WORDING_WEIGHT * self.wording
