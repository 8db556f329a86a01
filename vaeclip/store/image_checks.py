"""What a job tells the user about the images that a corpus names, before it encodes any."""

import shlex

from vaeclip.corpus.finder import ImageLog, common_folders
from vaeclip.errors import VaeclipError
from vaeclip.store.staging import Shard

_NOTES = {
    "loose": "matched loosely, by file name",
    "ambiguous": "left out as missing, because the file of that name could be another post's",
}


def refuse_images_outside(logs: list[ImageLog], root: str) -> None:
    if count := _count(logs, "outside"):
        folders = common_folders(folder for log in logs for folder in log.outside)
        flags = " ".join(f"--image-root {shlex.quote(folder)}" for folder in folders[:10])
        raise VaeclipError(
            f"{count:,} images lie outside the corpus's folder {root}, such as {_example(logs, 'outside')!r}. They "
            f"would be shown in reports and sent to MLflow. If you trust this corpus to read them, add {flags}"
        )


def refuse_mostly_missing(shards: list[Shard], logs: list[ImageLog], root: str) -> None:
    named, missing = sum(shard.named_images for shard in shards), sum(shard.missing_images for shard in shards)
    if 2 * missing > named:
        examples = [name for shard in shards for name in shard.missing_examples][:3]
        ambiguous = _count(logs, "ambiguous")
        namesakes = f"For {ambiguous:,} of them, a file of that name could be another post's. " if ambiguous else ""
        raise VaeclipError(
            f"{missing:,} of the {named:,} images that the corpus names were not found, such as {examples}. "
            f"I looked for each path beside its table and under {root}, then for its file name in every folder "
            f"below. {namesakes}Web addresses are never fetched. Put the images there, name the right --image-column, "
            "or pass --allow-missing-images to go on without them."
        )


def image_notes(logs: list[ImageLog]) -> list[str]:
    return [
        f"Images: {count:,} {what} (such as {_example(logs, how)})."
        for how, what in _NOTES.items()
        if (count := _count(logs, how))
    ]


def _count(logs: list[ImageLog], how: str) -> int:
    return sum(log.counts[how] for log in logs)


def _example(logs: list[ImageLog], how: str) -> str:
    return min(log.examples[how] for log in logs if how in log.examples)[:200]
