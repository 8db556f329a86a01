"""Retrieval in both directions, for any number of captions an image."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vaeclip.copies.fingerprints import codes, image_ids
from vaeclip.store.parts import EMBEDDINGS, embedding_matrix

PAIR_COLUMNS = [*EMBEDDINGS, "image_hashes", "text_hash"]
DIRECTIONS = ("image_to_text", "text_to_image")
_BLOCK_CELLS = 2**24


def best_ranks(queries: Tensor, gallery: Tensor, links: Tensor) -> Tensor:
    """[Q]: how many wrong items score at least as high as each query's best right one.

    `links` [L, 2] pairs each query with its right items.
    """
    ranks, step = [], max(1, _BLOCK_CELLS // len(gallery))
    for start in range(0, len(queries), step):
        scores = queries[start : start + step] @ gallery.T
        query, item = links[(links[:, 0] >= start) & (links[:, 0] < start + step)].T
        right = torch.zeros_like(scores, dtype=torch.bool)
        right[query - start, item] = True
        best = scores.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
        ranks.append(((scores >= best) & ~right).sum(1))
    return torch.cat(ranks)


def retrieval_ranks(images: Tensor, texts: Tensor, of_image: np.ndarray, of_text: np.ndarray) -> dict[str, Tensor]:
    """From [N, D] vectors and [N] ids of N pairs. Each distinct image or text is one query and one gallery item."""
    (_, first_image, image), (_, first_text, text) = (
        np.unique(ids, return_index=True, return_inverse=True) for ids in (of_image, of_text)
    )
    images, texts, links = (
        images[first_image].cpu(),
        texts[first_text].cpu(),
        torch.from_numpy(np.stack([image, text], axis=1)),
    )
    return dict(zip(DIRECTIONS, (best_ranks(images, texts, links), best_ranks(texts, images, links.flip(1)))))


def recalls(ranks: dict[str, Tensor]) -> dict[str, dict[str, float]]:
    """R@1, R@5 and R@10, in percent."""
    return {
        direction: {f"r{k}": 100 * (found < k).double().mean().item() for k in (1, 5, 10)}
        for direction, found in ranks.items()
    }


def pair_recalls(
    pairs: pa.Table, matcher: Callable[..., tuple[Tensor, Tensor]] | None = None
) -> dict[str, dict[str, float]]:
    """`recalls` for rows of a store that each have an image and a text. They need `PAIR_COLUMNS`."""
    width = len(pairs["text_embedding"][0])
    images, texts = (torch.from_numpy(embedding_matrix(pairs[name], width)).float() for name in EMBEDDINGS)
    with torch.inference_mode():
        images, texts = matcher(images, texts) if matcher else (images, texts)
        return recalls(retrieval_ranks(images, texts, image_ids(pairs), codes(pairs["text_hash"])))


def recall_sum(ranks: dict[str, Tensor]) -> float:
    return sum(sum(values.values()) for values in recalls(ranks).values())


def reciprocal_rank(ranks: dict[str, Tensor]) -> float:
    """Smoother than a recall, and a mismatched pair can cost no more than one."""
    return float(np.mean([(1 / (1 + found)).mean().item() for found in ranks.values()]))
