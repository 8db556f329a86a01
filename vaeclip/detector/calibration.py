"""Weigh the sources' evidence into logits that can be read as probabilities."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from vaeclip.evidence.source import Evidence, EvidenceSource
from vaeclip.features.batch import MODALITY_MASKS
from vaeclip.papers.vae_clip import label_loss

# Each weight is held near its start by a squared penalty, in units of one post's loss. With few independent posts,
# held-out folds flatter whatever has memorised an event, and the starting weights do better.
_TRUST_PENALTY = 10.0
_SHARPNESS_PENALTY = 8.0
_BIAS_PENALTY = 30.0
_FEW_POSTS = 500  # past this many, the penalty on trust fades


class SourceWeights(nn.Module):
    """How much one source counts."""

    def __init__(self, source: EvidenceSource, classes: int) -> None:
        super().__init__()
        self.slope_penalty = source.slope_penalty
        self.trust = nn.Parameter(torch.tensor(source.trust, dtype=torch.float32))  # [K]
        slopes = torch.zeros(len(source.slopes), classes)
        slopes[:, 0] -= torch.tensor(source.slopes)  # the real class loses what suspicion gains
        self.slopes = nn.Parameter(slopes)  # [F, C]

    def forward(self, evidence: Evidence) -> Tensor:
        """[B, C]: what the source adds to the logits."""
        return (softplus(self.trust)[:, None] * evidence.logits).sum(1) + evidence.features @ self.slopes


class Uncalibrated(nn.Module):
    """Takes the network's logits as they are, as the papers do."""

    prior: Tensor  # [C]: the share of each class in train

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.full((classes,), 1 / classes))

    def forward(self, evidence: Mapping[str, Evidence], masks: Tensor) -> Tensor:
        """Each source's evidence by name, and the posts' modality masks [B] -> [B, C] logits."""
        (only,) = evidence.values()
        return only.logits[:, 0]

    def fit(self, evidence: Mapping[str, Evidence], masks: Tensor, labels: Tensor, weights: Tensor) -> None:
        """There is nothing to fit."""


class Calibrator(Uncalibrated):
    """Its few weights are fitted on posts that the sources have not learned from."""

    def __init__(self, classes: int, sources: Mapping[str, EvidenceSource]) -> None:
        super().__init__(classes)
        self.sources = nn.ModuleDict({name: SourceWeights(source, classes) for name, source in sources.items()})
        self.sharpness = nn.Parameter(torch.zeros(MODALITY_MASKS, 1))  # the log of a factor on all evidence
        self.bias = nn.Parameter(torch.zeros(classes))
        self.modality_bias = nn.Parameter(torch.zeros(MODALITY_MASKS, classes))

    def forward(self, evidence: Mapping[str, Evidence], masks: Tensor) -> Tensor:
        total = sum(weights(evidence[name]) for name, weights in self.sources.items())
        return self.prior.log() + self.bias + self.modality_bias[masks] + self.sharpness[masks].exp() * total

    def fit(self, evidence: Mapping[str, Evidence], masks: Tensor, labels: Tensor, weights: Tensor) -> None:
        posts = weights.sum().clamp(min=1)
        held = [(values, values.detach().clone(), penalty) for values, penalty in self._penalties(float(posts))]
        optimizer = torch.optim.LBFGS([values for values, _, _ in held], max_iter=60, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            drift = sum(penalty * (values - start).square().sum() for values, start, penalty in held)
            loss = (label_loss(self(evidence, masks), labels) @ weights + drift) / posts
            loss.backward()
            return loss.detach()

        with torch.enable_grad():
            optimizer.step(objective)

    def _penalties(self, posts: float) -> Iterator[tuple[Tensor, float]]:
        """Each parameter that has any values, with the strength of its penalty."""
        for source in self.sources.values():
            assert isinstance(source, SourceWeights)
            if source.trust.numel():
                yield source.trust, _TRUST_PENALTY * min(1.0, _FEW_POSTS / posts)
            if source.slopes.numel():
                yield source.slopes, source.slope_penalty
        yield self.sharpness, _SHARPNESS_PENALTY
        yield self.bias, _BIAS_PENALTY
        yield self.modality_bias, _BIAS_PENALTY


def shift_prevalence(logits: Tensor, prior: Tensor, prevalence: float) -> Tensor:
    """Bayes' rule for posts of which a share `prevalence` is not real. The other classes keep their proportions."""
    shift = torch.full_like(prior, prevalence / (1 - float(prior[0])))
    shift[0] = (1 - prevalence) / prior[0]
    return logits + shift.log()


def suspicion_log_odds(logits: Tensor) -> Tensor:
    """[B]: the log-odds that a post is not real."""
    return logits[:, 1:].logsumexp(1) - logits[:, 0]
