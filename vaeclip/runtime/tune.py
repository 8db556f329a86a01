"""Run a sweep's trials on Ray Tune, and stop the poor ones early."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray.tune
from ray.tune.schedulers import ASHAScheduler

from vaeclip.detector.card import Objective
from vaeclip.errors import VaeclipError
from vaeclip.evaluation.sweep import Trial
from vaeclip.runtime import search, session
from vaeclip.runtime.capacity import Capacity
from vaeclip.runtime.train import Training, WorkerResources, train_here, train_on_ray
from vaeclip.training.loop import Loop
from vaeclip.training.stage import Record

_ENVIRONMENT = {"TUNE_DISABLE_SIGINT_HANDLER": "1", "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1"}


@dataclass(frozen=True, kw_only=True)
class Sweep:
    fit: Callable[[Trial, Loop], float]  # trains one trial, and returns the objective's figure
    objective: Objective
    checkpoints: str  # one folder for all trials, so that a stage with the same inputs is trained once
    resources: WorkerResources | None  # of each trial's Ray Train workers, if trials are large

    def run_trial(self, trial: Trial) -> None:
        """In a Tune actor. The last report that Tune accepts is the trial's result."""

        def report(figure: float, stopped_early: bool) -> None:
            ray.tune.report({"objective": self.objective.sign * figure, "stopped_early": stopped_early})

        def report_interim(record: Record) -> None:
            if self.objective.name in record:
                report(record[self.objective.name], stopped_early=True)

        training = Training(work=partial(self.fit, trial), checkpoints=self.checkpoints, report=report_interim)
        try:
            figure = train_on_ray(training, self.resources) if self.resources else train_here(training)
        except VaeclipError as error:  # Tune would try again if this were raised
            ray.tune.report({"error": f"The trial {trial['settings']} failed: {error}"})
        else:
            report(figure, stopped_early=False)


def run_sweep(
    sweep: Sweep,
    space: search.Space,
    *,
    first: list[Trial],
    finished: list[Trial],
    count: int,
    seed: int,
    on_finish: Callable[[Trial], None],
) -> None:
    """Run up to `count` more trials. Those in `first` run before any others, and are never stopped."""
    os.environ |= _ENVIRONMENT
    known = list(itertools.islice(search.known_trials(space, first, finished, seed), count))
    if search.suits_optuna(space):
        searcher, param_space, samples = search.WarmOptuna(space, known, finished, seed), None, count
    elif known:
        searcher, param_space, samples = None, {"trial": ray.tune.grid_search(known)}, 1
    else:
        return

    capacity, resources = Capacity.of_ray(), sweep.resources
    room = capacity.room_for(resources.cpus, resources.gpus) // resources.workers if resources else capacity.cpus
    # A large trial only drives its workers, but Tune wants it to hold something.
    held = {"memory": 2**20} if resources else {"cpu": 1}
    stopper = _StopOnUserError()
    tuner = ray.tune.Tuner(
        ray.tune.with_resources(ray.tune.with_parameters(_run_trial, sweep=sweep), held),
        param_space=param_space,
        tune_config=ray.tune.TuneConfig(
            search_alg=searcher,
            scheduler=_HalvingExcept(first),
            num_samples=samples,
            max_concurrent_trials=max(1, room),
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=ray.tune.RunConfig(
            verbose=0,
            stop=stopper,
            callbacks=[_OnFinish(on_finish)],
            failure_config=ray.tune.FailureConfig(max_failures=2),
            **session.ray_storage(f"{sweep.checkpoints}/runs"),
        ),
    )
    results = tuner.fit()
    if stopper.message:
        raise VaeclipError(stopper.message)
    if results.errors:
        raise RuntimeError(f"A trial failed three times: {results.errors[0]}")


def _run_trial(config: dict[str, Trial], sweep: Sweep) -> None:
    sweep.run_trial(config["trial"])


class _HalvingExcept(ASHAScheduler):
    """Successive halving that spares some trials: the defaults, which the others are measured against."""

    def __init__(self, spared: list[Trial]) -> None:
        super().__init__("training_iteration", "objective", "min", max_t=10**6, grace_period=2, reduction_factor=2)
        self.spared = spared

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, result)
        return self.CONTINUE if trial.config["trial"] in self.spared else decision


class _StopOnUserError(ray.tune.Stopper):
    """A mistake in one trial's settings ends the sweep."""

    message: str | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.message = self.message or result.get("error")
        return "error" in result

    def stop_all(self) -> bool:
        return self.message is not None


class _OnFinish(ray.tune.Callback):
    def __init__(self, on_finish: Callable[[Trial], None]) -> None:
        self.on_finish = on_finish

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ray.tune.Callback, ()  # Tune pickles its configuration, and this holds the driver's own state

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        result = trial.last_result
        if "error" not in result:
            self.on_finish(trial.config["trial"] | {name: result[name] for name in ("objective", "stopped_early")})
