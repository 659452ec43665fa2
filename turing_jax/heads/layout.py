"""The score of a whole picture, for parts that are missing, surplus or misplaced.

Such a part is made of familiar patches in the wrong place. So each cell of a coarse grid is
compared with the same cell of the training pictures.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from turing_jax.grouping import limit

Cells = Float[Any, "batch cells dims"]

_MOST_PICTURES = 128


def cells_of(tokens: Any, grid: tuple[int, int], side: int) -> Cells:
    """The class token, and the mean patch in each of `side` by `side` cells."""
    down, across = (np.arange(count) * min(side, count) // count for count in grid)
    cell = (down[:, None] * side + across[None]).ravel()
    inside = cell[:, None] == np.unique(cell)[None]
    means = tokens[:, 1:].swapaxes(1, 2) @ (inside / inside.sum(0)[None]).astype(np.float32)
    return tokens.__array_namespace__().concatenate([tokens[:, :1], means.swapaxes(1, 2)], axis=1)


def evidence(x: Cells, points: Cells, worst: int) -> Any:
    """The log squared distance from a cell to its nearest, as the mean of the `worst` cells."""
    xp, offsets = x.__array_namespace__(), x[:, None] - points[None]
    gaps = xp.log((offsets * offsets).sum(-1).min(1) + 1e-6)
    worst = min(worst, x.shape[1])
    highest = np.sort(gaps)[:, -worst:] if xp is np else jax.lax.top_k(gaps, worst)[0]
    return highest.mean(-1)


def fit(x: Cells, groups: np.ndarray, judged: int, worst: int) -> tuple[Cells, list[float]]:
    """The points; and the evidence of the first `judged` pictures, each without its group."""
    kept, found = limit(len(x), _MOST_PICTURES), []
    for row in range(judged):
        others = kept[groups[kept] != groups[row]]
        found.append(evidence(x[[row]], x[others if len(others) else kept], worst)[0])
    return x[kept], found
