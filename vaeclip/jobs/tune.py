"""`vaeclip tune`: trials on Ray Tune -> a ledger of results -> the winner, saved as an ordinary model."""

import json
from typing import Any

from vaeclip import storage
from vaeclip.errors import VaeclipError
from vaeclip.jobs import cluster, console
from vaeclip.jobs.evaluate import evaluate
from vaeclip.jobs.tracking import Run, tracked
from vaeclip.jobs.train import announce, prepare, train_into
from vaeclip.settings import LabelSettings, ModelSettings, TrainSettings, TuneSettings
from vaeclip.store.outputs import Output
from vaeclip.store.parts import Store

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
    from vaeclip.jobs.workers import Crew

    if space is None:
        space = {
            name: values for name, values in search.default_space().items() if selection.classes or name != "kl_weight"
        }
    output = Output.claim(
        storage.absolute(out), "model", job | {"space": search.describe_space(space)}, chosen.overwrite
    )
    ledger, scratch = f"{output.url}/sweep.json", f"{output.url}/_training"
    earlier = json.loads(storage.read(ledger)) if storage.info(ledger) else {"trials": []}
    trials: list[dict[str, Any]] = earlier["trials"]
    defaults = {name: getattr(chosen, name) for name in space}
    fixed = [{"settings": defaults, "seed": chosen.seed + more, "fixed": True} for more in range(1 + _MORE_SEEDS)]
    proposer = search.Proposer(space, fixed, trials, chosen.seed)
    planned = chosen.trials + _MORE_SEEDS
    if proposer.is_grid and "trials" not in chosen.model_fields_set:
        planned = len(trials) + len(proposer.queue)
    objective, sign = ("log_loss", 1) if selection.classes else ("recall_sum", -1)

    with tracked("tune", earlier.get("run")) as run:
        run.log_settings(
            {"store": opened.url, "model": output.url, "space": output.manifest["job"]["space"]} | chosen.model_dump()
        )
        if trials:
            console.say(f"Keeping {len(trials)} finished trials.")
        if planned > len(trials):
            output.save(complete=False)
            cluster.connect(output.url, opened.url)
            large = chosen.workers is not None or chosen.device == "cuda" or len(selection.rows) > _LARGE_POSTS
            with console.progress("tune", planned - len(trials), "trials") as advance:

                def finished(trial: dict[str, Any]) -> None:
                    trials.append(trial)
                    storage.write_json(ledger, {"run": run.id, "trials": trials})
                    child = Run(f"trial {len(trials)}", run)
                    child.log_settings(
                        trial["settings"] | {"seed": trial["seed"], "stopped_early": trial["stopped_early"]}
                    )
                    child.log_metrics({"validation": {objective: sign * trial["objective"]}})
                    child.end("FINISHED")
                    advance(1)

                search.Sweep(selection, chosen, scratch, Crew.of(chosen) if large else None).run(
                    proposer, planned - len(trials), finished
                )

        sweep: dict[str, Any] = {"run": run.id} | summarise_sweep(trials, defaults, chosen.seed, objective, sign)
        storage.write_json(ledger, sweep)
        storage.write(f"{output.url}/sweep.png", sweep_plot(sweep, sign))
        _show(sweep, sign)
        if not output.complete:
            # Every stage of the winner is in the scratch folder already, so this only assembles it.
            winner = TrainSettings(**chosen.only(TrainSettings) | sweep["best"]["settings"])
            train_into(output, selection, posts, winner, scratch, run, _LARGE_POSTS)
        run.log_settings({f"best.{name}": value for name, value in sweep["best"]["settings"].items()})
        run.log_file(f"{output.url}/sweep.png")
        announce(output, run)
        evaluate(opened.url, output.url, f"{output.url}/test", **chosen.only(LabelSettings), overwrite=True)
    return sweep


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
