"""The head of inspection: a Gaussian process's variance at every patch, and of the whole.

The variance needs no labels. It goes through a fixed number of well-spread points, the coreset, and
is fitted picture by picture, in memory that does not grow. docs/inspection.md explains it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from flax import nnx
from jaxtyping import Array
from tqdm.auto import tqdm

from turing_jax.calibration import outliers
from turing_jax.calibration.fused import UNWATCHED
from turing_jax.calibration.verdict import MAP, RAW_MAP, SCORE, HeadOutputs
from turing_jax.config import Config
from turing_jax.data.groups import check_subfolders
from turing_jax.data.samples import Images, Samples
from turing_jax.grouping import group_sizes
from turing_jax.heads.regression import Rows, times, variance_gaps
from turing_jax.heads.scorer import DETECTORS_INPUT, RAW_OUTPUTS, Description, Fitting, Head, Scored
from turing_jax.models.state import Arrays, stored_as
from turing_jax.posthoc.neighbours import squared_distances

ReadVectors = Callable[[int], Rows]  # a picture's vectors, by its row

_SKETCH_DIMS, _CANDIDATES_AT_ONCE = 48, 2**16
_SHORTLISTED = 3  # for each point
_LEAST_GAP, _OUT_OF_REACH = 1e-4, 1e3

_FEWEST_GROUPS = 5  # for a verdict
_POINTS_OF_THE_PICTURE = 64
# Good pictures have a long tail, and a rare one that is set aside makes false alarms of its like.
_FAR_EVIDENCE = 10.0
_FEWEST_OF_A_VARIANT = 5  # a group this large is a rare look of the part, and no stray defect
# With no verdict, maps are drawn on a scale that is usual for good pictures.
_USUAL_SCALES = np.array([[0.0, 0.0], [UNWATCHED, 0.15]])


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


class _Process(Arrays):
    """One GP, over vectors of (parts, dims) that it centres and scales."""

    def standardised(self, x: Any) -> Any:
        return ((x - self["centre"][None]) * self["scale"][None]).reshape(x.shape[0], -1)

    def __call__(self, x: Array) -> Array:
        return log_gaps(self.standardised(x), self["points"], times(self["root"]))

    def fit(
        self, read: Callable[[int], np.ndarray], groups: np.ndarray, count: int, ridge: float
    ) -> list[np.ndarray]:
        """Return each picture's log gaps: without its group, or as they are if there is one."""
        mean = square = 0.0
        for x in map(read, range(len(groups))):
            mean += x.mean(0, np.float64) / len(groups)
            square += np.square(x, dtype=np.float64).mean(0) / len(groups)
        spread = np.sum(square - mean**2, -1, keepdims=True).clip(0) * len(x[0])
        self.put(centre=mean, scale=(spread + 1e-6) ** -0.5)

        def standardised(row: int) -> np.ndarray:
            return self.standardised(read(row))

        coreset = Coreset.fit(standardised, groups, count, ridge)
        self.put(points=coreset.points, root=coreset.root())
        if len(set(groups)) == 1:
            return [self(read(row)) for row in range(len(groups))]  # type: ignore[arg-type, misc]
        found = coreset.left_out(standardised, groups)
        by_row = dict(tqdm(found, "calibrating", len(groups), delay=5, mininterval=2))
        return [by_row[row] for row in range(len(groups))]


