"""A Gaussian process through a fixed number of well-spread points. docs/inspection.md explains it.

Its variance needs no labels. It is fitted picture by picture, in memory that does not grow.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from turing_jax.posthoc.neighbours import squared_distances
from turing_jax.posthoc.regression import Rows, variance_gaps

ReadVectors = Callable[[int], Rows]  # a picture's vectors, by its row

_SKETCH_DIMS, _CANDIDATES_AT_ONCE = 48, 2**16
_SHORTLISTED = 3  # for each point
_LEAST_GAP, _OUT_OF_REACH = 1e-4, 1e3


def log_gaps(x: Any, points: Any, whiten: Callable[[Any], Any]) -> Any:
    """The log of `variance_gaps`, for these vectors and points."""
    xp, gaps = x.__array_namespace__(), variance_gaps(squared_distances(x, points), whiten)
    return xp.log(xp.maximum(gaps, _LEAST_GAP))


def _kernel(x: Rows, points: Rows) -> np.ndarray:
    return np.exp(-np.maximum(squared_distances(x, points), 0) / 2)


def _farthest_first(sketches: Rows, count: int) -> np.ndarray:
    """Rows, each the farthest from all before it. With too few distinct ones, some are repeated."""
    lengths, chosen = np.square(sketches).sum(1), [0]
    nearest = np.full(len(sketches), np.inf, np.float32)
    columns = np.ascontiguousarray(sketches.T)
    while len(chosen) < min(count, len(sketches)):
        last = chosen[-1]
        np.minimum(nearest, lengths + lengths[last] - 2 * sketches[last] @ columns, out=nearest)
        chosen.append(int(nearest.argmax()))
    return np.array(chosen)


def _spread_places(read: ReadVectors, pictures: int, count: int, sketch: Rows) -> np.ndarray:
    """The picture and the vector of each point. Each batch of candidates vies with those kept."""
    sketches, places = [], []
    for row in range(pictures):
        sketches.append(read(row) @ sketch)
        places.append(np.c_[np.full(len(sketches[-1]), row), np.arange(len(sketches[-1]))])
        if sum(map(len, places)) >= _CANDIDATES_AT_ONCE + count or row == pictures - 1:
            kept = _farthest_first(candidates := np.concatenate(sketches), count)
            sketches, places = [candidates[kept]], [np.concatenate(places)[kept]]
    return np.unique(places[0], axis=0)


def _least_explained(candidates: Rows, count: int, ridge: float) -> np.ndarray:
    """Rows, each of the highest variance given those before it: a Cholesky factor's pivots.

    By distance alone a rare look would get too few, since it has no other points around it.
    """
    kernel = _kernel(candidates, candidates)
    kernel[np.diag_indices_from(kernel)] = 1 + ridge
    return scipy.linalg.lapack.spstrf(kernel.T, overwrite_a=True)[1][:count] - 1


class Coreset(NamedTuple):
    points: Rows
    owners: np.ndarray  # the group that each came from
    replacement_points: Rows  # what would have been chosen in its place, without that group
    replaceable: np.ndarray  # false where no other group has anything there
    ridge: float

    @classmethod
    def fit(cls, read: ReadVectors, groups: np.ndarray, count: int, ridge: float) -> "Coreset":
        dims = read(0).shape[1]
        sketch = np.random.default_rng(0).standard_normal((dims, _SKETCH_DIMS), np.float32)
        sketch = np.eye(dims, dtype=np.float32) if dims <= _SKETCH_DIMS else sketch
        rows, places = _spread_places(read, len(groups), _SHORTLISTED * count, sketch).T
        points = np.concatenate([read(row)[places[rows == row]] for row in np.unique(rows)])
        chosen = _least_explained(points, count, ridge)
        points, owners = points[chosen], groups[rows[chosen]]
        return cls(
            points, owners, *_replacement_points(read, groups, points, owners, sketch), ridge
        )

    def _factor(self, kernel: np.ndarray) -> np.ndarray:
        kernel[np.diag_indices_from(kernel)] = 1 + self.ridge
        return scipy.linalg.cholesky(kernel.T, lower=True, overwrite_a=True, check_finite=False)

    def root(self) -> np.ndarray:
        """R, for which whiten(k) = k R."""
        points = self.points.astype(np.float64)
        factor = self._factor(_kernel(points, points))
        return scipy.linalg.solve_triangular(factor, np.eye(len(factor)), lower=True).T

    def left_out(self, read: ReadVectors, groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each picture's row and `log_gaps`, with its own group's points replaced."""
        whole = _kernel(self.points, self.points)
        for group in np.unique(groups):
            own = self.owners == group
            points, kernel = (
                np.where(own[:, None], self.replacement_points, self.points),
                whole.copy(),
            )
            kernel[own] = _kernel(points[own], points)
            kernel[:, own] = kernel[own].T
            # A point with no replacement is put out of every vector's reach.
            gone = own & ~self.replaceable
            kernel[gone], kernel[:, gone], points[gone] = 0, 0, _OUT_OF_REACH
            factor = self._factor(kernel)

            def whiten(k: np.ndarray, factor: np.ndarray = factor) -> np.ndarray:
                return scipy.linalg.solve_triangular(factor, k.T, lower=True, check_finite=False).T

            for row in np.flatnonzero(groups == group).tolist():
                yield row, log_gaps(read(row), points, whiten)


def _replacement_points(
    read: ReadVectors, groups: np.ndarray, points: Rows, owners: np.ndarray, sketch: Rows
) -> tuple[Rows, np.ndarray]:
    """Of the other groups' vectors that a point is nearest to, the farthest from all other points.

    The choice does not look at how near it is to the point, which would favour the left-out group.
    """
    found, farthest, marks = np.zeros_like(points), np.full(len(points), -np.inf), points @ sketch
    for row, group in enumerate(groups):
        distances = squared_distances((x := read(row)) @ sketch, marks)
        cells = distances.argmin(1)
        distances[np.arange(len(x)), cells] = np.inf
        others = distances.min(1)
        better = np.flatnonzero((owners[cells] != group) & (others > farthest[cells]))
        better = better[np.argsort(-others[better])]
        better = better[np.unique(cells[better], return_index=True)[1]]
        found[cells[better]], farthest[cells[better]] = x[better], others[better]
    return found, farthest > -np.inf
