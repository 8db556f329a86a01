"""What a sweep tries: its search space, the trials that are known in advance, and Optuna for the rest."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import optuna
import ray.tune
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars

from vaeclip.evaluation.sweep import Trial

Space = dict[str, Any]


def default_space(has_style: bool) -> Space:
    space = {"gmm_threshold": ray.tune.uniform(0.05, 0.99)}
    return space | ({"kl_weight": ray.tune.loguniform(1e-4, 10)} if has_style else {})


def describe_space(space: Space) -> dict[str, str]:
    """In words that are the same in every process."""

    def described(values: Any) -> str:
        if not isinstance(values, Domain):
            return repr(values)
        bounds = "" if _is_function(values) else values.domain_str
        return f"{type(values).__name__} {type(values.sampler).__name__} {bounds}"

    return {name: described(values) for name, values in space.items()}


def listed_values(values: Any) -> list[Any]:
    """The values that one entry of a space spells out: as a grid, a choice or a constant."""
    if isinstance(values, dict):
        return values.get("grid_search", [])
    return getattr(values, "categories", []) if isinstance(values, Domain) else [values]


def is_pure_grid(space: Space) -> bool:
    _, domains, _ = parse_spec_vars(space)
    return not domains


def suits_optuna(space: Space) -> bool:
    """Optuna can neither enumerate a grid nor call a `sample_from`."""
    _, domains, grids = parse_spec_vars(space)
    return bool(domains) and not grids and not any(_is_function(domain) for _, domain in domains)


def known_trials(space: Space, first: list[Trial], finished: list[Trial], seed: int) -> Iterator[Trial]:
    """The trials that need no results to be chosen, without those that have run.

    They are `first`, and then the points of a space that Optuna cannot search, in Tune's own order.
    """

    def is_new(trial: Trial, others: list[Trial]) -> bool:
        return all((trial["settings"], trial["seed"]) != (other["settings"], other["seed"]) for other in others)

    def points() -> Iterator[Trial]:
        return ({"settings": spec["config"], "seed": seed} for _, spec in generate_variants({"config": space}))

    yield from (trial for trial in first if is_new(trial, finished))
    if suits_optuna(space):
        return
    yield from (trial for trial in points() if is_new(trial, [*first, *finished]))
    if not is_pure_grid(space):  # each further pass draws its random settings anew
        yield from itertools.chain.from_iterable(points() for _ in itertools.count())


class WarmOptuna(OptunaSearch):
    """Tune's Optuna searcher, told of earlier runs' trials, and with some trials of ours ahead of its own.

    Optuna's own queue cannot hold those, because they differ in their seed and may lie outside the space.
    """

    def __init__(self, space: Space, first: list[Trial], finished: list[Trial], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        super().__init__(self.convert_search_space(space), "objective", "min", seed=seed + len(finished))
        self.constants = {name: values for name, values in space.items() if not isinstance(values, Domain)}
        self.seed, self.waiting = seed, list(first)
        self.ours: dict[str, Trial] = {}  # by Tune's id
        self.worst = -math.inf  # of the trials that ran to the end
        for trial in finished:
            self._tell(trial)

    def suggest(self, trial_id: str) -> dict[str, Trial]:
        if self.waiting:
            self.ours[trial_id] = self.waiting.pop(0)
            return {"trial": self.ours[trial_id]}
        return {"trial": {"settings": self.constants | super().suggest(trial_id), "seed": self.seed}}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Interim results are for the scheduler alone."""

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error or not result or "error" in result:
            if trial_id not in self.ours:
                super().on_trial_complete(trial_id, error=True)
        elif trial_id in self.ours:
            self._tell(self.ours[trial_id] | result)
        else:
            super().on_trial_complete(trial_id, {"objective": self._value_of(result)})

    def _tell(self, trial: Trial) -> None:
        if trial["seed"] == self.seed:
            searched = {name: value for name, value in trial["settings"].items() if name not in self.constants}
            with contextlib.suppress(ValueError):  # the defaults may lie outside the space
                self.add_evaluated_point(searched, self._value_of(trial))

    def _value_of(self, trial: Trial) -> float:
        """An interim objective is on another scale than a final one, and a stopped trial must not look good."""
        if trial["stopped_early"]:
            return max(trial["objective"], self.worst)
        self.worst = max(self.worst, trial["objective"])
        return trial["objective"]


def _is_function(domain: Domain) -> bool:
    return hasattr(domain, "func")
