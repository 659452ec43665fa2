"""Solved exits: a Gaussian process at each depth of an embedding. docs/photos.md has the method."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.calibration import outliers
from turing_jax.calibration.verdict import SCORE, Constants, HeadOutputs
from turing_jax.data.groups import check_subfolders
from turing_jax.data.samples import Images, Samples
from turing_jax.errors import TuringError
from turing_jax.grouping import firsts, group_sizes, limit
from turing_jax.heads import regression
from turing_jax.heads.forward import gathered
from turing_jax.heads.regression import relative_kernel, times, variance_gaps
from turing_jax.heads.scorer import DETECTORS_INPUT, RAW_OUTPUTS, Description, Fitting, Head, Scored
from turing_jax.models.state import Arrays, stored_as
from turing_jax.posthoc import scores
from turing_jax.posthoc.neighbours import nearest_of_others, squared_distances, unit
from turing_jax.runtime.tables import concatenated, derived, in_pieces

Embeddings = list[Any]  # for each exit from shallow to deep, a table of (images, parts, dims)

# An outlier is this many deviations from its neighbours, or has 100 times more or less length.
_FAR_NEIGHBOURS, _FAR_LENGTH = 5.0, np.log(100)
# In the heads' evidence, each in its own deviations: the largest class's mean, which speaks for
# the image, and then the last exit's remoteness and the isolation, which speak against it.
_TERM_WEIGHTS = np.array([-1, 0.7, 0.5])
# The last two exits' shares in the head's mean, and in its variance. The earlier of them reacts to
# harmless re-saving, so the variance leans on the later.
_ALONE = np.array([[0, 1], [0, 1]], np.float32)
_TOGETHER = np.array([[1 / 2, 1 / 2], [1 / 3, 2 / 3]], np.float32)

_FEWEST_SAMPLES = 5  # these keep a false-alarm rate of 1 in 6


class _Raw(NamedTuple):
    """What the kernel says of new rows, and the closed form of rows that are left out."""

    mean: Any  # (images, classes), still to be multiplied by
    nearness: Any  # (images,), which may underflow
    gaps: Any  # (images, exits): -log(1 - variance)
    distances: Any  # squared, to the nearest stored class tokens
    places: Any  # of those
    length: Any


def _log_length(embedding: Any) -> Any:
    return embedding.__array_namespace__().log((embedding * embedding).sum((1, 2)) + 1e-30) / 2


class _Products(NamedTuple):
    """Of some rows and the stored points. Those of joined exits are sums of these."""

    rows: Any  # squared lengths, (rows, 1)
    points: Any  # squared lengths, (1, points)
    between: Any

    @classmethod
    def of(cls, x: Any, points: Any) -> "_Products":
        return cls((x * x).sum(-1)[:, None], (points * points).sum(-1)[None], x @ points.T)

    def of_directions(self) -> "_Products":
        rows, points = (1 / (squares + 1e-20) for squares in self[:2])
        cosines = self.between * rows**0.5 * points**0.5
        return _Products(self.rows * rows, self.points * points, cosines)

    def squared_distances(self) -> Any:
        return self.rows + self.points - 2 * self.between


def _joined_products(exits: list[_Products], shares: Any) -> _Products:
    if len(exits) == 1:
        return exits[0]
    return _Products(*(shares[0] * a + shares[1] * b for a, b in zip(*exits[-2:], strict=True)))


def _side_by_side(shares: Any, *exits: Any) -> Any:
    """The last two exits, with these shares of the squared distance."""
    parts = exits[-2] * shares[0] ** 0.5, exits[-1] * shares[1] ** 0.5
    return exits[-1].__array_namespace__().concatenate(parts, axis=1)


def _joined(exits: Embeddings, shares: Any) -> Any:
    return derived(partial(_side_by_side, shares), *exits[-2:]) if exits[1:] else exits[0]


def _lengths(table: Any) -> np.ndarray:
    return np.concatenate([_log_length(x) for _, x in in_pieces(table)])


def _inducing(groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """One row of each group before a second of any."""
    order = rng.permutation(len(groups))
    order = order[np.argsort(rng.permutation(groups.max() + 1)[groups[order]], kind="stable")]
    starts = np.r_[True, np.diff(groups[order]) != 0] * np.arange(len(order))
    turns = np.arange(len(order)) - np.maximum.accumulate(starts)
    return np.sort(order[np.argsort(turns, kind="stable")[:count]])


def _loss(means: Any, labels: np.ndarray) -> float:
    """The squared error against one-hot labels, less a constant."""
    return sum(
        np.square(mean).sum(dtype=float)
        - 2 * mean[np.arange(len(mean)), labels[rows]].sum(dtype=float)
        for rows, mean in in_pieces(means)
    )


def _mix(terms: np.ndarray, kinds: int) -> np.ndarray:
    """With one class and no strays, the mean says nothing that the variance does not."""
    return _TERM_WEIGHTS * [kinds > 1, 1, 1] / (terms.std(0) + 1e-6)


class SolvedExits(nnx.Module):
    array_keys = stored_as("depths", "head")

    def __init__(self, depths: int, classes: int, watch_length: bool, constants: Constants) -> None:
        """`watch_length` adds the last embedding's length to the evidence."""
        self.depths = nnx.List([Arrays() for _ in range(depths)])
        self.head = Arrays()
        self.classes, self.watch_length, self.constants = classes, watch_length, constants

    def directions(self, embedding: Any) -> Any:
        return unit(embedding) if embedding.shape[-1] >= self.constants.dims_for_unit else embedding

    def _standardised(self, state: Arrays, embedding: Any) -> Any:
        x = (self.directions(embedding) - state["centre"][None]) * state["scale"][None]
        return x.reshape(x.shape[0], -1)

    def _scale(self, embeddings: Embeddings) -> Embeddings:
        """Centre each part, and give each exit a root-mean-square length of 1."""
        for state, table in zip(self.depths, embeddings, strict=True):
            x = derived(self.directions, table)
            centre = np.sum([piece.sum(0, np.float64) for _, piece in in_pieces(x)], 0) / len(x)
            squares = sum(np.square(piece - centre[None]).sum((0, 2)) for _, piece in in_pieces(x))
            spread = np.reshape(squares, (-1, 1)) / len(x) * x.shape[1]
            state.put(centre=centre, scale=(spread + 1e-12) ** -0.5)
        pairs = zip(self.depths, embeddings, strict=True)
        return [derived(partial(self._standardised, state), table) for state, table in pairs]

    def outliers(
        self, embeddings: Embeddings, labels: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """True for the few rows that are far from all others at some exit, or have no length."""
        scaled = self._scale(embeddings)
        distances = np.column_stack([outliers.log_knn_distance(x, groups) for x in scaled])
        lengths = np.column_stack(list(map(_lengths, embeddings)))
        odd = (abs(lengths - np.median(lengths, axis=0)) > _FAR_LENGTH).any(1)
        odd &= odd.mean() < outliers.MOST_SHARE
        return odd | outliers.far_out(distances, labels, groups, _FAR_NEIGHBOURS)

    def fit(
        self,
        embeddings: Embeddings,
        labels: np.ndarray,
        groups: np.ndarray,
        *,
        ridge: float,
        exact_up_to: int,
        strays: Embeddings | None = None,
    ) -> tuple[HeadOutputs, np.ndarray]:
        """Return what `__call__` would of each row, had its group been left out.

        The last exit predicts, alone or with the one before. In `groups` and in what is returned,
        the rows of `strays` follow the others.
        """
        scaled, stored, classes = self._scale(embeddings), np.arange(len(labels)), self.classes
        all_groups, groups = groups, groups[: len(labels)]
        if len(labels) > exact_up_to:
            stored = _inducing(groups, exact_up_to // 2, np.random.default_rng(7))

        def solve(x: Any, predicting: bool = True) -> regression.Solution:
            y, columns = (labels, classes) if predicting else (0 * labels, 1)
            return regression.solve(stored, x, y, columns, groups, ridge)

        best, shares = solve(scaled[-1]), _ALONE
        if len(scaled) > 1 and classes > 1:
            joined = solve(_joined(scaled, _TOGETHER[0]))
            if _loss(joined.left_out_mean, labels) < _loss(best.left_out_mean, labels):
                best, shares = joined, _TOGETHER
            del joined
        gaps, last = np.empty((len(labels), len(scaled)), np.float32), _joined(scaled, shares[1])
        last = derived(unit, last) if self._goes_by_direction(last.shape[1]) else last
        for depth, x in enumerate([*scaled[:-1], last]):
            solution = solve(x, predicting=False)
            self.depths[depth].put(points=scaled[depth][stored], root=solution.root)
            gaps[:, depth] = -np.log1p(-solution.left_out_variance.clip(0, 1 - 1e-15))
        tokens = derived(lambda x: self.directions(x[:, 0]), embeddings[-1])
        length = _lengths(embeddings[-1])
        distances, places = nearest_of_others(tokens, stored, groups, self.constants.neighbours)
        self.head.put(weights=best.weights, shares=shares, length=np.median(length)[None])
        self.head.put(tokens=tokens[stored], spacing=distances[stored].mean(1))
        raw = _Raw(best.left_out_mean, np.ones_like(length), gaps, distances, places, length)
        if strays:
            # Only the mean learns them, as 0 for every class. To all else they stay unfamiliar.
            unlearnt = self._raw(strays)
            points = _joined(list(map(self._standardised, self.depths, strays)), shares[0])[:]
            kept = limit(len(points), exact_up_to // 2)
            x = concatenated(_joined(scaled, shares[0]), points)
            y, stored = np.r_[labels, [-1] * len(points)], np.r_[stored, len(labels) + kept]
            best = regression.solve(stored, x, y, classes, all_groups, ridge)
            self.head.put(weights=best.weights, strays=points[kept])
            rest = (np.r_[a, b] for a, b in zip(raw[2:], unlearnt[2:], strict=True))
            raw = _Raw(best.left_out_mean, np.ones(len(y), np.float32), *rest)
        return self._left_out(raw, len(labels))

    def _left_out(self, raw: _Raw, known: int) -> tuple[HeadOutputs, np.ndarray]:
        """Fit the heads' mix on the first `known` rows, and turn the means into logits in place."""

        def pieces() -> Iterator[tuple[slice, _Raw]]:
            for rows, mean in in_pieces(raw.mean):
                yield rows, _Raw(mean, *(column[rows] for column in raw[1:]))

        terms = np.concatenate([self._terms(piece)[1] for _, piece in pieces()])
        self.head.put(mix=_mix(terms[:known], self.classes + (known < len(terms))))
        found = []
        for rows, piece in pieces():
            (evidence, raw.mean[rows], prediction), remoteness = self._outputs(piece)
            found.append((evidence, prediction, remoteness))
        evidence, prediction, remoteness = map(np.concatenate, zip(*found, strict=True))
        return HeadOutputs(evidence, raw.mean, prediction), remoteness

    def _goes_by_direction(self, dims: int) -> bool:
        """Between classes lies the centre, where a bland stray would seem near to all of them. So
        the last exit's variance goes by the direction from there."""
        return self.classes > 1 and dims >= self.constants.dims_for_unit

    def _terms(self, raw: _Raw) -> tuple[Any, Any]:
        """Each exit's remoteness, the log of its `variance_gaps`, and the heads' three terms."""
        xp = raw.gaps.__array_namespace__()
        remoteness = xp.log(xp.maximum(raw.gaps, self.constants.least_variance))
        # The nearest neighbour's distance, less half of what is usual around there.
        usual = xp.asarray(self.head["spacing"])[raw.places].mean(-1)
        isolation = raw.distances.min(-1) - usual / 2
        largest = raw.mean.max(-1) * raw.nearness
        return remoteness, xp.stack([largest, remoteness[:, -1], isolation], axis=1)

    def _outputs(self, raw: _Raw) -> tuple[HeadOutputs, Any]:
        xp, (remoteness, terms) = raw.gaps.__array_namespace__(), self._terms(raw)
        heads = (terms * self.head["mix"][None]).sum(-1, keepdims=True)
        stretch = [abs(raw.length - self.head["length"][0])[:, None]] if self.watch_length else []
        evidence = xp.concatenate([*stretch, remoteness[:, :-1], heads], axis=1)
        logits = self.constants.logits_per_mean * raw.mean * raw.nearness[:, None]
        return HeadOutputs(evidence, logits, raw.mean.argmax(-1)), remoteness

    def _raw(self, embeddings: Embeddings) -> _Raw:
        xs, gaps = list(map(self._standardised, self.depths, embeddings)), []
        exits = [_Products.of(x, s["points"]) for s, x in zip(self.depths, xs, strict=True)]
        for_mean, last = (_joined_products(exits, self.head["shares"][row]) for row in (0, 1))
        if self._goes_by_direction(sum(x.shape[1] for x in xs[-2:])):
            last = last.of_directions()
        for state, products in zip(self.depths, [*exits[:-1], last], strict=True):
            gaps.append(variance_gaps(products.squared_distances(), times(state["root"])))
        distances = for_mean.squared_distances()
        if (strays := self.head.all().get("strays")) is not None:
            x = _side_by_side(self.head["shares"][0], *xs) if xs[1:] else xs[0]
            distances = jnp.concatenate([distances, squared_distances(x, strays)], axis=1)
        least, kernel = relative_kernel(distances)
        tokens = _Products.of(self.directions(embeddings[-1][:, 0]), self.head["tokens"])
        count = min(self.constants.neighbours, len(self.head["tokens"]))
        closeness, places = jax.lax.top_k(-tokens.squared_distances(), count)
        means = kernel @ self.head["weights"], jnp.exp(-least / 2)
        return _Raw(*means, jnp.stack(gaps, 1), -closeness, places, _log_length(embeddings[-1]))

    def __call__(self, embeddings: Embeddings) -> tuple[HeadOutputs, Array]:
        """Also return each exit's remoteness."""
        return self._outputs(self._raw(embeddings))


@jax.jit
def _own_scores(logits: Any, remoteness: Any) -> dict[str, Array]:
    found = {f"exit{index + 1}": remoteness[:, index] for index in range(remoteness.shape[1])}
    for score in (scores.msp, scores.entropy, scores.energy):
        found[score.__name__] = score(jnp.asarray(logits))
    return {SCORE + name: values for name, values in found.items()}


class Solved(Head):
    """It takes each image's embeddings joined into one row."""

    array_keys = stored_as("exits")
    offers = RAW_OUTPUTS

    def __init__(
        self,
        description: Description,
        shapes: tuple[tuple[int, ...], ...],
        names: tuple[str, ...],
        normed: bool,
    ) -> None:
        """Each exit has a shape, (parts, dims), and a name. Unless `normed`, length is evidence."""
        constants, self.shapes, self.normed = description.constants, shapes, normed
        self.exits = SolvedExits(len(shapes), len(description.class_names), not normed, constants)
        first, later = constants.exit_gates
        gates = (first, *[later] * len(names))[: len(names) - 1]
        self.sources = (*["length"] * (not normed), *names[:-1], "heads")
        self.gates = gates if normed else (later, *gates)

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("msp", "entropy", "energy", *(f"exit{n + 1}" for n in range(len(self.shapes))))

    def split(self, joined: Any) -> Embeddings:
        ends = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        spans = zip(ends, ends[1:], self.shapes, strict=False)
        return [joined[:, a:b].reshape(joined.shape[0], *shape) for a, b, shape in spans]

    def _tables(self, joined: Images) -> Embeddings:
        """Like `split`, of a set that may be too large to hold."""
        exits = range(len(self.shapes))
        return [derived(lambda x, at=at: self.split(x)[at], joined) for at in exits]

    def _features(self, joined: Any) -> Any:
        """What the detectors read: the last exit, its parts on one scale."""
        last = self.split(joined)[-1]
        return (self.exits.directions(last) if self.normed else last).reshape(last.shape[0], -1)

    def _raw(self, joined: Any, logits: Any, remoteness: Any) -> dict[str, Any]:
        """Every exit has a variance, but only the last is solved for the classes."""
        xp = remoteness.__array_namespace__()
        return {
            "logits": logits,
            "features": self._features(joined),
            "exit_logits": logits[:, None],
            "exit_variances": -xp.expm1(-xp.exp(remoteness)),
        }

    def __call__(self, x: Array) -> dict[str, Any]:
        with jax.default_matmul_precision("highest"):
            outputs, remoteness = self.exits(self.split(x))
        given = self._raw(x, outputs.logits, remoteness)
        return {
            **outputs.named(),
            **_own_scores(outputs.logits, remoteness),
            **{DETECTORS_INPUT + name: value for name, value in given.items()},
            **given,
        }

    def _solve(self, x: Images, samples: Samples, fitting: Fitting) -> Scored:
        """Of the samples, and then of the strays."""
        strays, settings = fitting.dataset.strays, fitting.config.solved
        outputs, remoteness = self.exits.fit(
            self._tables(x),
            samples.labels,
            group_sizes(np.r_[samples.groups, strays.groups])[0],
            ridge=settings.ridge,
            exact_up_to=settings.exact_up_to,
            strays=self.split(fitting.encode(strays, "strays")[:]) if strays else None,
        )
        samples += strays
        pieces = (
            (rows, _own_scores(logits, remoteness[rows]))
            for rows, logits in in_pieces(outputs.logits)
        )
        return Scored(samples, outputs, gathered(pieces, len(samples)))

    def fit(self, fitting: Fitting) -> tuple[Samples, Scored]:
        """Every sample both trains and, left out with its group, calibrates."""
        dataset, config = fitting.dataset, fitting.config
        samples = dataset.train + dataset.holdout
        distinct, groups = len(firsts(samples.copies)), len(firsts(samples.groups))
        if distinct < _FEWEST_SAMPLES or groups < 2:
            raise TuringError(
                f"a false-alarm rate needs {_FEWEST_SAMPLES} or more distinct training images, in "
                f"two or more groups, and there are {distinct} in {groups}"
            )
        x = fitting.encode(samples, "training")
        far = self.exits.outliers(self._tables(x), samples.labels, samples.groups)
        far &= ~samples.reviewed
        if not (classifies := len(dataset.class_names) > 1) and far.any():
            # To learn a defect among good parts would hide all others like it.
            samples = dataset.exclusions.without(samples, far, "training", "outlier")
            x, far = x.select(~far), far[~far]
        learnt = self._solve(x, samples, fitting)
        held = learnt.select(np.arange(len(samples)))
        if dataset.guessed_groups:
            alone = nnx.clone(self)._solve(x, samples.replace(groups=samples.copies), fitting)
            check_subfolders(*(each.extra[SCORE + self.score_names[-1]] for each in (held, alone)))
        exits = [held.extra[f"{SCORE}exit{number + 1}"] for number in range(len(self.shapes))]
        remoteness = np.column_stack(exits)
        with fitting.detectors.fitting(samples.labels, config.posthoc.bank_size) as add:
            for rows, logits in in_pieces(held.head.logits):
                add(rows, self._raw(x[rows], logits, remoteness[rows]))
        fair = held.fair()
        fair = fair.without_outliers(dataset.exclusions, "training") if classifies else fair
        self.calibrate(fitting, fair, learnt)
        return samples, replace(held, samples=samples, odd=far)
