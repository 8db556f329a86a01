"""Remarks for the user on a finished training."""

from typing import Any


def matcher_notes(history: list[dict[str, Any]]) -> list[str]:
    epochs = [record for record in history if record["stage"] == "matcher"]
    notes = []
    if any(record.get("clean_share") == 0 for record in epochs):
        notes.append(
            "In some epochs next to no pair reached --gmm-threshold, so the clean set and the key library were empty."
        )
    if any(record["kept"] and record["epoch"] == 0 for record in epochs):
        notes.append("No epoch beat the starting weights on validation data, so those were kept.")
    return notes
