"""The matching paper's measure: retrieval in both directions, for any number of captions an image."""

import numpy as np
import torch
from torch import Tensor

Ranks = dict[str, Tensor]  # for each direction, how many wrong items beat each query's best right one
_CELLS_AT_ONCE = 2**24


def retrieval_ranks(vectors: dict[str, Tensor], ids: dict[str, np.ndarray]) -> Ranks:
    """From N pairs' [N, D] vectors and [N] ids, by modality. Each distinct image or text is one query and one item."""
    distinct, positions = {}, {}
    for modality in ("image", "text"):
        _, first, inverse = np.unique(ids[modality], return_index=True, return_inverse=True)
        distinct[modality] = vectors[modality][first].float().cpu()
        positions[modality] = torch.from_numpy(inverse)
    return {
        f"{query}_to_{item}": _best_ranks(distinct[query], distinct[item], positions[query], positions[item])
        for query, item in (("image", "text"), ("text", "image"))
    }


def _best_ranks(queries: Tensor, gallery: Tensor, query_of_pair: Tensor, item_of_pair: Tensor) -> Tensor:
    """[Q]: how many wrong items score at least as high as each query's best right one."""
    ranks, step = [], max(1, _CELLS_AT_ONCE // len(gallery))
    for start in range(0, len(queries), step):
        scores = queries[start : start + step] @ gallery.T
        in_block = (query_of_pair >= start) & (query_of_pair < start + step)
        is_right = torch.zeros_like(scores, dtype=torch.bool)
        is_right[query_of_pair[in_block] - start, item_of_pair[in_block]] = True
        best = scores.masked_fill(~is_right, -torch.inf).amax(1, keepdim=True)
        ranks.append(((scores >= best) & ~is_right).sum(1))
    return torch.cat(ranks)


def recalls(ranks: Ranks) -> dict[str, dict[str, float]]:
    """R@1, R@5 and R@10, in percent."""
    return {
        direction: {f"r{k}": 100 * (found < k).double().mean().item() for k in (1, 5, 10)}
        for direction, found in ranks.items()
    }


def recall_sum(ranks: Ranks) -> float:
    return sum(sum(values.values()) for values in recalls(ranks).values())


def reciprocal_rank(ranks: Ranks) -> float:
    """The mean over both directions. It is smoother than a recall, and a mismatched pair costs at most one query."""
    return float(np.mean([(1 / (1 + found)).mean().item() for found in ranks.values()]))
