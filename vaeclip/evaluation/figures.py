"""Plots for the pages, as SVG data URIs. The browser draws their text, so every script renders."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve, roc_curve

from vaeclip.evaluation.metrics import reliability
from vaeclip.papers.mixture import Mixture

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MOST_POINTS = 400


class Plots(dict[str, str]):
    """Title -> data URI."""

    @contextmanager
    def axes(self, title: str, x: str, y: str) -> Iterator[Any]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            figure = Figure((3.7, 3.1), layout="constrained")
            axes = figure.add_subplot(xlabel=x, ylabel=y)
            yield axes
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize=8)
            figure.savefig(content := io.BytesIO(), format="svg")
        self[title] = "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()

    def curves(self, suspect: np.ndarray, suspicions: dict[str, np.ndarray]) -> None:
        def plot_curve(axes: Any, name: str, x: np.ndarray, y: np.ndarray) -> None:
            shown = np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).astype(int))
            axes.plot(x[shown], y[shown], label=name, lw=2.2 if name == "model" else 0.9)
            axes.set(xlim=(0, 1), ylim=(0, 1.02))

        with self.axes("ROC curve", "false-positive rate", "recall") as axes:
            for name, suspicion in suspicions.items():
                plot_curve(axes, name, *roc_curve(suspect, suspicion)[:2])
        with self.axes("Precision and recall", "recall", "precision") as axes:
            for name, suspicion in suspicions.items():
                precision, recall, _ = precision_recall_curve(suspect, suspicion)
                plot_curve(axes, name, recall[:-1], precision[:-1])

    def calibration(self, suspect: np.ndarray, suspicion: np.ndarray) -> None:
        counts, expected, found = reliability(suspect, suspicion)
        with self.axes("Calibration (dot area: posts)", "predicted share not real", "actual share") as axes:
            axes.plot([0, 1], [0, 1], ":", color="grey")
            axes.plot(expected, found, lw=1)
            axes.scatter(expected, found, 8 + 200 * counts / counts.max())

    def feature_map(self, fused: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
        from sklearn.manifold import TSNE

        if len(fused) < 4 or not np.ptp(fused, axis=0).any():
            return
        tsne = TSNE(perplexity=min(30, len(fused) / 3), max_iter=400, init="random", random_state=0)
        points = tsne.fit_transform(fused)
        with self.axes("t-SNE of the fused features", "", "") as axes:
            for label, name in enumerate(classes):
                axes.scatter(*points[labels == label].T, 9, label=f" {name}", alpha=0.7)  # a legend skips "_name"
            axes.set(xticks=[], yticks=[])

    def training(self, history: list[dict[str, Any]]) -> None:
        for stage in dict.fromkeys(record["stage"] for record in history):
            measure = "1 - mean reciprocal rank" if stage == "matcher" else "label loss"
            with self.axes(f"Training: {stage}", "epoch (a line a fold; dots were kept)", measure) as axes:
                for number, fold in enumerate(sorted({r["fold"] for r in history if r["stage"] == stage})):
                    records = [r for r in history if (r["stage"], r["fold"]) == (stage, fold)]
                    for name, figure, colour in (("train", "label", "C1"), ("validation", "validation", "C0")):
                        if points := [(r["epoch"], r[figure]) for r in records if figure in r]:
                            axes.plot(*zip(*points), color=colour, lw=1, label=None if number else name)
                    kept = next(r for r in records if r["kept"])
                    axes.scatter(kept["epoch"], kept["validation"], 14, color="C0")

    def mixture(self, cosines: np.ndarray, mixture: Mixture, threshold: float) -> None:
        from scipy.stats import norm

        low = min(cosines.min(), mixture.noisy_mean - 3 * mixture.noisy_std)
        grid = np.linspace(low, max(cosines.max(), mixture.clean_mean + 3 * mixture.clean_std), 300)
        with self.axes("Pairs and the fitted GMM", "image-text similarity", "density") as axes:
            axes.hist(cosines, 50, density=True, color="lightgrey")
            axes.plot(
                grid, mixture.clean_share * norm.pdf(grid, mixture.clean_mean, mixture.clean_std), label="matched"
            )
            axes.plot(
                grid,
                (1 - mixture.clean_share) * norm.pdf(grid, mixture.noisy_mean, mixture.noisy_std),
                label="mismatched",
            )
            if len(clean := grid[mixture.clean_probability(grid) >= threshold]):
                axes.axvline(clean[0], color="black", ls="--", lw=1, label=f"threshold {threshold:.3g}")
