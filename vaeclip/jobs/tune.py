"""`vaeclip tune`: trials on Ray Tune -> a ledger of results -> the winner, saved as an ordinary model."""

from contextlib import suppress
from typing import Any

from vaeclip import storage
from vaeclip.errors import DamagedFile, VaeclipError
from vaeclip.jobs import cluster
from vaeclip.jobs.evaluate import evaluate
from vaeclip.jobs.train import announce, check_fusion, holds_model, label_inputs, prepare, train_into
from vaeclip.manifest import SWEEP_FILES, TUNED_MODEL_TEST
from vaeclip.runtime import console
from vaeclip.runtime.tracking import Run, tracked
from vaeclip.settings import LabelSettings, ModelSettings, TrainSettings, TuneSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store
from vaeclip.store.writer import Writer, writing

_LEDGER = "sweep.json"
_LARGE_POSTS = 200_000
_MORE_SEEDS = 2  # the defaults run again with these, to measure seed noise


def tune(
    store: storage.PathLike, out: storage.PathLike, space: dict[str, Any] | None = None, **settings: Any
) -> dict[str, Any]:
    """Search `space`, a Ray Tune search space over any of the model's settings, and save the best model in `out`.

    Returns what sweep.json holds: every trial, the best one, and the seed noise.
    """
    chosen, opened = TuneSettings.of(settings), Store(store)
    if unknown := sorted(set(space or {}) - (ModelSettings.model_fields.keys() - {"preset"})):
        raise VaeclipError(
            f"Cannot search {unknown}: trials share one validation set. Choose from {list(ModelSettings.model_fields)}."
        )
    selection, posts, job = prepare(opened, chosen)

    from vaeclip.evaluation.sweep import summarise_sweep, sweep_plot
    from vaeclip.jobs import search
    from vaeclip.jobs.workers import WorkerResources

    if space is None:
        space = {
            name: values for name, values in search.default_space().items() if selection.classes or name != "kl_weight"
        }
    for fusion in search.named_values(space.get("fusion")):
        check_fusion(fusion)
    job |= {"space": search.describe_space(space)}
    inputs = [opened.url, *label_inputs(chosen)]
    objective, sign = ("log_loss", 1) if selection.classes else ("recall_sum", -1)
    defaults = {name: getattr(chosen, name) for name in space}
    fixed = [{"settings": defaults, "seed": chosen.seed + more, "fixed": True} for more in range(1 + _MORE_SEEDS)]

    with writing(storage.absolute(out), "model", job, chosen.overwrite, inputs, SWEEP_FILES) as writer:
        earlier = _earlier_trials(writer)
        trials: list[dict[str, Any]] = earlier["trials"]
        proposer = search.Proposer(space, fixed, trials, chosen.seed)
        planned = chosen.trials + _MORE_SEEDS
        if proposer.is_grid and "trials" not in chosen.model_fields_set:
            planned = len(trials) + len(proposer.queue)
        has_new_trials = planned > len(trials) or storage.info(f"{writer.draft}/{_LEDGER}") is not None

        with tracked("tune", earlier.get("run")) as run:
            run.log_settings({"store": opened.url, "model": writer.url, "space": job["space"]} | chosen.model_dump())
            if trials:
                console.say(f"Keeping {len(trials)} finished trials.")
            ledger = writer.begin([_LEDGER])[_LEDGER]
            if planned > len(trials):
                cluster.connect(writer.url, opened.url)
                large = chosen.workers is not None or chosen.device == "cuda" or len(selection.rows) > _LARGE_POSTS
                with console.progress("tune", planned - len(trials), "trials") as advance:

                    def finished(trial: dict[str, Any]) -> None:
                        trials.append(trial)
                        writer.lock.check_cheaply()
                        storage.write_json(ledger, {"run": run.id, "trials": trials})
                        _log_trial(run, len(trials), trial, {objective: sign * trial["objective"]})
                        advance(1)

                    search.Sweep(
                        selection, chosen, writer.checkpoints, WorkerResources.of(chosen) if large else None
                    ).run(proposer, planned - len(trials), finished)

            sweep: dict[str, Any] = {"run": run.id} | summarise_sweep(trials, defaults, chosen.seed, objective, sign)
            _show(sweep, sign)
            winner = TrainSettings(**chosen.only(TrainSettings) | sweep["best"]["settings"])
            check_fusion(winner.fusion)
            if has_new_trials or not holds_model(writer):
                # A winner's stages are usually among the checkpoints already, and then this only assembles it.
                fields = train_into(writer, selection, posts, winner, run, _LARGE_POSTS)
                storage.write_json(f"{writer.draft}/{_LEDGER}", sweep)
                storage.write(f"{writer.draft}/sweep.png", sweep_plot(sweep, sign))
                writer.publish(later=TUNED_MODEL_TEST, **fields)
            writer.clear_work()
            run.log_settings({f"best.{name}": value for name, value in sweep["best"]["settings"].items()})
            run.log_file(f"{writer.url}/sweep.png")
            announce(writer.url, run)
            evaluate(opened.url, writer.url, f"{writer.url}/test", **chosen.only(LabelSettings), overwrite=True)
    return sweep


def _earlier_trials(writer: Writer) -> dict[str, Any]:
    """What earlier runs of this sweep have finished. If that record is damaged, the trials run again."""
    published = [Output(writer.url, writer.manifest)] if writer.manifest and writer.same_job else []
    for folder in [Output(writer.draft, {}), *published]:
        with suppress(DamagedFile):
            return folder.read_json(_LEDGER)
    return {"trials": []}


def _log_trial(run: Run, number: int, trial: dict[str, Any], validation: dict[str, float]) -> None:
    child = Run(f"trial {number}", run)
    child.log_settings(trial["settings"] | {"seed": trial["seed"], "stopped_early": trial["stopped_early"]})
    child.log_metrics({"validation": validation})
    child.end("FINISHED")


def _show(sweep: dict[str, Any], sign: int) -> None:
    names = list(sweep["best"]["settings"])

    def row(title: Any, trial: dict[str, Any]) -> list[Any]:
        values = (trial["settings"][name] for name in names)
        return [
            title,
            *(f"{value:.3g}" if isinstance(value, float) else value for value in values),
            f"{sign * trial['objective']:.4f}",
        ]

    rows = [row(rank, trial) for rank, trial in enumerate(sweep["ranking"], 1)] + [row("defaults", sweep["defaults"])]
    console.show_table(["", *names, f"validation {sweep['objective']}"], rows)
    console.say(sweep["verdict"])
