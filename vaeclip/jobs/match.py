"""`vaeclip match`: a store and known items -> one part of matches for each part of the store."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vaeclip import __version__, hashing, storage
from vaeclip.copies.items import Layout
from vaeclip.copies.match_parts import Matching, MatchTask, PartMatcher
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.corpus.times import time_column
from vaeclip.features.sentences import find_text_encoder, sentence_group
from vaeclip.jobs.add_columns import add_standard_groups, say_how_to_keep
from vaeclip.jobs.known_items import KnownSource, list_items
from vaeclip.jobs.settings import MatchSettings
from vaeclip.manifest import MatchesManifest, MatchesPart
from vaeclip.ownership import KNOWN_ITEMS
from vaeclip.runtime import console
from vaeclip.runtime.placement import Step, place
from vaeclip.runtime.pools import in_bundles, map_tasks, threaded_pool
from vaeclip.runtime.tracking import tracked
from vaeclip.store.derived import DerivedParts, PartTask, refuse_other_store, stamp_of, summarise_matches_part
from vaeclip.store.outputs import Output, open_output
from vaeclip.store.parts import add_counts, write_part
from vaeclip.store.reader import Store
from vaeclip.store.writer import Writer, writing


def match(store: storage.PathLike, known: storage.PathLike, out: storage.PathLike, **settings: Any) -> dict[str, Any]:
    """Write each post's best known items into `out`. `known` is a corpus or a store. Returns the counts it prints."""
    chosen, posts, out = MatchSettings.of(settings), Store(store), storage.absolute(out)
    source = KnownSource.open(known, chosen)
    job = {"source": posts.url, "known": source.items.url} | chosen.only(CorpusSettings)
    with (
        writing(out, "matches", job, chosen.overwrite, [posts.url, *source.inputs()]) as writer,
        tracked("match") as run,
    ):
        refuse_other_store(writer, posts, chosen.overwrite)
        run.log_settings({"store": posts.url, "known": source.items.url, "matches": out} | chosen.model_dump())
        writer.announce()
        items = source.as_store(posts, f"{out}/_known")
        summary = summarise(write_matches(Sides.prepare(posts, items, source), writer, chosen), posts, items)
        run.log_metrics({"match": summary})
    console.say(f"Matches: {out}")
    return summary


@dataclass(frozen=True, kw_only=True)
class Sides:
    """The two stores of a job, and what is read of each."""

    posts: Store
    known: Store
    post_layout: Layout
    known_layout: Layout
    shared_folders: list[str]

    @classmethod
    def prepare(cls, posts: Store, known: Store, source: KnownSource, owns_posts: bool = False) -> "Sides":
        """Stores inside the job's own output get the text encoder's columns. No other store is written to."""
        settings, describing = source.settings, source.describing_columns(known)
        has_texts = posts.may_have("text") and known.may_have("text")
        has_images = posts.may_have("image") and known.may_have("image")
        text_encoder = find_text_encoder(posts.url, settings.text_encoder) if has_texts else None
        if has_texts and not text_encoder:
            console.say("Without a text encoder, claims are suggested by their wording alone, and never confirmed.")

        def with_layout(store: Store, is_ours: bool, describing: list[str]) -> tuple[Store, Layout]:
            sentences = sentence_group(text_encoder, describing) if text_encoder else None
            if is_ours:
                store = add_standard_groups(store, text_encoder, settings, describing)
            elif sentences and not store.keeps(sentences):
                say_how_to_keep(store, "so its texts are encoded each time")
            return store, Layout(
                root=store.manifest.root,
                image_width=store.width if has_images else None,
                sentences=sentences,
                time_column=time_column(store.manifest.carried),
                describing=describing,
            )

        posts, post_layout = with_layout(posts, owns_posts, [])
        known, known_layout = with_layout(known, source.is_corpus, describing)
        return cls(
            posts=posts,
            known=known,
            post_layout=post_layout,
            known_layout=replace(known_layout, other_columns=known.manifest.carried),
            shared_folders=text_encoder.shared_folders if text_encoder else [],
        )

    def digest_with(self, known_digest: str) -> str:
        """Of all that matches depend on besides the posts."""
        sentences = self.post_layout.sentences
        return hashing.digest(__version__, sentences and sentences.identity, known_digest)


def write_matches(
    sides: Sides, writer: Writer, settings: MatchSettings, suffix: str = ".parquet"
) -> Output[MatchesManifest]:
    """A part that has been matched with the earlier known items is searched only for the new ones."""
    posts, known = sides.posts, sides.known
    known_digest = hashing.digest(known.digest, list(map(known.output.checksum, known.parts)))
    published = writer.manifest if isinstance(writer.manifest, MatchesManifest) else None
    digest = sides.digest_with(known_digest)

    def is_final(part: MatchesPart) -> bool:
        """Pictures that could not be read are tried again, though not merely because the job was stopped."""
        return not (published and part.unchecked and part in published.parts)

    parts = DerivedParts(posts, writer, summarise_matches_part, suffix, lambda _: digest, is_final)
    console.show_repairs(writer.url, parts.damaged)
    item_lists = f"{writer.url}/{KNOWN_ITEMS}", f"{writer.draft}/{KNOWN_ITEMS}"
    write_part(item_lists[1], list_items(known, list(sides.known_layout.describing)))
    earlier_digest = sides.digest_with(published.known) if published and KNOWN_ITEMS in parts.earlier.intact else None

    def earlier_matches(task: PartTask) -> str | None:
        part = parts.earlier.parts.get(task.name)
        is_usable = earlier_digest and part and part.entry.source == stamp_of(task.source.checksum, earlier_digest)
        return parts.earlier.urls[task.name] if is_usable and part and not part.entry.unchecked else None

    if rows := parts.rows_to_do:
        inputs = [posts.url, known.url, *sides.shared_folders]
        placement = place(Step.MATCH, rows, settings, out=writer.url, inputs=inputs)
        matching = Matching(
            posts=sides.post_layout,
            known=sides.known_layout,
            known_parts=list(map(known.reader, known.parts)),
            item_lists=item_lists if earlier_digest else None,
        )
        pool = threaded_pool(partial(PartMatcher, matching), placement)
        tasks = [MatchTask(task, earlier_matches(task)) for task in parts.tasks]
        posts_in = {task.name: task.rows for task in parts.tasks}
        with console.progress("match", rows, "posts") as advance:
            for written in map_tasks(in_bundles(tasks, placement), pool, placement=placement):
                parts.add(written)
                advance(sum(posts_in[part.entry.name] for part in written))
    parts.publish(MatchesManifest, [KNOWN_ITEMS], known=known_digest)
    return open_output(writer.url, MatchesManifest)


def summarise(matches: Output[MatchesManifest], posts: Store, known: Store) -> dict[str, Any]:
    parts = matches.manifest.parts
    confirmed, unchecked = add_counts(part.confirmed for part in parts), sum(part.unchecked for part in parts)
    console.say(
        f"{confirmed.total():,} of {posts.rows:,} posts have a confirmed match among {known.rows:,} known items."
    )
    if confirmed:
        console.show_counts("Best confirmed match", confirmed)
    if unchecked:
        console.warn(
            f"{unchecked:,} posts may be copies of a known photo, but the pictures could not be read from "
            f"{posts.manifest.root} or {known.manifest.root}. Put them back there, and run the same command again."
        )
    return {"posts": posts.rows, "known": known.rows, "confirmed": confirmed, "unchecked": unchecked}
