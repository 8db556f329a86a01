"""Two-component Gaussian mixtures that tell matched pairs from mismatched ones (matching Eq. 3-4)."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

_SMALLEST_SHARE = 0.01
_SMALLEST_STD = 1e-4
_FIT_ON = 200_000


class Mixture(NamedTuple):
    """Over a value that is higher for a better match."""

    clean_mean: float = 1.0
    clean_std: float = 1.0
    noisy_mean: float = 0.0
    noisy_std: float = 1.0
    clean_share: float = 0.5

    def log_odds(self, values: np.ndarray) -> np.ndarray:
        """Of being clean. It never falls as the value rises, though the wider Gaussian would win both tails."""
        clean, noisy = self.clean_std**-2, self.noisy_std**-2
        if clean != noisy:
            turn = (self.clean_mean * clean - self.noisy_mean * noisy) / (clean - noisy)
            values = np.minimum(values, turn) if clean > noisy else np.maximum(values, turn)
        exponent = (noisy * (values - self.noisy_mean) ** 2 - clean * (values - self.clean_mean) ** 2) / 2
        return exponent + np.log(self.clean_share / (1 - self.clean_share) * self.noisy_std / self.clean_std)

    def clean_probability(self, values: np.ndarray) -> np.ndarray:
        return expit(self.log_odds(values.astype(np.float64))).astype(np.float32)


def fit_anchored(cosines: np.ndarray, random_cosines: np.ndarray) -> Mixture:
    """Random pairings show what mismatched looks like, so only the clean component and its share are fitted.

    A free mixture splits even a wholly clean set in two. This one does not.
    """
    if len(cosines) < 2 or len(random_cosines) < 2:
        return Mixture()
    values = cosines[:: 1 + len(cosines) // _FIT_ON].astype(np.float64)
    mean, spread = float(random_cosines.mean()), max(float(random_cosines.std()), _SMALLEST_STD)
    # Without these floors, a set with no true pairs would have half of its noise called clean.
    lowest_mean, lowest_std = mean + 2 * spread, spread / 2
    mixture = Mixture(max(float(np.quantile(values, 0.9)), lowest_mean), spread, mean, spread)
    for _ in range(200):
        clean = expit(mixture.log_odds(values)) + 1e-12
        centre = max(float(np.average(values, weights=clean)), lowest_mean)
        width = max(float(np.average((values - centre) ** 2, weights=clean)) ** 0.5, lowest_std)
        share = float(np.clip(clean.mean(), _SMALLEST_SHARE, 1 - _SMALLEST_SHARE))
        previous, mixture = mixture, Mixture(centre, width, mean, spread, share)
        if np.allclose(previous, mixture, rtol=1e-4, atol=0):
            break
    return mixture


def clean_by_loss(losses: np.ndarray) -> np.ndarray:
    """As published: the posterior of the component with the lower mean loss. Equal losses are all clean."""
    from sklearn.mixture import GaussianMixture

    if len(losses) < 2 or np.ptp(losses) == 0:
        return np.ones(len(losses), dtype=np.float32)
    scaled = ((losses - losses.min()) / np.ptp(losses)).astype(np.float64)[:, None]
    fitted = GaussianMixture(2, reg_covar=5e-4, random_state=0).fit(scaled[:: 1 + len(scaled) // _FIT_ON])
    return fitted.predict_proba(scaled)[:, fitted.means_.argmin()].astype(np.float32)


def random_pairings(image_ids: np.ndarray, text_ids: np.ndarray, n: int = 8192) -> tuple[np.ndarray, np.ndarray]:
    """Positions of images and of texts, drawn from different pairs, that the corpus never puts together."""
    if not len(image_ids):
        return image_ids, text_ids
    first, second = np.random.default_rng(0).integers(len(image_ids), size=(2, n))
    span = text_ids.max() + 1
    apart = ~np.isin(image_ids[first] * span + text_ids[second], image_ids * span + text_ids)
    return first[apart], second[apart]
