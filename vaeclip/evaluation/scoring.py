"""Parts of a store to parts of scores."""

from typing import Any

import pyarrow.compute as pc

from vaeclip.copies.fingerprints import identity
from vaeclip.detector import NEEDS, Detector
from vaeclip.settings import VerdictSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import PartToScore, read_named, read_part, summarise_scores, write_part
from vaeclip.threads import map_on_cores


class PartScorer:
    def __init__(self, model: str, fusion: str, verdict: VerdictSettings, threads: int | None) -> None:
        self.verdict, self.threads = verdict, threads
        self.detector = Detector.load(model, allow_fusion=fusion)
        known = read_named(Output.open(model, "model"), "posts.parquet", ["key", "post", "side"])
        self.known, self.splits = identity(known).combine_chunks(), known["side"]
        self.known_sources = set(pc.unique(pc.replace_substring_regex(known["key"], r":\d+$", "")).to_pylist())

    def __call__(self, parts: list[PartToScore]) -> list[dict[str, Any]]:
        return map_on_cores(self._score, parts, self.threads)

    def _score(self, part: PartToScore) -> dict[str, Any]:
        columns = ["id", "key", "split", "text_hash", "image_hashes", *NEEDS]
        posts = read_part(part.source, columns, part.checksum)
        split = posts["split"]
        if posts["key"][0].as_py().rpartition(":")[0] in self.known_sources:
            # The side that a post had in training, which may have been drawn. The part is what gets hashed.
            ours = identity(posts).combine_chunks()
            shared = pc.is_in(self.known, ours)
            split = pc.coalesce(self.splits.filter(shared).take(pc.index_in(ours, self.known.filter(shared))), split)
        scores = self.detector.score(posts, self.verdict).add_column(0, "id", posts["id"])
        scores = scores.append_column("split", split).append_column("key", posts["key"])
        scores = scores.replace_schema_metadata({"source": part.checksum or ""})
        return summarise_scores(part.name, scores) | {"checksum": write_part(part.target, scores)}
