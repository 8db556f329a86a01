"""`vaeclip tune`: trials on Ray Tune -> a record of their results -> the winner, saved as an ordinary model."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from vaeclip import hashing, storage
from vaeclip.corpus.label_tables import label_files
from vaeclip.corpus.settings import LabelSettings
from vaeclip.detector.card import LOG_LOSS, Objective
from vaeclip.detector.settings import ModelSettings
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.jobs.evaluate import evaluate
from vaeclip.jobs.settings import TrainSettings, TuneSettings
from vaeclip.jobs.train import announce_model, check_plugins, holds_model, select_posts, train_into_draft
from vaeclip.ownership import SWEEP_FILES, TUNED_MODEL_TEST
from vaeclip.runtime import console
from vaeclip.runtime.placement import Step, place, place_on_ray, trials_need_workers
from vaeclip.runtime.tracking import Run, tracked
from vaeclip.store.outputs import Output, read_json
from vaeclip.store.reader import Store
from vaeclip.store.writer import Writer, writing

if TYPE_CHECKING:
    from vaeclip.evaluation.sweep import Trial
    from vaeclip.runtime.tune import Sweep
    from vaeclip.training.data import TrainingData
    from vaeclip.training.loop import Loop
    from vaeclip.training.selection import Selection

_RECORD = "sweep.json"
_MORE_SEEDS = 2  # the defaults run again with these, to measure seed noise
_loaded: dict[str, "TrainingData"] = {}  # in a Tune actor, this outlives a trial


def tune(
    store: storage.PathLike, out: storage.PathLike, space: dict[str, Any] | None = None, **settings: Any
) -> dict[str, Any]:
    """Search `space`, a Ray Tune search space over any of the model's settings, and save the best model in `out`.

    Returns what sweep.json holds: every trial, the best one, and the seed noise.
    """
    chosen, opened, out = TuneSettings.of(settings), Store(store), storage.absolute(out)
    _refuse_unsearchable(space or {})
    selected, job = select_posts(opened, chosen)
    selection = selected.selection

    from vaeclip.detector.fitting import task_for
    from vaeclip.evaluation.sweep import summarise_sweep, sweep_plot
    from vaeclip.runtime import search

    objective = task_for(selection).objective
    space = search.default_space(has_style=objective == LOG_LOSS) if space is None else space
    for name in {"fusion", "evidence"} & space.keys():
        for value in search.listed_values(space[name]):
            check_plugins(ModelSettings.of(chosen.only(ModelSettings) | {name: value}))
    job["space"] = search.describe_space(space)
    defaults = {name: getattr(chosen, name) for name in space}
    first = [{"settings": defaults, "seed": chosen.seed + more} for more in range(1 + _MORE_SEEDS)]

    with writing(out, "model", job, chosen.overwrite, [opened.url, *label_files(chosen)], SWEEP_FILES) as writer:
        earlier = _earlier_trials(writer)
        trials: list[Trial] = earlier["trials"]
        to_run = chosen.trials + _MORE_SEEDS - len(trials)
        if search.is_pure_grid(space) and "trials" not in chosen.model_fields_set:
            to_run = len(list(search.known_trials(space, first, trials, chosen.seed)))
        has_new_trials = to_run > 0 or storage.info(f"{writer.draft}/{_RECORD}") is not None

        with tracked("tune", earlier.get("run")) as run:
            run.log_settings({"store": opened.url, "model": out, "space": job["space"]} | chosen.model_dump())
            if trials:
                console.say(f"Keeping {len(trials)} finished trials.")
            record_url = writer.begin([_RECORD])[_RECORD]

            if to_run > 0:
                from vaeclip.runtime.tune import run_sweep

                place_on_ray(chosen, out=out, inputs=[opened.url])
                sweep = _sweep(selection, chosen, objective, writer.checkpoints)
                with console.progress("tune", to_run, "trials") as advance:

                    def keep(trial: "Trial") -> None:
                        trials.append(trial)
                        writer.lock.check_cheaply()
                        storage.write_json(record_url, {"run": run.id, "trials": trials})
                        _log_trial(run, len(trials), trial, objective)
                        advance(1)

                    run_sweep(
                        sweep, space, first=first, finished=trials, count=to_run, seed=chosen.seed, on_finish=keep
                    )

            results: dict[str, Any] = {"run": run.id} | summarise_sweep(trials, defaults, chosen.seed, objective)
            _show(results, objective)
            winner = TrainSettings(**chosen.only(TrainSettings) | results["best"]["settings"])
            check_plugins(winner)
            if has_new_trials or not holds_model(writer):
                # The winner's stages are usually among the checkpoints already, and then this only assembles it.
                placement = place(Step.TRIAL, len(selection.rows), winner, out=out, inputs=[opened.url])
                manifest = train_into_draft(writer, selected, winner, placement, run)
                storage.write_json(f"{writer.draft}/{_RECORD}", results)
                storage.write(f"{writer.draft}/sweep.png", sweep_plot(results, objective))
                writer.publish(manifest, later=TUNED_MODEL_TEST)
            writer.clear_work()

            run.log_settings({f"best.{name}": value for name, value in results["best"]["settings"].items()})
            run.log_file(f"{out}/sweep.png")
            announce_model(out, run)
            evaluate(opened.url, out, f"{out}/test", **chosen.only(LabelSettings), overwrite=True)
    return results


def _refuse_unsearchable(space: dict[str, Any]) -> None:
    searchable = [name for name in ModelSettings.model_fields if name != "preset"]
    if others := sorted(space.keys() - searchable):
        raise VaeclipError(f"Cannot search {others}: trials share one validation set. Choose from {searchable}.")


def _earlier_trials(writer: Writer) -> dict[str, Any]:
    """What earlier runs of this sweep have finished. If that record is damaged, the trials run again."""
    with suppress(DamagedFile):
        return read_json(f"{writer.draft}/{_RECORD}")
    if writer.manifest and writer.same_job:
        with suppress(DamagedFile):
            return Output(writer.url, writer.manifest).read_json(_RECORD)
    return {"trials": []}


def _sweep(selection: "Selection", settings: TuneSettings, objective: Objective, checkpoints: str) -> "Sweep":
    from vaeclip.runtime.train import WorkerResources
    from vaeclip.runtime.tune import Sweep

    resources = WorkerResources.of(settings) if trials_need_workers(len(selection.rows), settings) else None
    fit = partial(_fit_trial, selection, settings)
    return Sweep(fit=fit, objective=objective, checkpoints=checkpoints, resources=resources)


def _fit_trial(selection: "Selection", given: ModelSettings, trial: "Trial", loop: "Loop") -> float:
    """What each worker of a trial does. Returns the validation objective."""
    from vaeclip.detector.fitting import fit_detector, load_data

    settings = ModelSettings.of(given.only(ModelSettings) | trial["settings"])
    digest = hashing.digest(selection.digest, settings.evidence, settings.linear_paths)
    if digest not in _loaded:
        _loaded.clear()
        _loaded[digest] = load_data(selection, settings)
    (figure,) = fit_detector(_loaded[digest], settings, trial["seed"], loop, interim=True).card.validation.values()
    return figure


def _log_trial(run: Run, number: int, trial: "Trial", objective: Objective) -> None:
    child = Run(f"trial {number}", run)
    child.log_settings(trial["settings"] | {"seed": trial["seed"], "stopped_early": trial["stopped_early"]})
    child.log_metrics({"validation": {objective.name: objective.sign * trial["objective"]}})
    child.end("FINISHED")


def _show(results: dict[str, Any], objective: Objective) -> None:
    names = list(results["best"]["settings"])

    def row(title: Any, trial: "Trial") -> list[Any]:
        values = (trial["settings"][name] for name in names)
        cells = [f"{value:.3g}" if isinstance(value, float) else value for value in values]
        return [title, *cells, f"{objective.sign * trial['objective']:.4f}"]

    rows = [row(rank, trial) for rank, trial in enumerate(results["ranking"], 1)]
    console.show_table(["", *names, f"validation {objective.name}"], [*rows, row("defaults", results["defaults"])])
    console.say(results["verdict"])
