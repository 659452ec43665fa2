"""A Gaussian process at each depth of a fixed embedding. docs/photos.md has the method."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.errors import TuringError
from turing_jax.models.state import Arrays
from turing_jax.posthoc import regression
from turing_jax.posthoc.neighbours import unit
from turing_jax.posthoc.verdict import Findings
from turing_jax.runtime.spill import Spilled, in_pieces

Embeddings = list[Any]  # for each exit from shallow to deep, (images, parts, dims)

# In fewer dimensions a vector's length is too much of what it says to be scaled away.
_FEWEST_DIMS_FOR_UNIT = 32
_LOGITS_PER_MEAN = 10.0
_LEAST_VARIANCE = 1e-4
_NEIGHBOURS, _AT_ONCE = 5, 2048
# The last two exits' shares in the head's mean, and in its variance. The earlier of them reacts to
# harmless re-saving, so the variance leans on the later.
_ALONE = np.array([[0, 1], [0, 1]], np.float32)
_TOGETHER = np.array([[1 / 2, 1 / 2], [1 / 3, 2 / 3]], np.float32)


class LeftOut(NamedTuple):
    findings: Findings
    remoteness: np.ndarray  # (images, exits)
    # False for inducing points and their groups, which stay in the model when left out.
    fair: np.ndarray


def directions(embedding: Any) -> Any:
    return unit(embedding) if embedding.shape[-1] >= _FEWEST_DIMS_FOR_UNIT else embedding


def _standardised(state: Arrays, embedding: Any) -> Any:
    x = directions(embedding) - state["centre"][None]
    x *= state["scale"][None]
    return x.reshape(x.shape[0], -1)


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
        return _Products(
            self.rows * rows, self.points * points, self.between * rows**0.5 * points**0.5
        )

    def squared_distances(self) -> Any:
        return self.rows + self.points - 2 * self.between


def _squared_distances(x: Any, points: Any) -> Any:
    return _Products.of(x, points).squared_distances()


def _relative_kernel(products: _Products) -> tuple[Array, Array]:
    """The least squared distance, and the kernel over its largest value, which cannot underflow."""
    distances = products.squared_distances()
    least = distances.min(-1)
    return least, jnp.exp((least[:, None] - distances) / 2)


def _joined_products(exits: list[_Products], shares: Any) -> _Products:
    if len(exits) == 1:
        return exits[0]
    return _Products(*(shares[0] * a + shares[1] * b for a, b in zip(*exits[-2:], strict=True)))


def _joined(exits: list[np.ndarray], shares: np.ndarray) -> np.ndarray:
    """The last two exits side by side, with these shares of the squared distance."""
    if len(exits) == 1:
        return exits[0]
    return np.hstack([x * share**0.5 for share, x in zip(shares, exits[-2:], strict=True)])


def _left_out_neighbours(
    x: np.ndarray, stored: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The squared distances to the nearest stored rows of other groups, and their places."""
    found, k = [], min(_NEIGHBOURS, len(stored))
    for start in range(0, len(x), _AT_ONCE):
        rows = slice(start, start + _AT_ONCE)
        distances = _squared_distances(x[rows], x[stored])
        distances[groups[rows, None] == groups[stored]] = distances.max()
        places = np.argpartition(distances, k - 1, axis=1)[:, :k].copy()
        found.append((np.take_along_axis(distances, places, 1), places))
    distances, places = map(np.concatenate, zip(*found, strict=True))
    return distances, places


def _isolation(distances: Any, neighbours_spacing: Any) -> Any:
    """The nearest neighbour's distance, less half of what is usual around there."""
    return distances.min(-1) - neighbours_spacing.mean(-1) / 2


