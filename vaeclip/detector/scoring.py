"""Parts of a store to parts of scores."""

import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.copies.identity import row_identity
from vaeclip.detector.api import Detector
from vaeclip.detector.card import POSTS, SavedModel
from vaeclip.detector.known import MATCH_COLUMNS
from vaeclip.detector.settings import VerdictSettings
from vaeclip.detector.verdicts import MATCHES_SUFFIX, GivenVerdicts
from vaeclip.evidence.known import NO_LINKS, Links
from vaeclip.manifest import ScoresPart
from vaeclip.store.derived import PartTask, summarise_scores_part
from vaeclip.store.parts import read_part, read_table
from vaeclip.store.reader import derived_name
from vaeclip.store.resume import WrittenPart
from vaeclip.threads import map_on_cores


class PartScorer:
    def __init__(self, model: SavedModel, verdict: VerdictSettings, given: GivenVerdicts, threads: int | None) -> None:
        self.verdict, self.given, self.threads = verdict, given, threads
        self.detector = Detector.from_saved(model, given.labelled)
        selected = read_table(model.output, POSTS, ["key", "post", "side"])
        self.selected_rows, self.selected_splits = row_identity(selected).combine_chunks(), selected["side"]
        self.selected_files = set(pc.unique(_file_of(selected["key"])).to_pylist())

    def __call__(self, tasks: list[PartTask]) -> list[WrittenPart[ScoresPart]]:
        return map_on_cores(self._score, tasks, self.threads)

    def _score(self, task: PartTask) -> WrittenPart[ScoresPart]:
        columns = ["id", "key", "split", "text_hash", "image_hashes", *self.detector.columns]
        posts = task.source.read(columns, self.detector.column_groups)
        scores = self.detector.score(posts, self.verdict, self._matched(task, posts)).add_column(0, "id", posts["id"])
        scores = scores.append_column("split", self._splits(posts)).append_column("key", posts["key"])
        return task.write(scores, summarise_scores_part)

    def _matched(self, task: PartTask, posts: pa.Table) -> Links:
        if not self.given.matches:
            return NO_LINKS
        matches = read_part(f"{self.given.matches}/{derived_name(task.name, MATCHES_SUFFIX)}", MATCH_COLUMNS)
        return self.detector.known.links_of_matches(matches, posts["key"].combine_chunks(), self.given.class_of)

    def _splits(self, posts: pa.Table) -> pa.ChunkedArray:
        """The split that each post had in the model's training, which may have been drawn, or else its own."""
        if _file_of(posts["key"][:1])[0].as_py() not in self.selected_files:  # a part's posts come from one file
            return posts["split"]
        rows = row_identity(posts).combine_chunks()
        # Arrow builds a hash table of its second argument, so the model's many posts are narrowed down first.
        in_part = pc.is_in(self.selected_rows, rows)
        positions = pc.index_in(rows, self.selected_rows.filter(in_part))
        return pc.coalesce(self.selected_splits.filter(in_part).take(positions), posts["split"])


def _file_of(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """A post's key is FILE:ROW."""
    return pc.replace_substring_regex(keys, r":\d+$", "")
