"""A source of evidence of your own, with a column group that feeds it. With this folder on PYTHONPATH:

    vaeclip train STORE --out MODEL --evidence shouting:Shouting
    vaeclip score STORE --model MODEL --out SCORES --allow-evidence shouting:Shouting

The scores gain a column `reason_shouting`. Each job computes the group's column, unless you keep it in the store:

    vaeclip.add_columns(STORE, shouting.CAPITALS)
"""

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from vaeclip.evidence.source import Evidence, EvidenceSource
from vaeclip.features.batch import Batch
from vaeclip.store.column_groups import Column, ColumnGroup
from vaeclip.training.fold import Fold


def share_of_capitals(posts: pa.Table) -> pa.Array:
    capitals = pc.count_substring_regex(posts["text"], r"\p{Lu}")
    letters = pc.max_element_wise(pc.count_substring_regex(posts["text"], r"\p{L}"), 1)
    return pc.divide(capitals.cast(pa.float32()), letters.cast(pa.float32())).fill_null(0)


CAPITALS = ColumnGroup(name="capitals", version=1, columns={"capitals": Column(["text"], share_of_capitals)})


class Shouting(EvidenceSource):
    """How many more capitals a text has than real posts do. The calibrator learns what that says about its class."""

    name = "shouting"
    reason = "shouting"
    requires = ("text",)
    column_groups = (CAPITALS,)
    slopes = (0.0,)  # one feature, with no opinion on it to begin with

    mean: Tensor
    std: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))

    def fit(self, fold: Fold) -> None:
        batch, labels, _ = fold.examples()
        capitals = torch.tensor(batch["capitals"].to_numpy())
        self.mean.copy_(capitals[labels == 0].mean())
        self.std.copy_(capitals.std().clamp(min=0.01))

    def forward(self, batch: Batch) -> Evidence:
        capitals = torch.tensor(batch["capitals"].to_numpy())
        return Evidence.from_features(((capitals - self.mean) / self.std).clamp(-4, 4)[:, None], self.classes)
