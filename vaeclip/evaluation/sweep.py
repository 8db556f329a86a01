"""What a sweep found, and whether that is more than the luck of a seed."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_RANKED = 5


def summarise_sweep(
    trials: list[dict[str, Any]], defaults: dict[str, Any], seed: int, objective: str, sign: int
) -> dict[str, Any]:
    """Each trial's `objective` is `sign` times the named one, so that lower is better."""
    repeats = [trial for trial in trials if trial["settings"] == defaults and not trial["stopped_early"]]
    first = next(trial for trial in repeats if trial["seed"] == seed)
    whole = [trial for trial in trials if trial["seed"] == seed and not trial["stopped_early"]]
    ranking = sorted(whole, key=lambda trial: (trial["objective"], trial is not first))[:_RANKED]
    noise = float(np.std([trial["objective"] for trial in repeats], ddof=1))
    gain = first["objective"] - ranking[0]["objective"]
    beyond = gain > 2 * noise
    verdict = (
        f"The best trial gains {gain:.4f} on the defaults, which is {'beyond' if beyond else 'within'} seed noise "
        f"(twice the standard deviation over {len(repeats)} seeds: {2 * noise:.4f})."
    )
    return {
        "objective": objective,
        "best": ranking[0],
        "defaults": first,
        "seed_noise": noise,
        "within_seed_noise": not beyond,
        "verdict": verdict,
        "ranking": ranking,
        "trials": trials,
    }


def sweep_plot(sweep: dict[str, Any], sign: int) -> bytes:
    """A PNG of the objective against each setting."""
    names, centre, noise = list(sweep["best"]["settings"]), sign * sweep["defaults"]["objective"], sweep["seed_noise"]
    trials = [trial for trial in sweep["trials"] if trial["seed"] == sweep["best"]["seed"]]
    kinds: tuple[tuple[str, list[Any], dict[str, Any]], ...] = (
        ("finished", [trial for trial in trials if not trial["stopped_early"]], {}),
        ("best", [sweep["best"]], {"marker": "*", "s": 160, "c": "C3"}),
    )
    columns = min(3, len(names))
    rows = -(-len(names) // columns)
    figure = Figure((max(9, 4 * columns), 3.2 * rows + 0.8), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel=name, ylabel=f"validation {sweep['objective']}")
        values = [trial["settings"][name] for trial in trials]
        numeric = all(type(value) in (int, float) for value in values)
        axes.axhspan(centre - 2 * noise, centre + 2 * noise, color="C0", alpha=0.12, label="defaults ± seed noise")

        def places(some: list[dict[str, Any]], name: str = name, numeric: bool = numeric) -> list[Any]:
            return [trial["settings"][name] if numeric else str(trial["settings"][name]) for trial in some]

        for label, some, style in kinds:
            axes.scatter(places(some), [sign * trial["objective"] for trial in some], label=label, **style)
        # A stopped trial has no final objective, so it is marked along the top edge.
        if stopped := places([trial for trial in trials if trial["stopped_early"]]):
            axes.plot(
                stopped,
                [0.97] * len(stopped),
                "x",
                c="grey",
                transform=axes.get_xaxis_transform(),
                label="stopped early",
            )
        if numeric and 0 < 50 * min(values) < max(values):
            axes.set_xscale("log")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(sweep["verdict"], fontsize=9)
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    return content.getvalue()
