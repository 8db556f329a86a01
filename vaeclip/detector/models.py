"""The two kinds of model: a classifier of labelled posts, and a matcher alone for unlabelled pairs."""

from typing import cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from vaeclip.detector.calibration import Calibrator, Uncalibrated, shift_prevalence, suspicion_log_odds
from vaeclip.detector.ensemble import FoldEnsemble
from vaeclip.detector.settings import ModelSettings, VerdictSettings
from vaeclip.errors import VaeclipError
from vaeclip.evidence.catalogue import source_builders
from vaeclip.evidence.known import NO_LINKS, Links, apply_links
from vaeclip.evidence.network import NetworkSource
from vaeclip.evidence.source import column_groups_of
from vaeclip.features.batch import Batch, hidden_modalities, modality_mask
from vaeclip.papers.initialisation import draw_seed, seeded
from vaeclip.papers.matcher import Matcher
from vaeclip.papers.network import Network
from vaeclip.store.column_groups import ColumnGroup

Columns = dict[str, pa.Array]


class Classifier(nn.Module):
    """Sources of evidence, and the calibrator that weighs them."""

    def __init__(
        self, width: int, classes: list[str], sources: list[str], settings: ModelSettings, seed: int = 0
    ) -> None:
        super().__init__()
        self.classes, self.settings = classes, settings
        builders = source_builders(settings, sources, width, len(classes))
        self.ensembles = {name: FoldEnsemble(build, settings.folds, seed) for name, build in builders.items()}
        self.sources = nn.ModuleDict(self.ensembles)  # the same modules, registered so that they are saved
        self.column_groups = column_groups_of(each.first for each in self.ensembles.values())
        self.calibrator = Uncalibrated(len(classes))
        if settings.calibrate:
            self.calibrator = Calibrator(len(classes), {name: each.first for name, each in self.ensembles.items()})

    def network(self, fold: int = 0) -> Network:
        return cast(NetworkSource, self.ensembles[NetworkSource.name].copies[fold]).network

    @property
    def matcher(self) -> Matcher | None:
        return self.network().matcher

    @torch.inference_mode()
    def score(self, batch: Batch, verdict: VerdictSettings, links: Links = NO_LINKS) -> Columns:
        shown = self._shown(batch)
        masks = modality_mask(shown.present)
        explained = {name: ensemble.explain(shown) for name, ensemble in self.ensembles.items()}
        evidence = {name: each.evidence for name, each in explained.items()}
        logits = self.calibrator(evidence, masks)

        reasons = {}
        for reason in dict.fromkeys(reason for each in explained.values() for reason in each.without):
            changed = {name: each.without[reason] for name, each in explained.items() if reason in each.without}
            logits_without = self.calibrator(evidence | changed, masks)
            reasons[f"reason_{reason}"] = suspicion_log_odds(logits) - suspicion_log_odds(logits_without)

        if verdict.prevalence is not None:
            logits = shift_prevalence(logits, self.calibrator.prior, verdict.prevalence)
        known = apply_links(logits.softmax(1).numpy(), links)
        probabilities = torch.from_numpy(known.probabilities)
        reasons["reason_known"] = _bounded_log_odds(probabilities) - _bounded_log_odds(logits.softmax(1))
        further = {name: values for each in explained.values() for name, values in each.scores.items()}
        similarity = further.pop("similarity") if "similarity" in further else batch.cosines()

        is_usable = batch.has("image") | batch.has("text") | torch.from_numpy(known.is_labelled)
        predicted = _column(_predicted_class(probabilities, verdict.threshold), is_usable)
        columns = {"prediction": pa.array(self.classes).take(predicted)}
        columns |= {f"p_{name}": _column(values, is_usable) for name, values in zip(self.classes, probabilities.T)}
        columns |= _pair_columns(batch, similarity, further.pop("mismatch_probability", None))
        columns |= {name: _column(values, is_usable) for name, values in (reasons | further).items()}
        return columns | {"known_id": known.ids, "known_kind": known.kinds}

    @torch.inference_mode()
    def features(self, batch: Batch, fold: int) -> dict[str, np.ndarray]:
        network = self.network(fold)
        inputs, _ = network(self._shown(batch))
        outputs = network.fuse(inputs)
        return {"style": inputs.style.numpy(), "semantic": outputs.semantic.numpy(), "fused": outputs.fused.numpy()}

    def _shown(self, batch: Batch) -> Batch:
        return batch.without(*hidden_modalities(self.settings.modalities))


class MatcherOnly(nn.Module):
    """Scores how well each image fits its text. It has no classes, and so no verdicts or reasons."""

    def __init__(self, width: int, seed: int = 0) -> None:
        super().__init__()
        self.column_groups: list[ColumnGroup] = []
        with seeded(seed, fold=0):
            draw_seed()  # as a network does before it builds its matcher, so that the two start alike
            self.matcher = Matcher(width)

    @torch.inference_mode()
    def score(self, batch: Batch, verdict: VerdictSettings, links: Links = NO_LINKS) -> Columns:
        similarity = self.matcher(batch).cosines()
        columns = {"prediction": pa.nulls(len(batch), pa.string())}
        return columns | _pair_columns(batch, similarity, self.matcher.mismatch_probability(similarity))

    def features(self, batch: Batch, fold: int) -> dict[str, np.ndarray]:
        raise VaeclipError("This model was trained on unlabelled pairs, so it has only a matcher and no features.")


Model = Classifier | MatcherOnly


def _bounded_log_odds(probabilities: Tensor) -> Tensor:
    """A label makes a probability 0 or 1, and a reason must still be finite."""
    return suspicion_log_odds(probabilities.clamp(min=1e-6).log())


def _predicted_class(probabilities: Tensor, threshold: float | None) -> Tensor:
    if threshold is None:
        return probabilities.argmax(1)
    is_flagged = 1 - probabilities[:, 0] >= threshold
    likeliest_other = 1 + probabilities[:, 1:].argmax(1)
    return torch.where(is_flagged, likeliest_other, 0)


def _pair_columns(batch: Batch, similarity: Tensor, mismatch_probability: Tensor | None) -> Columns:
    """Both are null unless a post has an image and a text. A model without a matcher gives no probability."""
    is_pair = batch.has("image", "text")
    columns = {"similarity": _column(similarity, is_pair), "mismatch_probability": pa.nulls(len(batch), pa.float32())}
    if mismatch_probability is not None:
        columns["mismatch_probability"] = _column(mismatch_probability, is_pair)
    return columns


def _column(values: Tensor, is_valid: Tensor) -> pa.Array:
    return pa.array(values.numpy(), mask=~is_valid.numpy())
