"""The plots of a run's report. Matplotlib's global state is left alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from turing_jax.metrics import reliability, risk_coverage, roc
from turing_jax.report.answers import set_name
from turing_jax.report.summary import in_order
from turing_jax.runtime.process import printable

Scores = Mapping[str, np.ndarray]

_MOST_CURVES = 7
_PANEL_INCHES = (4.4, 3.3)

Lines = list[dict[str, Any]]

_MOST_MARKED = 40


def literal(text: str) -> str:
    """Keep Matplotlib from reading a user's text as mathematics, or as a hidden label."""
    return " " * text.startswith("_") + printable(text).replace("$", r"\$")


def drawable(text: str) -> str:
    """For a bitmap: spell out the characters that Matplotlib's font would draw as empty boxes."""
    font = font_manager.findfont(font_manager.FontProperties())
    glyphs = font_manager.get_font(font).get_charmap()
    return "".join(letter if ord(letter) in glyphs else f"[U+{ord(letter):04X}]" for letter in text)


def panel(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(_PANEL_INCHES, layout="constrained")
    axes = figure.subplots()
    axes.set(title=literal(title), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def head_names(metrics: dict[str, Any]) -> list[str]:
    count = len(metrics["heads"]["accuracy"])
    if metrics["heads"]["weight"]:
        return [*(f"exit{number}" for number in range(1, count)), "last"]
    return [f"member{number}" for number in range(1, count + 1)] if count > 1 else ["last"]


def main_scores(metrics: dict[str, Any]) -> list[str]:
    hidden = ("exit", "confidence", "entropy")
    names = in_order(metrics["misclassification"])
    return [name for name in names if not name.startswith(hidden)][:_MOST_CURVES]


def early_exit(metrics: dict[str, Any]) -> list[Figure]:
    if not (points := metrics.get("early_exit")):
        return []
    title = "Early exit, by threshold"
    figure, axes = panel(title, "operations, as a share of the plain network's", "test accuracy")
    axes.plot(*([point[key] for point in points] for key in ("work", "accuracy")), marker=".")
    room, last = (points[-1]["work"] - points[0]["work"]) / 10, -1.0
    for point in points:
        if point["work"] > last + room:  # so that no two labels overlap
            place, last = (point["work"], point["accuracy"]), point["work"]
            axes.annotate(
                f"{point['threshold']:g}", place, (2, -9), textcoords="offset points", size=7
            )
    axes.axhline(metrics["accuracy"], linestyle=":", color="grey", label="without early exit")
    axes.legend(fontsize="small", loc="lower right")
    return [figure]


def heads(metrics: dict[str, Any]) -> list[Figure]:
    plots = []
    for key, title in (("accuracy", "Test accuracy of each head"), ("weight", "Weight in turing")):
        if len(values := metrics["heads"][key]) > 1:
            figure, axes = panel(title, "", key)
            bars = axes.bar(head_names(metrics)[: len(values)], values)
            axes.bar_label(bars, fmt="%.2f", fontsize="small", rotation=90 * (len(values) > 7))
            axes.margins(y=0.2)
            axes.tick_params(axis="x", rotation=45)
            plots.append(figure)
    return plots


def histogram(scores: Scores, metrics: dict[str, Any], score: str, title: str) -> Figure:
    """A few far values would squeeze the rest, so they are counted in the legend instead."""
    sets = {name: scores[f"{name}/{score}"].astype(float) for name in ("test", *metrics["ood"])}
    limits = metrics["verdict"]["uncertainty_above"] if score == "fused" else []
    low, high = np.quantile(np.concatenate(list(sets.values())), [0, 0.98])
    edges = np.linspace(low, max(high, low + 1e-6, *limits), 41)
    figure, axes = panel(title, "less familiar →", "share of the set")
    for name, values in sets.items():
        beyond = np.sum(values > edges[-1])
        label = literal(set_name(name, metrics)) + f" ({beyond} further right)" * bool(beyond)
        shares = np.histogram(values, edges)[0] / len(values)
        axes.stairs(shares, edges, fill=True, alpha=0.5, label=label)
    for number, limit in enumerate(limits):
        axes.axvline(limit, color="black", linestyle="--", label=None if number else "threshold")
    figure.legend(fontsize="small", loc="outside lower center")
    return figure


def histograms(scores: Scores, metrics: dict[str, Any]) -> list[Figure]:
    return [histogram(scores, metrics, score, score) for score in main_scores(metrics)[:3]]


def roc_curves(scores: Scores, metrics: dict[str, Any]) -> list[Figure]:
    plots = []
    for name in metrics["ood"]:
        figure, axes = panel(f"ROC: {name}", "test images flagged", "OOD images flagged")
        for score in main_scores(metrics):
            label = f"{score} {metrics['ood'][name][score]['auroc']:.3f}"
            axes.plot(*roc(scores[f"test/{score}"], scores[f"{name}/{score}"]), label=label)
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.legend(fontsize="small", loc="lower right")
        plots.append(figure)
    return plots


def calibration(scores: Scores, metrics: dict[str, Any]) -> list[Figure]:
    correct = scores["test/prediction"] == scores["test/label"]
    diagram, axes = panel("Reliability", "confidence", "accuracy")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    shares, confidence, accuracy = reliability(scores["test/confidence"], correct)
    axes.plot(confidence, accuracy, linewidth=1)
    axes.scatter(confidence, accuracy, 10 + 300 * shares, label="area: share of the images")
    axes.legend(fontsize="small", markerscale=0.5)
    risk, axes = panel("Risk against coverage", "share of images answered", "error rate")
    ranked = {name: scores[f"test/{name}"] for name in main_scores(metrics)[:3]}
    for name, values in ({"confidence": -scores["test/confidence"]} | ranked).items():
        label = f"{name}, area {metrics['misclassification'][name]['aurc']:.4f}"
        axes.plot(*risk_coverage(values, ~correct), label=label)
    axes.set_ylim(bottom=0)
    axes.legend(fontsize="small")
    return [diagram, risk]


def _plot(title: str, unit: str, lines: Lines, curves: dict[str, list[float]]) -> Figure:
    figure, axes = panel(title, "epoch", unit)
    marker = "." if len(lines) <= _MOST_MARKED else ""
    for name, values in curves.items():
        epochs = [line["epoch"] for line in lines]
        axes.plot(epochs, values, label=literal(name), linewidth=1, marker=marker)
    axes.locator_params("x", integer=True)
    if len(curves) > 1:
        axes.legend(fontsize="small", ncols=2)
    return figure


def learning_curves(lines: Lines, metrics: dict[str, Any]) -> list[Figure]:
    if not (lines := [line for line in lines if "epoch" in line]):
        return []
    plots = [
        _plot(title, "", lines, {key: [line[key] for line in lines]})
        for key, title in {"loss": "Training loss", "learning_rate": "Learning rate"}.items()
    ]
    titles = {"train_accuracy": "Training accuracy", "holdout_accuracy": "Hold-out accuracy"}
    for key, title in titles.items():
        if known := [line for line in lines if key in line]:
            heads = enumerate(head_names(metrics))
            curves = {name: [line[key][at] for line in known] for at, name in heads}
            plots.append(_plot(title, "accuracy", known, curves))
    if len(tested := [line for line in lines if "test" in line]) > 1:
        accuracy = {"accuracy": [line["test"]["accuracy"] for line in tested]}
        plots.append(_plot("Test accuracy", "accuracy", tested, accuracy))
        for name in metrics["ood"]:
            # The sets and the detectors may have been changed on the way.
            aurocs = [line["auroc"].get(name, {}) for line in tested]
            curves = {
                s: [each.get(s, float("nan")) for each in aurocs] for s in main_scores(metrics)
            }
            plots.append(_plot(f"Against {name}", "AUROC", tested, curves))
    return plots
