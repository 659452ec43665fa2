"""The paper's Figures 2, 4 and 5."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from turing_jax.data.splits import imbalance_shares
from turing_jax.report.comparison import Run
from turing_jax.report.plots import Scores

_NORMS = {"none": "no constraint", "all": "spectral norm"}
_UNCERTAINTY_BINS = 10


def accuracy_curves(runs: list[Run]) -> Figure:
    """Figure 2: accuracy against uniform removal, and against imbalance."""
    figure = Figure((9, 3.6), layout="constrained")
    sides = (
        ("removal", "imbalance", "share of images removed"),
        ("imbalance", "removal", "share of classes imbalanced"),
    )
    for axes, (varied, fixed, label) in zip(figure.subplots(1, 2, sharey=True), sides, strict=True):
        for norm, name in _NORMS.items():
            points = defaultdict(list)
            for run in runs:
                if run.config.model.spectral_norm == norm and not run.config.data[fixed]:
                    points[run.config.data[varied]].append(run.metrics["accuracy"])
            levels = sorted(points)
            means, stds = ([of(points[level]) for level in levels] for of in (np.mean, np.std))
            axes.errorbar(levels, means, stds, marker="o", capsize=3, label=name)
        axes.set(xlabel=label, ylabel="test accuracy")
        axes.legend()
    return figure


def class_distributions(severities: Sequence[float]) -> Figure:
    """Figure 4: what each severity of imbalance leaves of CIFAR-100's classes."""
    classes, sizes = 100, {"training images": 500, "test images": 100}
    figure = Figure((2.2 * len(severities) + 1, 4), layout="constrained")
    grid = figure.subplots(2, len(severities), sharex=True, sharey="row", squeeze=False)
    for column, severity in zip(grid.T, severities, strict=True):
        shares = imbalance_shares(classes, severity)
        for axes, size, kept in zip(column, sizes.values(), shares, strict=True):
            axes.stairs(size * kept, fill=True)
        column[0].set_title(f"severity {severity:g}")
        column[1].set_xlabel("class")
    for axes, label in zip(grid[:, 0], sizes, strict=True):
        axes.set_ylabel(label)
    return figure


def surfaces(runs: list[Run], scores: list[Scores]) -> Figure:
    """Figure 5: accuracy and the share of images, over imbalance and 1 - max softmax."""
    figure = Figure((10, 8.5), layout="constrained")
    grid = figure.subplots(2, 2, subplot_kw={"projection": "3d"})
    edges = np.linspace(0, 1, _UNCERTAINTY_BINS + 1)
    levels = sorted({run.config.data.imbalance for run in runs})
    x, y = np.meshgrid((edges[1:] + edges[:-1]) / 2, levels)
    for column, (norm, name) in enumerate(_NORMS.items()):
        counts, right = np.zeros(x.shape), np.zeros(x.shape)
        for run, found in zip(runs, scores, strict=True):
            if run.config.model.spectral_norm == norm:
                row = levels.index(run.config.data.imbalance)
                correct = found["test/prediction"] == found["test/label"]
                counts[row] += np.histogram(found["test/msp"], edges)[0]
                right[row] += np.histogram(found["test/msp"][correct], edges)[0]
        accuracy = np.divide(right, counts, out=np.full(x.shape, np.nan), where=counts > 0)
        heights = {"accuracy": accuracy, "share of images": counts / counts.sum(1, keepdims=True)}
        for axes, (label, z) in zip(grid[:, column], heights.items(), strict=True):
            axes.plot_surface(x, y, z, cmap="viridis", alpha=0.85)
            # An empty bin leaves a hole in the surface, so the filled ones are marked too.
            axes.scatter(x, y, z, color="black", s=6)
            axes.set(
                title=name, xlabel="uncertainty", ylabel="imbalance", zlabel=label, xlim=(0, 1)
            )
            axes.set_box_aspect(None, zoom=0.88)
    return figure
