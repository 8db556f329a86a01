"""What a sweep found, and whether that is more than another seed would give."""

import io
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vaeclip.detector.card import Objective

_RANKED = 5
_LOG_SCALE_SPAN = 50  # a setting whose values span more than this factor is plotted on a log scale

Trial = dict[str, Any]  # its settings and seed, its objective (lower is better), and whether it was stopped early


def summarise_sweep(trials: list[Trial], defaults: dict[str, Any], seed: int, objective: Objective) -> dict[str, Any]:
    finished = [trial for trial in trials if not trial["stopped_early"]]
    runs_of_defaults = [trial for trial in finished if trial["settings"] == defaults]
    reference = next(trial for trial in runs_of_defaults if trial["seed"] == seed)
    comparable = [trial for trial in finished if trial["seed"] == seed]
    ranking = sorted(comparable, key=lambda trial: (trial["objective"], trial is not reference))[:_RANKED]
    noise = float(np.std([trial["objective"] for trial in runs_of_defaults], ddof=1))
    gain = reference["objective"] - ranking[0]["objective"]
    is_beyond_noise = gain > 2 * noise
    verdict = (
        f"The best trial gains {gain:.4f} on the defaults, which is {'beyond' if is_beyond_noise else 'within'} seed "
        f"noise (twice the standard deviation over {len(runs_of_defaults)} seeds: {2 * noise:.4f})."
    )
    return {
        "objective": objective.name,
        "best": ranking[0],
        "defaults": reference,
        "seed_noise": noise,
        "within_seed_noise": not is_beyond_noise,
        "verdict": verdict,
        "ranking": ranking,
        "trials": trials,
    }


def sweep_plot(sweep: dict[str, Any], objective: Objective) -> bytes:
    """A PNG of the objective against each setting."""
    names = list(sweep["best"]["settings"])
    columns = min(3, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure((max(9, 4 * columns), 3.2 * rows + 0.8), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel=name, ylabel=f"validation {objective.name}")
        _plot_setting(axes, name, sweep, objective.sign)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(sweep["verdict"], fontsize=9)
    figure.savefig(content := io.BytesIO(), format="png", dpi=110)
    return content.getvalue()


def _plot_setting(axes: Any, name: str, sweep: dict[str, Any], sign: int) -> None:
    trials = [trial for trial in sweep["trials"] if trial["seed"] == sweep["best"]["seed"]]
    values = [trial["settings"][name] for trial in trials]
    is_numeric = all(type(value) in (int, float) for value in values)

    def x_of(some: list[Trial]) -> list[Any]:
        return [trial["settings"][name] if is_numeric else str(trial["settings"][name]) for trial in some]

    def scatter(some: list[Trial], **style: Any) -> None:
        axes.scatter(x_of(some), [sign * trial["objective"] for trial in some], **style)

    centre, noise = sign * sweep["defaults"]["objective"], sweep["seed_noise"]
    axes.axhspan(centre - 2 * noise, centre + 2 * noise, color="C0", alpha=0.12, label="defaults ± seed noise")
    scatter([trial for trial in trials if not trial["stopped_early"]], label="finished")
    scatter([sweep["best"]], label="best", marker="*", s=160, c="C3")
    # A stopped trial has no final objective, so it is marked along the top edge.
    if stopped := x_of([trial for trial in trials if trial["stopped_early"]]):
        top = [0.97] * len(stopped)
        axes.plot(stopped, top, "x", c="grey", transform=axes.get_xaxis_transform(), label="stopped early")
    if is_numeric and 0 < _LOG_SCALE_SPAN * min(values) < max(values):
        axes.set_xscale("log")