class Patches(Head):
    """It takes the rows of `PatchTokens`."""

    array_keys = stored_as("picture", "patches")
    sources, offers, reported = ("picture", "patches"), RAW_OUTPUTS, (MAP,)

    def __init__(
        self, description: Description, grid: tuple[int, int], token_shape: tuple[int, int]
    ) -> None:
        self.grid, self.token_shape = grid, token_shape
        self.gates = (description.constants.picture_gate,)
        self.peak = min(description.constants.peak_patches, grid[0] * grid[1])
        self.background_share = description.constants.background_share
        self.picture, self.patches = _Process(), _Process()

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.sources

    def _whole(self, x: Any) -> Any:
        """The last depth's class token, and the mean of its patches."""
        last = x.reshape(x.shape[0], -1, *self.token_shape)[:, :, -1]
        return x.__array_namespace__().stack([last[:, 0], last[:, 1:].mean(1)], axis=1)

    def _local(self, x: Any) -> Any:
        """The patches of all the pictures, one after the other."""
        return x.reshape(x.shape[0], -1, *self.token_shape)[:, 1:].reshape(-1, *self.token_shape)

    def _in_contrast(self, gaps: Any) -> Any:
        """A defect stands out. What is unusual all over, as other light is, counts for less."""
        return gaps - self.background_share * gaps.mean(-1, keepdims=True)

    def _outputs(
        self, whole: Any, of_picture: Any, of_patches: Any, highest: Any
    ) -> dict[str, Any]:
        xp, batch = of_picture.__array_namespace__(), len(of_picture)
        evidence = xp.stack([of_picture, highest.mean(-1)], axis=1)
        logits = 0 * evidence[:, :1]
        given = {
            "logits": logits,
            "features": whole.reshape(batch, -1),
            "exit_logits": logits[:, None],
            "exit_variances": -xp.expm1(-xp.exp(evidence)),
        }
        return {
            **HeadOutputs(evidence, logits, logits.argmax(-1)).named(),
            **{SCORE + name: evidence[:, at] for at, name in enumerate(self.sources)},
            **{DETECTORS_INPUT + name: value for name, value in given.items()},
            **given,
            RAW_MAP: of_patches.reshape(batch, *self.grid),
        }

    def __call__(self, x: Array) -> dict[str, Any]:
        with jax.default_matmul_precision("highest"):
            whole = self._whole(x)
            of_picture, of_patches = self.picture(whole), self.patches(self._local(x))
        of_patches = self._in_contrast(of_patches.reshape(x.shape[0], -1))
        return self._outputs(whole, of_picture, of_patches, jax.lax.top_k(of_patches, self.peak)[0])

    def _solve(self, tokens: Images, groups: np.ndarray, config: Config) -> dict[str, Any]:
        """Return what `__call__` would of each picture, had its group been left out."""
        ridge, rows = config.solved.ridge, range(len(tokens))
        whole = np.concatenate([self._whole(tokens[[row]]) for row in rows])
        of_picture = self.picture.fit(
            lambda row: whole[[row]], groups, _POINTS_OF_THE_PICTURE, ridge
        )
        points = config.inspect.points
        gaps = self.patches.fit(lambda row: self._local(tokens[[row]]), groups, points, ridge)
        of_patches = self._in_contrast(np.array(gaps))
        highest = np.sort(of_patches)[:, -self.peak :]
        return self._outputs(whole, np.concatenate(of_picture), of_patches, highest)

    def fit(self, fitting: Fitting) -> tuple[Samples, Scored]:
        """Every picture both trains and, left out with its group, calibrates."""
        dataset, config = fitting.dataset, fitting.config
        samples = dataset.train + dataset.holdout
        # In the order of their content, so that the files' names decide nothing.
        samples = samples.select(np.argsort(samples.hashes, kind="stable"))
        tokens = fitting.encode(samples, "training")
        found = self._solve(tokens, samples.groups, config)
        evidence = found["raw_evidence"][:, -1:]
        if dataset.guessed_groups:
            alone = nnx.clone(self)._solve(tokens, samples.copies, config)
            check_subfolders(evidence[:, 0], alone["raw_evidence"][:, -1])
        far = outliers.far_out(evidence, samples.labels, samples.groups, _FAR_EVIDENCE)
        group, sizes = group_sizes(samples.groups)
        far &= (sizes[group] < _FEWEST_OF_A_VARIANT) & ~samples.reviewed
        if far.any():
            samples = dataset.exclusions.without(samples, far, "training", "outlier")
            found = self._solve(tokens.select(~far), samples.groups, config)
        with fitting.detectors.fitting(samples.labels, config.posthoc.bank_size) as add:
            add(slice(len(samples)), {name: found[name] for name in RAW_OUTPUTS})
        own = {name: found[name] for name in (RAW_MAP, *(SCORE + each for each in self.sources))}
        held = Scored(samples, HeadOutputs.of(found), own)
        if len(set(samples.groups[~samples.train_only])) >= _FEWEST_GROUPS:
            self.calibrate(fitting, held, scale_temperature=False)
        else:
            fitting.verdict.state.put(standardisation=_USUAL_SCALES)
            fitting.verdict.warn_if_few()
        return samples, held
