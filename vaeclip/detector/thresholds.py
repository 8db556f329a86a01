"""What flagging posts at each of several thresholds would catch, and what it would cost."""

from typing import Any

import numpy as np

THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
PREVALENCES = (0.01, 0.05, 0.2)


@np.errstate(invalid="ignore")
def threshold_table(
    suspect: np.ndarray, suspicion: np.ndarray, weights: np.ndarray, own_prevalence: float
) -> list[dict[str, Any]]:
    """`suspect` says which posts are not real, and `suspicion` is the model's probability of that.

    Precision and the share flagged are for `own_prevalence`. Precision is then given for lower prevalences too.
    """
    prevalences = np.array([own_prevalence, *PREVALENCES])
    table = []
    for threshold in THRESHOLDS:
        flagged = weights * (suspicion >= threshold)
        recall = flagged[suspect].sum() / weights[suspect].sum()
        false_positive_rate = flagged[~suspect].sum() / weights[~suspect].sum()
        shares_flagged = prevalences * recall + (1 - prevalences) * false_positive_rate
        precision, *lower_precisions = map(as_json_number, prevalences * recall / shares_flagged)
        table.append(
            {
                "threshold": threshold,
                "precision": precision,
                "recall": as_json_number(recall),
                "false_positive_rate": as_json_number(false_positive_rate),
                "share_flagged": as_json_number(shares_flagged[0]),
                "precision_at_prevalence": dict(zip(map(str, PREVALENCES), lower_precisions)),
            }
        )
    return table


def as_json_number(value: float) -> float | None:
    """JSON has no NaN, so an undefined figure becomes null."""
    return None if np.isnan(value) else float(value)