def _inducing(groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Whole groups, since a group that holds an inducing point gets no true left-out value."""
    order = np.argsort(rng.permutation(groups.max() + 1)[groups], kind="stable")
    return np.sort(order[:count])


def _loss(means: np.ndarray | Spilled, labels: np.ndarray) -> float:
    """The squared error against one-hot labels, less a constant."""
    return sum(
        np.square(mean).sum(dtype=float)
        - 2 * mean[np.arange(len(mean)), labels[rows]].sum(dtype=float)
        for rows, mean in in_pieces(means)
    )


class SolvedExits(nnx.Module):
    def __init__(self, depths: int, classes: int, watch_length: bool) -> None:
        """`watch_length` adds the last embedding's length to the evidence."""
        self.depths = nnx.List([Arrays() for _ in range(depths)])
        self.head = Arrays()
        self.classes, self.watch_length = classes, watch_length

    def scale(self, embeddings: Embeddings) -> list[np.ndarray]:
        """Centre each part, and give each exit a root-mean-square length of 1."""
        for state, embedding in zip(self.depths, embeddings, strict=True):
            x = directions(embedding)
            spread = x.var(0).sum(-1, keepdims=True) * x.shape[1]
            state.put(centre=x.mean(0, np.float64), scale=(spread + 1e-12) ** -0.5)
        return [_standardised(s, e) for s, e in zip(self.depths, embeddings, strict=True)]

    def fit(
        self,
        embeddings: Embeddings,
        labels: np.ndarray,
        groups: np.ndarray,
        *,
        ridge: float,
        exact_up_to: int,
        seed: int,
    ) -> LeftOut:
        """A group is left out together. The last exit predicts, alone or with the one before."""
        scaled, count, classes = self.scale(embeddings), len(labels), self.classes
        exact, stored, fair = count <= exact_up_to, np.arange(count), np.ones(count, bool)
        if not exact:
            stored = _inducing(groups, exact_up_to // 2, np.random.default_rng([seed, 7]))
            fair = ~np.isin(groups, groups[stored])
        if len(np.unique(groups)) < 2 or not fair.any():
            raise TuringError("the training images are too few groups, or copies of one another")

        def solve(x: np.ndarray, predicting: bool = True) -> regression.Solution:
            y, columns = (labels, classes) if predicting else (0 * labels, 1)
            if exact:
                return regression.solve_exactly(x, y, columns, groups, ridge)
            return regression.solve_through(x[stored], x, y, columns, groups, ridge)

        best, shares = solve(scaled[-1]), _ALONE
        if len(scaled) > 1 and classes > 1:
            joined = solve(_joined(scaled, _TOGETHER[0]))
            if _loss(joined.left_out_mean, labels) < _loss(best.left_out_mean, labels):
                best, shares = joined, _TOGETHER
            del joined
        remoteness = np.empty((count, len(scaled)), np.float32)
        last = _joined(scaled, shares[1])
        last = unit(last) if self._goes_by_direction(last.shape[1]) else last
        for depth, x in enumerate([*scaled[:-1], last]):
            solution = solve(x, predicting=False)
            self.depths[depth].put(points=scaled[depth][stored], root=solution.root)
            variance = solution.left_out_variance.clip(_LEAST_VARIANCE, 1 - 1e-15)
            remoteness[:, depth] = np.log(-np.log1p(-variance))
        largest, prediction = np.empty(count, np.float32), np.empty(count, np.int64)
        belief, length = best.left_out_mean, _log_length(embeddings[-1])
        for rows, mean in in_pieces(belief):
            largest[rows], prediction[rows] = mean.max(1), mean.argmax(1)
            belief[rows] = _LOGITS_PER_MEAN * mean
        tokens = directions(embeddings[-1][:, 0])
        distances, places = _left_out_neighbours(tokens, stored, groups)
        spacing = distances[stored].mean(1)
        isolation = _isolation(distances, spacing[places])
        # With one class the mean says nothing that the variance does not.
        spreads = np.std([largest[fair], remoteness[fair, -1], isolation[fair]], axis=1)
        mix = np.array([-1 if classes > 1 else 0, 0.7, 0.5]) / (spreads + 1e-6)
        self.head.put(weights=best.weights, shares=shares, mix=mix, length=length.mean()[None])
        self.head.put(tokens=tokens[stored], spacing=spacing)
        evidence = self._evidence(largest, remoteness, isolation, length)
        return LeftOut(Findings(evidence, belief, prediction), remoteness, fair)

    def _goes_by_direction(self, dims: int) -> bool:
        """Between classes lies the centre, where a bland stray would seem near to all of them. So
        the last exit's variance goes by the direction from there."""
        return self.classes > 1 and dims >= _FEWEST_DIMS_FOR_UNIT

    def _evidence(self, largest_mean: Any, remoteness: Any, isolation: Any, length: Any) -> Any:
        xp, mix = largest_mean.__array_namespace__(), self.head["mix"]
        heads = mix[0] * largest_mean + mix[1] * remoteness[:, -1] + mix[2] * isolation
        stretch = [abs(length - self.head["length"][0])[:, None]] if self.watch_length else []
        return xp.concatenate([*stretch, remoteness[:, :-1], heads[:, None]], axis=1)

    def __call__(self, embeddings: Embeddings) -> tuple[Findings, Array]:
        """Also return each exit's remoteness, log(-log(1 - variance)).

        The variance itself stops at 1. This goes on rising with the distance, so one gate suits
        tight and diverse training sets, and far images stay ranked.
        """
        xs = [_standardised(s, e) for s, e in zip(self.depths, embeddings, strict=True)]
        exits = [_Products.of(x, s["points"]) for s, x in zip(self.depths, xs, strict=True)]
        for_mean, last = (_joined_products(exits, self.head["shares"][row]) for row in (0, 1))
        if self._goes_by_direction(sum(x.shape[1] for x in xs[-2:])):
            last = last.of_directions()
        remoteness = []
        for state, products in zip(self.depths, [*exits[:-1], last], strict=True):
            least, kernel = _relative_kernel(products)
            gap = least - jnp.log(jnp.square(kernel @ state["root"]).sum(-1) + 1e-30)
            remoteness.append(jnp.log(jnp.maximum(gap, _LEAST_VARIANCE)))
        least, kernel = _relative_kernel(for_mean)
        relative = kernel @ self.head["weights"]
        stacked, length = jnp.stack(remoteness, axis=1), _log_length(embeddings[-1])
        apart = _squared_distances(directions(embeddings[-1][:, 0]), self.head["tokens"])
        closeness, places = jax.lax.top_k(-apart, min(_NEIGHBOURS, apart.shape[1]))
        isolation = _isolation(-closeness, jnp.asarray(self.head["spacing"])[places])
        mean = relative * jnp.exp(-least / 2)[:, None]
        evidence = self._evidence(mean.max(-1), stacked, isolation, length)
        return Findings(evidence, _LOGITS_PER_MEAN * mean, relative.argmax(-1)), stacked
