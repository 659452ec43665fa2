"""The paper's Figure 6. launch/figures.py draws the others."""

import numpy as np
from matplotlib.figure import Figure

from turing_jax.data.datasets.builtin import SPIRAL_EXTENT


def spiral_plane() -> np.ndarray:
    """Every point that the spiral's two-pixel images can hold, row by row."""
    x, y = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    return np.stack([x, y], axis=-1).reshape(-1, 1, 2, 1)


def spiral_maps(maps: dict[str, np.ndarray], points: np.ndarray, labels: np.ndarray) -> Figure:
    """Figure 6: scores over `spiral_plane()`, under the training points."""
    figure = Figure((4.2 * len(maps), 3.7), layout="constrained")
    xy = (points.reshape(-1, 2) / 127.5 - 1) * SPIRAL_EXTENT
    colours = np.array(["#4fc3f7", "#81c784", "#ce93d8"])[labels]
    panels = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, (title, values) in zip(panels, maps.items(), strict=True):
        extent = (-SPIRAL_EXTENT, SPIRAL_EXTENT) * 2
        image = axes.imshow(values.reshape(256, 256), "hot", origin="lower", extent=extent, vmin=0)
        axes.scatter(*xy.T, c=colours, s=1.5)
        axes.set_title(title)
        figure.colorbar(image)
    return figure
