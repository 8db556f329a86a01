"""The whole detector: a network for each fold, the linear paths beside them, and the calibrator over both."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from vaeclip.evidence.ngrams import BUCKETS
from vaeclip.model.calibration import Calibrator, Evidence, form_of, shift_prevalence, suspicion_log_odds
from vaeclip.model.linear import VIEWS, Views, apply_logistic
from vaeclip.model.network import PARTS, Network, is_present
from vaeclip.settings import ModelSettings


class Verdicts(NamedTuple):
    """For B posts. A pair-only model has no classes."""

    probabilities: Tensor  # [B, C]
    similarity: Tensor  # [B]
    mismatch_probability: Tensor  # [B]
    reasons: Tensor  # [B, PARTS]: what each part adds to the log-odds of not being real


class Ensemble(nn.Module):
    cue: Tensor  # [D + 1]: the direction of doctored images, and an offset, scaled to unit variance

    def __init__(self, width: int, classes: int, settings: ModelSettings, seed: int = 0) -> None:
        super().__init__()
        self.settings, self.classes = settings, classes
        self.members = nn.ModuleList()
        with torch.random.fork_rng(devices=[]):
            for fold in range(settings.folds):
                torch.manual_seed(100 * seed + fold)
                self.members.append(Network(width, classes, settings))
        if classes:
            self.views = Views(width)
            self.calibrator = Calibrator(classes)
            self.register_buffer("cue", torch.zeros(width + 1))
            sizes = dict.fromkeys(VIEWS, width) | {"ngrams": BUCKETS} if settings.linear_paths else {}
            self.paths = nn.ParameterDict(
                {view: nn.Parameter(torch.zeros(size + 1, 2, classes), False) for view, size in sizes.items()}
            )

    @property
    def networks(self) -> list[Network]:
        return cast(list[Network], list(self.members))

    def visible(self, images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, without a modality that this model does not look at."""
        modalities = self.settings.modalities
        return images * 0 if modalities == "text" else images, texts * 0 if modalities == "image" else texts

    def evidence(self, network: Tensor, paths: Tensor, mismatch: Tensor, images: Tensor, texts: Tensor) -> Evidence:
        """Leaves out whatever speaks for an absent image or text."""
        has_image, has_text = is_present(images), is_present(texts)
        speaks = torch.cat([has_image, has_text, has_image & has_text, has_text], dim=1)
        cue = (images @ self.cue[:-1] + self.cue[-1]).clamp(-4, 4) * has_image.flatten()
        return Evidence(network, paths * speaks[:, :, None, None], mismatch, cue, form_of(has_image, has_text))

    def path_logits(self, views: dict[str, Any], fitted: dict[str, Tensor]) -> Tensor:
        """[B, views, penalties, C]"""
        return torch.stack(
            [torch.from_numpy(apply_logistic(views[view], fitted[view].numpy())) for view in VIEWS], dim=1
        )

    @torch.inference_mode()
    def forward(
        self, images: Tensor, texts: Tensor, wording: Sequence[str | None], prevalence: float | None = None
    ) -> Verdicts:
        raw_similarity = torch.linalg.vecdot(images, texts)
        images, texts = self.visible(images, texts)
        nothing = images.new_zeros(len(images), 0)
        if not self.classes:
            matcher = cast(Any, self.networks[0].matcher)
            similarity = torch.linalg.vecdot(*matcher(images, texts))
            return Verdicts(nothing, similarity, matcher.mismatch_probability(similarity), nothing)

        outputs = []
        for network in self.networks:
            seen, similarity, probability = network(images, texts, network.style_of(texts))
            logits = torch.stack([network.fuse(view).logits for view in (seen, *map(seen.without, PARTS))])
            outputs.append((logits, seen.mismatch, similarity, probability))
        logits, mismatch, similarity, probability = (torch.stack(values).mean(0) for values in zip(*outputs))
        whole, *lacking = logits

        if self.settings.calibrate:
            paths = images.new_zeros(len(images), len(VIEWS), 2, self.classes)
            if self.paths:
                paths = self.path_logits(self.views(images, texts, wording), dict(self.paths))
            evidence = self.evidence(whole, paths, mismatch, images, texts)
            terms = self.calibrator.terms(evidence)
            lacking = [
                self.calibrator(evidence._replace(network=less)) - terms[part] for part, less in zip(PARTS, lacking)
            ]
            whole = self.calibrator(evidence)
        reasons = torch.stack([suspicion_log_odds(whole) - suspicion_log_odds(less) for less in lacking], dim=1)
        if prevalence is not None:
            whole = shift_prevalence(whole, self.calibrator.prior, prevalence)
        return Verdicts(whole.softmax(1), similarity if self.settings.matcher else raw_similarity, probability, reasons)
