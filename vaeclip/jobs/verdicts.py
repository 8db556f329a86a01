"""The steps of `score` that read `--labels` and match with `--known`."""

from dataclasses import dataclass

from vaeclip.corpus.label_tables import label_files
from vaeclip.corpus.settings import LabelSettings
from vaeclip.detector.verdicts import MATCHES_SUFFIX, GivenVerdicts, classes_of_known, load_verdicts
from vaeclip.errors import VaeclipError
from vaeclip.jobs.known_items import KnownSource
from vaeclip.jobs.settings import MatchSettings, ScoreSettings
from vaeclip.manifest import MatchesManifest
from vaeclip.runtime import console
from vaeclip.store.columns import count_values
from vaeclip.store.labelled import find_labelled
from vaeclip.store.outputs import Output
from vaeclip.store.parts import add_counts
from vaeclip.store.reader import Store
from vaeclip.store.writer import writing


@dataclass(frozen=True)
class VerdictSources:
    labels: LabelSettings
    known: KnownSource | None
    owns_store: bool

    @classmethod
    def open(cls, settings: ScoreSettings, reads_corpus: bool) -> "VerdictSources":
        """The plain column flags describe the corpus. With a store, they describe --labels, or failing that --known."""
        for_labels, for_known = settings.for_label_table(), settings.for_known_table()
        if not reads_corpus:
            spare = [name for name in for_known if not (settings.labels and name in for_labels)]
            for_known |= {name: for_known[name] or getattr(settings, name) for name in spare}
            for_labels = {name: named or getattr(settings, name) for name, named in for_labels.items()}
        labels = LabelSettings(**settings.only(LabelSettings) | for_labels)
        if not settings.known:
            return cls(labels, None, reads_corpus)
        shared = settings.model_dump(include=set(MatchSettings.model_fields), exclude_unset=True)
        reading = MatchSettings.of(shared | for_known | {"split_column": None, "group_column": None})
        try:
            return cls(labels, KnownSource.open(settings.known, reading), reads_corpus)
        except VaeclipError as error:
            hint = " For --known, such flags start with --known-." if "-column" in str(error) else ""
            raise VaeclipError(f"{error}{hint}") from None

    def inputs(self) -> list[str]:
        return [*label_files(self.labels), *(self.known.inputs() if self.known else [])]

    def read(self, store: Store, classes: list[str], out: str) -> tuple[GivenVerdicts, Output[MatchesManifest] | None]:
        """The known items and their matches stay in `out`, for the next run."""
        verdicts = None
        if self.labels.labels:
            labelled = find_labelled(store, self.labels)
            console.say("\n".join(labelled.notes))
            verdicts = load_verdicts(store, labelled, classes)
        if not self.known:
            return GivenVerdicts(labelled=verdicts), None
        from vaeclip.jobs.match import Sides, summarise, write_matches

        items = self.known.as_store(store, f"{out}/_known")
        counts = add_counts(count_values(part["label"]) for part in items.scan(["label"]))
        class_of, note = classes_of_known(counts, bool(counts or items.headers("label")), classes)
        console.say(note)
        with writing(f"{out}/_matches", "matches", {}, overwrite=True) as writer:
            sides = Sides.prepare(store, items, self.known, self.owns_store)
            matches = write_matches(sides, writer, self.known.settings, MATCHES_SUFFIX)
        summarise(matches, store, items)
        return GivenVerdicts(labelled=verdicts, matches=matches.url, class_of=class_of), matches
