"""Copies of a local store with changed columns, so that an experiment need not embed its corpus again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vaeclip.store.parts import write_part

CAPTION = ["text", "text_embedding", "text_hash"]


def read_store(store: Path) -> pa.Table:
    return pa.concat_tables(pq.read_table(store / part["name"]) for part in _manifest(store)["parts"])


def write_variant(store: Path, posts: pa.Table, out: Path) -> Path:
    """`posts` has the store's rows. The parts get new names, since a part's name stands for its content."""
    if (out / "_manifest.json").exists():
        return out
    out.mkdir(parents=True, exist_ok=True)
    manifest, start = _manifest(store), 0
    files = manifest["files"] = {"_cues.json": manifest.get("files", {}).get("_cues.json")}
    for part in manifest["parts"]:
        part["name"] = part["name"].replace(".parquet", f"{out.name.replace('-', '_')}.parquet")
        files[part["name"]] = write_part(str(out / part["name"]), posts.slice(start, part["rows"]))
        start += part["rows"]
    shutil.copy(store / "_cues.json", out)
    (out / "_manifest.json").write_text(json.dumps(manifest))
    return out


def with_column(posts: pa.Table, name: str, values: object) -> pa.Table:
    return posts.set_column(posts.column_names.index(name), name, values)


def with_captions_from(posts: pa.Table, sources: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    """Row i gets the caption of row sources[i]. Also returns which pairs are now mismatched."""
    images = np.array([" ".join(hashes) for hashes in posts["image_hashes"].to_pylist()])
    for name in CAPTION:
        posts = with_column(posts, name, posts[name].take(sources))
    return posts, images[sources] != images


def shuffled_sources(splits: np.ndarray, shuffled: list[str | None], share: float, seed: int) -> np.ndarray:
    """In each of the named splits, a share of the pairs pass their captions round."""
    rng, sources = np.random.default_rng(seed), np.arange(len(splits))
    for split in shuffled:
        rows = rng.permutation(np.flatnonzero(splits == split))
        rows = rows[: round(share * len(rows))]
        sources[rows] = np.roll(rows, 1)
    return sources


def show(title: str, header: list[str], rows: list[list[object]]) -> None:
    """Print a Markdown table."""
    print(
        f"\n### {title}\n",
        *(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]),
        sep="\n",
        flush=True,
    )


def _manifest(store: Path) -> dict:
    return json.loads((store / "_manifest.json").read_text())
