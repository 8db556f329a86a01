"""Weigh the network and the linear paths into probabilities, so that a post's lack of an image or text says nothing."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from vaeclip.model.linear import VIEWS
from vaeclip.model.losses import label_loss

# How hard each weight is pulled toward its start, in units of one post's loss. With few independent posts, held-out
# folds flatter whatever has memorised an event, and the starting weights do better.
_PULLS = {"network": 10, "paths": 10, "mismatch": 1, "cue": 5, "sharpness": 8, "bias": 30, "form_bias": 30}
_FEW_POSTS = 500  # past this many, the pulls on the network and the paths fade
_PATH_STARTS = {"image": (0.0, -2.0), "text": (-1.0, -1.0), "product": (-1.5, -1.5), "ngrams": (-1.5, -1.0)}


class Evidence(NamedTuple):
    """For B posts and C classes."""

    network: Tensor  # [B, C] logits
    paths: Tensor  # [B, views, penalties, C] logits
    mismatch: Tensor  # [B, 2]
    cue: Tensor  # [B]: how doctored the image looks, standardised
    form: Tensor  # [B]: see `form_of`


def form_of(has_image: Tensor, has_text: Tensor) -> Tensor:
    """0 for nothing, 1 for an image alone, 2 for a text alone, 3 for both."""
    return (has_image.long() + 2 * has_text.long()).flatten()


def absence_blind(forms: np.ndarray, labels: np.ndarray, weights: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Reweigh so that the classes have the shares in `prior` within every form of post.

    A form that occurs in one class alone can teach nothing but that form, and gets no weight.
    """
    cells = np.zeros((4, len(prior)))
    np.add.at(cells, (forms, labels), weights)
    # The scarcest class sets a form's total, so that a handful of posts is never blown up to match thousands.
    room = np.where(cells > 0, cells / prior.clip(1e-9), np.inf).min(1)
    totals = np.where((cells > 0).sum(1) > 1, np.minimum(cells.sum(1), 3 * room), 0)
    return (weights * (totals[:, None] * prior / cells.clip(1e-9))[forms, labels]).astype(np.float32)


class Calibrator(nn.Module):
    """Logits from evidence. Its few weights are fitted on posts that the evidence was not trained on."""

    prior: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.full((classes,), 1 / classes))
        # The first two pass through softplus: evidence that fails on held-out posts is muted, and never reversed.
        self.network = nn.Parameter(torch.tensor(-1.5))
        self.paths = nn.Parameter(torch.tensor([_PATH_STARTS[view] for view in VIEWS]))
        self.mismatch = nn.Parameter(torch.zeros(2, classes))
        self.cue = nn.Parameter(-0.7 * torch.eye(classes)[0])
        self.sharpness = nn.Parameter(torch.zeros(4, 1))
        self.bias = nn.Parameter(torch.zeros(classes))
        self.form_bias = nn.Parameter(torch.zeros(4, classes))

    def terms(self, evidence: Evidence) -> dict[str, Tensor]:
        """What the network and each part of a post add to the logits: [B, C] each."""
        paths = (softplus(self.paths)[:, :, None] * evidence.paths).sum(2)
        terms = {"network": softplus(self.network) * evidence.network} | dict(zip(VIEWS.values(), paths.unbind(1)))
        terms["image"] = terms["image"] + evidence.cue[:, None] * self.cue
        terms["mismatch"] = terms["mismatch"] + evidence.mismatch @ self.mismatch
        sharpness = self.sharpness[evidence.form].exp()
        return {name: term * sharpness for name, term in terms.items()}

    def forward(self, evidence: Evidence) -> Tensor:
        return sum(self.terms(evidence).values(), self.prior.log() + self.bias + self.form_bias[evidence.form])

    def fit(self, evidence: Evidence, labels: Tensor, weights: Tensor) -> None:
        start = [values.detach().clone() for values in self.parameters()]
        fading = min(1.0, _FEW_POSTS / float(weights.sum().clamp(min=1)))
        pulls = [_PULLS[name] * (fading if name in ("network", "paths") else 1) for name, _ in self.named_parameters()]
        optimizer = torch.optim.LBFGS(self.parameters(), max_iter=60, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            pull = sum(p * (values - first).square().sum() for p, values, first in zip(pulls, self.parameters(), start))
            loss = (label_loss(self(evidence), labels) @ weights + pull) / weights.sum().clamp(min=1)
            loss.backward()
            return loss.detach()

        with torch.enable_grad():
            optimizer.step(objective)


def shift_prevalence(logits: Tensor, prior: Tensor, prevalence: float) -> Tensor:
    """Bayes' rule for posts of which a share `prevalence` is not real. The other classes keep their proportions."""
    shift = torch.full_like(prior, prevalence / (1 - float(prior[0])))
    shift[0] = (1 - prevalence) / prior[0]
    return logits + shift.log()


def suspicion_log_odds(logits: Tensor) -> Tensor:
    return logits[:, 1:].logsumexp(1) - logits[:, 0]
