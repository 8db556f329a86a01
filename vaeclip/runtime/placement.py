"""The one policy for where a step of a job runs: in this process, or on Ray."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from vaeclip.runtime import session
from vaeclip.runtime.settings import RuntimeSettings
from vaeclip.runtime.shared_paths import SharedPaths, check_shared_paths
from vaeclip.threads import cores


class Step(enum.Enum):
    READ = "bytes of a corpus to read"
    EMBED = "images to encode, or as much work in texts"
    COLUMNS = "posts to compute a column group for"
    SENTENCES = "texts for the text encoder"
    TRAIN = "posts to train on"
    TRIAL = "posts to train on in a sweep, whose trials run side by side"
    FINETUNE = "pairs to train the encoder on"
    SCORE = "posts to score"
    MATCH = "posts to match with known items"
    SEARCH = "posts to search"


# Up to this size, a step does not repay starting Ray and its workers.
_SMALL_UP_TO = {
    Step.READ: 64 * 2**20,
    Step.EMBED: 1024,
    Step.COLUMNS: 100_000,
    Step.SENTENCES: 20_000,
    Step.TRAIN: 5000,
    Step.TRIAL: 200_000,
    Step.FINETUNE: 0,
    Step.SCORE: 100_000,
    Step.MATCH: 100_000,
    Step.SEARCH: 3_000_000,
}
MOST_CORES_A_WORKER = 4
# These take little time when they are small, and are not what a user asks for workers for.
_SIDE_STEPS = (Step.READ, Step.COLUMNS, Step.SENTENCES, Step.SEARCH)


@dataclass(frozen=True)
class Placement:
    on_ray: bool
    settings: RuntimeSettings
    shared_paths: SharedPaths = SharedPaths()


def is_small(step: Step, size: float) -> bool:
    return size <= _SMALL_UP_TO[step]


def runs_on_ray(step: Step, size: float, settings: RuntimeSettings) -> bool:
    if settings.workers == 0:
        return False
    # On a small machine, Ray would start one worker for all of matching, and only add its own memory.
    needs_one_worker = step is Step.MATCH and cores() <= MOST_CORES_A_WORKER
    if not is_small(step, size) and not needs_one_worker:
        return True
    return step not in _SIDE_STEPS and (settings.workers is not None or session.on_cluster())


def trials_need_workers(posts: int, settings: RuntimeSettings) -> bool:
    """Whether each trial of a sweep gets Ray Train workers, and does not train in its own Tune actor."""
    return settings.workers is not None or settings.device == "cuda" or not is_small(Step.TRIAL, posts)


def place(step: Step, size: float, settings: RuntimeSettings, *, out: str | None, inputs: Sequence[str]) -> Placement:
    """Decide where a step runs. If that is on Ray, connect to it."""
    if runs_on_ray(step, size, settings):
        return place_on_ray(settings, out=out, inputs=inputs)
    return Placement(False, settings)


def place_on_ray(settings: RuntimeSettings, *, out: str | None, inputs: Sequence[str]) -> Placement:
    """`out` and `inputs` are what the workers must be able to see."""
    session.connect()
    return Placement(True, settings, check_shared_paths(out, inputs) if session.on_cluster() else SharedPaths())
