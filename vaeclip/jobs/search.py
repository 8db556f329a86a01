"""The Ray Tune side of a sweep: what to try next, when to stop a trial, and the trial itself."""

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import optuna
import ray.tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars

from vaeclip.errors import VaeclipError
from vaeclip.jobs import cluster
from vaeclip.jobs.workers import WorkerResources, ray_storage, train_on
from vaeclip.settings import ModelSettings
from vaeclip.training.data import Posts
from vaeclip.training.detector import fit_detector
from vaeclip.training.loop import Loop, Record
from vaeclip.training.selection import Selection

Trial = dict[str, Any]  # settings, seed, objective (lower is better), and whether it was stopped early
_loaded: dict[str, Posts] = {}  # outlives a trial in a reused actor


def default_space() -> dict[str, Any]:
    return {"gmm_threshold": ray.tune.uniform(0.05, 0.99), "kl_weight": ray.tune.loguniform(1e-4, 10)}


def describe_space(space: dict[str, Any]) -> dict[str, Any]:
    """A form that is the same in every process."""

    def described(values: Any) -> str:
        if not isinstance(values, Domain):
            return repr(values)
        bounds = "" if hasattr(values, "func") else values.domain_str
        return f"{type(values).__name__} {type(values.sampler).__name__} {bounds}"

    return {name: described(values) for name, values in space.items()}


def named_values(values: Any) -> list[str]:
    """The strings that one entry of a search space lists: as a constant, a choice or a grid."""
    listed = values.get("grid_search", []) if isinstance(values, dict) else getattr(values, "categories", [values])
    return [value for value in listed if isinstance(value, str)]


class Proposer(Searcher):
    """Proposes the fixed trials that have not run yet, and then what Optuna makes of all the results so far.

    Optuna cannot enumerate a grid or call a `sample_from`, so such a space is walked in Tune's own order.
    """

    def __init__(self, space: dict[str, Any], fixed: list[Trial], finished: list[Trial], seed: int) -> None:
        super().__init__("objective", "min")
        done = [(trial["settings"], trial["seed"]) for trial in finished]
        self.queue = [trial for trial in fixed if (trial["settings"], trial["seed"]) not in done]
        self.seed, self.space = seed, space
        self.worst = -math.inf  # of the trials that ran to the end
        self.failure: str | None = None  # a mistake in a trial's settings, which ends the sweep
        self.given: dict[str, Trial] = {}  # the running trials that Optuna did not propose
        _, domains, grids = parse_spec_vars(space)
        self.optuna, self.is_grid = None, not domains
        if grids or not domains or any(hasattr(domain, "func") for _, domain in domains):
            done += [(trial["settings"], trial["seed"]) for trial in fixed]
            self.queue += [trial for trial in self._walk() if (trial["settings"], seed) not in done]
            return
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.optuna = OptunaSearch(
            OptunaSearch.convert_search_space(space), "objective", "min", seed=seed + len(finished)
        )
        for trial in finished:
            self._tell(trial)

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        if self.failure:
            return Searcher.FINISHED
        if self.queue:
            return self.given.setdefault(trial_id, self.queue.pop(0))
        if self.optuna:
            constants = {name: value for name, value in self.space.items() if not isinstance(value, Domain)}
            return {"settings": constants | self.optuna.suggest(trial_id), "seed": self.seed}
        if not self.is_grid:
            self.queue = self._walk()
            return self.given.setdefault(trial_id, self.queue.pop(0))
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if result and "error" in result:
            self.failure, error = result["error"], True
        if self.optuna and trial_id not in self.given:
            self.optuna.on_trial_complete(
                trial_id, None if error or not result else {"objective": self._value(result)}, error
            )
        elif result and not error:
            self._tell(self.given[trial_id] | result)

    def _value(self, trial: Trial) -> float:
        """An interim objective is on another scale than a final one, and a stopped trial must not look good."""
        if trial["stopped_early"]:
            return max(trial["objective"], self.worst)
        self.worst = max(self.worst, trial["objective"])
        return trial["objective"]

    def _walk(self) -> list[Trial]:
        return [
            {"settings": spec["config"], "seed": self.seed} for _, spec in generate_variants({"config": self.space})
        ]

    def _tell(self, trial: Trial) -> None:
        if self.optuna and trial["seed"] == self.seed:
            searched = {
                name: value for name, value in trial["settings"].items() if isinstance(self.space[name], Domain)
            }
            with contextlib.suppress(ValueError):  # the defaults may lie outside the space
                self.optuna.add_evaluated_point(searched, self._value(trial))


