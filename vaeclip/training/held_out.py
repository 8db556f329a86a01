"""Calibration on posts that the networks and paths were not trained on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vaeclip.copies.splits import VAL
from vaeclip.evaluation.metrics import threshold_table
from vaeclip.model.calibration import Calibrator, Evidence, absence_blind
from vaeclip.model.ensemble import Ensemble
from vaeclip.model.losses import label_loss
from vaeclip.training.data import Posts
from vaeclip.training.stages import blocks

_DROPPED_VIEW_WEIGHT = 0.5


class HeldOut:
    """Evidence on posts that it was not trained on: each fold from its own network, and validation from all.

    Each post is taken as it is, and also without its image and without its text.
    """

    def __init__(self, ensemble: Ensemble, posts: Posts, weights: np.ndarray, folds: np.ndarray, paths: Tensor) -> None:
        self.ensemble, self.posts, self.paths = ensemble, posts, paths
        self.weights, self.folds = weights[posts.sample], folds[posts.sample]
        self.is_val = posts.selection.splits[posts.sample] == VAL
        self.votes = np.zeros(len(posts.sample), dtype=np.float32)
        self.logits = torch.zeros(3, len(posts.sample), ensemble.classes)
        self.mismatch = torch.zeros(3, len(posts.sample), 2)

    @torch.no_grad()
    def add(self, fold: int) -> None:
        network = self.ensemble.networks[fold]
        for rows in blocks(np.flatnonzero(self.is_val | (self.folds == fold))):
            images, texts = self.ensemble.visible(*self.posts.embeddings(self.posts.sample[rows]))
            seen, _, _ = network(images, texts, network.style_of(texts))
            views = seen, seen.without("image", "mismatch"), seen.without("text", "mismatch", "style")
            self.logits[:, rows] += torch.stack([network.fuse(view).logits for view in views])
            self.mismatch[0, rows] += seen.mismatch
            self.votes[rows] += 1

    @torch.no_grad()
    def calibrate(self, calibrator: Calibrator) -> tuple[float, list[dict[str, Any]]]:
        """Fit `calibrator`. Returns the validation log-loss, and the table of thresholds."""
        rows = np.flatnonzero(self.votes)
        images, texts = self.ensemble.visible(*self.posts.embeddings(self.posts.sample[rows]))
        votes, labels = (
            torch.from_numpy(self.votes[rows, None]),
            torch.from_numpy(self.posts.selection.labels[self.posts.sample[rows]]),
        )
        views = [
            self.ensemble.evidence(logits[rows] / votes, self.paths[rows], mismatch[rows] / votes, *shown)
            for logits, mismatch, shown in zip(
                self.logits, self.mismatch, ((images, texts), (images * 0, texts), (images, texts * 0))
            )
        ]
        logits = views[0].network
        if self.ensemble.settings.calibrate:
            evidence, weights = Evidence(*map(torch.cat, zip(*views))), self.weights[rows]
            dropped = _DROPPED_VIEW_WEIGHT * weights * (views[0].form == 3).numpy()
            all_labels = labels.repeat(3)
            blind = absence_blind(
                evidence.form.numpy(),
                all_labels.numpy(),
                np.concatenate([weights, dropped, dropped]),
                calibrator.prior.numpy(),
            )
            used = torch.from_numpy(blind > 0)
            calibrator.fit(
                Evidence(*(values[used] for values in evidence)), all_labels[used], torch.from_numpy(blind)[used]
            )
            logits = calibrator(views[0])
        log_loss = np.average(label_loss(logits, labels).numpy(), weights=self.weights[rows] * self.is_val[rows])
        return float(log_loss), threshold_table(
            labels.numpy() > 0, 1 - logits.softmax(1)[:, 0].numpy(), self.weights[rows], 1 - float(calibrator.prior[0])
        )
