"""Fine-tune the encoder with the matcher's own loss, from the files that `training.prepared` has written."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vaeclip import cache, storage
from vaeclip.copies.splits import TRAIN, VAL
from vaeclip.features.checkpoint import Checkpoint
from vaeclip.features.fast_model import has_bf16
from vaeclip.features.frozen_blocks import TrainableEncoder
from vaeclip.papers.settings import MatcherSettings
from vaeclip.training.checkpoints import checkpoint_name
from vaeclip.training.loop import Loop
from vaeclip.training.matching import Matching
from vaeclip.training.prepared import PreparedPairs, PreparedReader
from vaeclip.training.stage import Record


def finetune_encoder(
    prepared: PreparedPairs, out: str, loop: Loop, *, settings: MatcherSettings, seed: int, precision: str
) -> list[Record]:
    """One worker's whole job. The first worker saves the checkpoint in `out`."""
    pairs, checkpoint, device = prepared.pairs, prepared.checkpoint, loop.group.device
    can_use_bf16 = has_bf16() if device == "cpu" else torch.cuda.is_bf16_supported(False)
    encoder = TrainableEncoder(
        checkpoint,
        prepared.layers,
        from_hidden=prepared.holds_hidden,
        mixed_precision=can_use_bf16 and precision != "fp32",
        device=device,
    )
    with tempfile.TemporaryDirectory(dir=cache.folder("training")) as folder:
        read = PreparedReader(prepared, folder)
        matching = Matching(
            encode=lambda modality, rows: encoder(read(modality, rows)),
            ids=pairs.ids,
            train=np.flatnonzero(pairs.splits == TRAIN),
            val=np.flatnonzero(pairs.splits == VAL),
            scale=encoder.scale,
            settings=settings,
            group=loop.group,
            rows_at_once=32,
        )
        stage = matching.stage(
            fold=0,
            checkpoint_name=checkpoint_name(pairs.digest, "encoder"),
            parameters=encoder.parameters(),
            seed=seed,
            may_keep_start=True,
        )
        history = loop.fit(stage)
    if loop.group.rank == 0:
        _save(checkpoint, None if history[0]["kept"] else encoder.model, out)
    return history


def _save(checkpoint: Checkpoint, model: Any | None, out: str) -> None:
    """With no model, the starting weights are copied as they are, so that their stores stay valid."""
    with tempfile.TemporaryDirectory(dir=cache.folder("training")) as folder:
        files = {
            file.name: file
            for file in checkpoint.folder.iterdir()
            if file.suffix in (".json", ".txt", ".model") and file.name[0] != "_"
        }
        if model is None:
            files |= {file.name: file for file in checkpoint.weight_files}
        else:
            model.cpu().save_pretrained(folder)
            files = {name: file for name, file in files.items() if not name.endswith(".index.json")}
            files |= {file.name: file for file in Path(folder).iterdir()}
        for name, file in files.items():
            storage.write(f"{out}/{name}", file.read_bytes())