class _Halving(ASHAScheduler):
    """Never stops the defaults, which the others are measured against."""

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, result)
        return self.CONTINUE if trial.config.get("fixed") else decision


class _OnFinish(ray.tune.Callback):
    def __init__(self, finished: Callable[[Trial], None]) -> None:
        self.finished = finished

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ray.tune.Callback, ()  # Tune pickles its configuration, and this holds the driver's own state

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        result = trial.last_result
        if "error" in result:
            return
        self.finished(
            {
                "settings": trial.config["settings"],
                "seed": trial.config["seed"],
                "objective": result["objective"],
                "stopped_early": result["stopped_early"],
            }
        )


@dataclass(frozen=True)
class Sweep:
    selection: Selection
    settings: ModelSettings
    scratch: str  # shared by the trials, so that a stage with the same inputs is trained once
    crew: WorkerResources | None  # Ray Train workers for each trial, if trials are large

    def run(self, proposer: Proposer, trials: int, finished: Callable[[Trial], None]) -> None:
        os.environ |= {
            "TUNE_DISABLE_SIGINT_HANDLER": "1",
            "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        }
        capacity, crew = cluster.Capacity.now(), self.crew
        room = (
            capacity.cpus
            if not crew
            else capacity.gpus // crew.size
            if crew.device == "cuda"
            else capacity.cpus // (crew.size * crew.cpus)
        )
        filesystem, path = ray_storage(f"{self.scratch}/runs")
        # A large trial only drives its workers, but Tune wants it to hold something.
        trainable = ray.tune.with_resources(
            ray.tune.with_parameters(_trial, sweep=self), {"memory": 2**20} if crew else {"cpu": 1}
        )
        results = ray.tune.Tuner(
            trainable,
            tune_config=ray.tune.TuneConfig(
                search_alg=ConcurrencyLimiter(proposer, max(1, room)),
                scheduler=_Halving("training_iteration", "objective", "min", 10**6, grace_period=2, reduction_factor=2),
                num_samples=trials,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=ray.tune.RunConfig(
                storage_path=path,
                storage_filesystem=filesystem,
                verbose=0,
                callbacks=[_OnFinish(finished)],
                failure_config=ray.tune.FailureConfig(max_failures=2),
            ),
        ).fit()
        if proposer.failure:
            raise VaeclipError(proposer.failure)
        if results.errors:
            raise RuntimeError(f"A trial failed three times: {results.errors[0]}")

    def fit(self, trial: Trial, loop: Loop) -> float:
        key = self.selection.key
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = Posts.load(self.selection)
        settings = ModelSettings.of(self.settings.only(ModelSettings) | trial["settings"])
        return fit_detector(_loaded[key], settings, trial["seed"], loop, interim=True).objective


def _trial(trial: Trial, sweep: Sweep) -> None:
    """The last report that Tune accepts is the trial's result."""

    def report(record: Record) -> None:
        if record["stage"] == "interim":
            ray.tune.report({"objective": record["objective"], "stopped_early": True})
        elif not sweep.selection.classes:
            ray.tune.report({"objective": -record["recall_sum"], "stopped_early": True})

    try:
        if sweep.crew:
            objective = train_on(sweep.crew, partial(sweep.fit, trial), sweep.scratch, report)
        else:
            objective = sweep.fit(trial, Loop(report=report, scratch=sweep.scratch))
        ray.tune.report({"objective": objective, "stopped_early": False})
    except VaeclipError as error:
        ray.tune.report({"error": f"The trial {trial['settings']} failed: {error}"})
