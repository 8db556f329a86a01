"""The anchored mixture: two Gaussians over the cosine that tell matched pairs from mismatched ones.

It is our stand-in for the matching paper's mixture over losses. It needs no batch, so it can score a single post.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

_SMALLEST_SHARE = 0.01
_SMALLEST_STD = 1e-4
_MOST_TO_FIT_ON = 200_000
_MOST_ITERATIONS = 200


class Mixture(NamedTuple):
    """Over a value that is higher for a better match."""

    clean_mean: float = 1.0
    clean_std: float = 1.0
    noisy_mean: float = 0.0
    noisy_std: float = 1.0
    clean_share: float = 0.5

    def log_odds(self, values: np.ndarray) -> np.ndarray:
        """The log-odds that a pair is clean."""
        clean_precision, noisy_precision = self.clean_std**-2, self.noisy_std**-2
        if clean_precision != noisy_precision:
            # The wider Gaussian wins both tails, so the odds would turn back. They are held at the turning point.
            weighted_means = self.clean_mean * clean_precision - self.noisy_mean * noisy_precision
            turning_point = weighted_means / (clean_precision - noisy_precision)
            hold = np.minimum if clean_precision > noisy_precision else np.maximum
            values = hold(values, turning_point)
        from_noisy = noisy_precision * (values - self.noisy_mean) ** 2
        from_clean = clean_precision * (values - self.clean_mean) ** 2
        prior_odds = self.clean_share / (1 - self.clean_share)
        return (from_noisy - from_clean) / 2 + np.log(prior_odds * self.noisy_std / self.clean_std)

    def clean_probability(self, values: np.ndarray) -> np.ndarray:
        return expit(self.log_odds(values.astype(np.float64))).astype(np.float32)


def fit_anchored(cosines: np.ndarray, random_cosines: np.ndarray) -> Mixture:
    """Expectation-maximisation of the clean component and its share. Random pairings fix the noisy component.

    A mixture with both components free would split even a wholly clean set in two.
    """
    if len(cosines) < 2 or len(random_cosines) < 2:
        return Mixture()
    values = subsample(cosines).astype(np.float64)
    noisy_mean, noisy_std = float(random_cosines.mean()), max(float(random_cosines.std()), _SMALLEST_STD)
    # Without these floors, a set with no true pairs would have half of its noise called clean.
    lowest_mean, lowest_std = noisy_mean + 2 * noisy_std, noisy_std / 2
    mixture = Mixture(max(float(np.quantile(values, 0.9)), lowest_mean), noisy_std, noisy_mean, noisy_std)
    for _ in range(_MOST_ITERATIONS):
        posterior = expit(mixture.log_odds(values)) + 1e-12
        mean = max(float(np.average(values, weights=posterior)), lowest_mean)
        std = max(float(np.average((values - mean) ** 2, weights=posterior)) ** 0.5, lowest_std)
        share = float(np.clip(posterior.mean(), _SMALLEST_SHARE, 1 - _SMALLEST_SHARE))
        previous, mixture = mixture, Mixture(mean, std, noisy_mean, noisy_std, share)
        if np.allclose(previous, mixture, rtol=1e-4, atol=0):
            break
    return mixture


def subsample(values: np.ndarray) -> np.ndarray:
    """Evenly spaced values, few enough to fit a mixture on."""
    return values[:: 1 + len(values) // _MOST_TO_FIT_ON]


def random_pairings(image_ids: np.ndarray, text_ids: np.ndarray, n: int = 8192) -> tuple[np.ndarray, np.ndarray]:
    """Positions of images and of texts, drawn from different pairs, that the corpus never puts together."""
    if not len(image_ids):
        return image_ids, text_ids
    images, texts = np.random.default_rng(0).integers(len(image_ids), size=(2, n))
    distinct_texts = text_ids.max() + 1
    real_pairs = image_ids * distinct_texts + text_ids
    is_new = ~np.isin(image_ids[images] * distinct_texts + text_ids[texts], real_pairs)
    return images[is_new], texts[is_new]
