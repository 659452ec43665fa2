"""A Gaussian process's variance through a fixed number of well-spread points, the coreset.

It needs no labels, and is fitted picture by picture, in memory that does not grow.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy
from tqdm.auto import tqdm

from turing_jax.heads.regression import Rows, times, variance_gaps
from turing_jax.posthoc.neighbours import squared_distances

ReadVectors = Callable[[int], Rows]  # a picture's vectors, by its row
Process = Mapping[str, Any]  # its `centre`, `scale`, `points` and `root`

OUT_OF_REACH = 1e3  # as each number of a point that is to have no effect
_SKETCH_DIMS, _CANDIDATES_AT_ONCE = 48, 2**16
_SHORTLISTED = 3  # for each point
_LEAST_GAP = 1e-4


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
        replacements = _replacement_points(read, groups, points, owners, sketch)
        return cls(points, owners, *replacements, ridge)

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
            own, kernel = self.owners == group, whole.copy()
            points = np.where(own[:, None], self.replacement_points, self.points)
            kernel[own] = _kernel(points[own], points)
            kernel[:, own] = kernel[own].T
            # A point with no replacement is put out of every vector's reach.
            gone = own & ~self.replaceable
            kernel[gone], kernel[:, gone], points[gone] = 0, 0, OUT_OF_REACH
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


def standardised(process: Process, x: Any) -> Any:
    """From (vectors, parts, dims) to rows."""
    return ((x - process["centre"][None]) * process["scale"][None]).reshape(x.shape[0], -1)


def gaps_under(process: Process, x: Any) -> Any:
    """The `log_gaps` of standardised rows."""
    return log_gaps(x, process["points"], times(process["root"]))


def fit_process(
    read: Callable[[int], np.ndarray], groups: np.ndarray, judged: int, count: int, ridge: float
) -> tuple[Process, np.ndarray]:
    """Also return the log gaps of the first `judged` pictures, each without its group.

    `read` gives a picture's vectors as (vectors, parts, dims).
    """
    mean = square = 0.0
    for x in map(read, range(len(groups))):
        mean += x.mean(0, np.float64) / len(groups)
        square += np.square(x, dtype=np.float64).mean(0) / len(groups)
    spread = np.sum(square - mean**2, -1, keepdims=True).clip(0) * len(x[0])
    scale = (spread + 1e-6) ** -0.5
    process: dict[str, Any] = {"centre": np.float32(mean), "scale": np.float32(scale)}

    def rows_of(row: int) -> np.ndarray:
        return standardised(process, read(row))

    coreset = Coreset.fit(rows_of, groups, count, ridge)
    process |= {"points": coreset.points, "root": np.float32(coreset.root())}
    if len(set(groups)) == 1:
        return process, np.array([gaps_under(process, rows_of(row)) for row in range(judged)])
    found = coreset.left_out(rows_of, groups[:judged])
    by_row = dict(tqdm(found, "calibrating", judged, delay=5, mininterval=2))
    return process, np.array([by_row[row] for row in range(judged)])
