"""The network of TUrING Processes: exits (Figure 3), the SDN loss, and the combination head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.config import Config, numbers
from turing_jax.errors import TuringError
from turing_jax.methods.base import Blueprint, Labels, Method, Outputs, cross_entropy
from turing_jax.models.backbones import backbone_of
from turing_jax.models.convolution import Maps
from turing_jax.models.gp import GaussianProcess, HeadOutput, LinearHead, Logits
from turing_jax.models.layers import BatchNorm, Linear
from turing_jax.models.state import Fitted, get_arrays, stored_as
from turing_jax.posthoc.combination import fit_weights, why_equal
from turing_jax.posthoc.scores import dempster_shafer, disagreement, mixture
from turing_jax.posthoc.switches import prediction_switches

ExitHead = GaussianProcess | LinearHead


def default_positions(blocks: int) -> list[int]:
    """After every third block; with nine blocks or fewer, after each but the first."""
    if blocks > 9:
        return list(range(3, blocks + 1, 3))
    return list(range(min(2, blocks), blocks + 1))


def _window(side: int, grid: int) -> int:
    return max(1, side // grid)


@jax.custom_jvp
def _largest(tiles: jax.Array) -> jax.Array:
    return tiles.max((2, 4))


@_largest.defjvp
def _largest_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule divides by the number of exact matches. XLA may compute the map twice, with
    different rounding, and then there is none and the gradient is NaN."""
    (tiles,), (change,) = primals, tangents
    largest = _largest(tiles)
    bar = largest - 1e-6 * (abs(largest) + 1)
    winners = (tiles >= bar[:, :, None, :, None]).astype(tiles.dtype)
    return largest, (winners * change).sum((2, 4)) / jnp.maximum(winners.sum((2, 4)), 1)


def mixed_pool(x: Maps, share_of_max: Array | float, grid: int = 4) -> Maps:
    """Mix max- and average-pooling, in about `grid` windows along each side."""
    batch, height, width, channels = x.shape
    tall, wide = _window(height, grid), _window(width, grid)
    if tall == wide == 1:
        return x.astype(jnp.float32)
    rows, columns = height // tall, width // wide
    # Windows do not overlap, so a reshape replaces the windowed reduction and its slow gradient.
    tiles = x[:, : rows * tall, : columns * wide].reshape(
        batch, rows, tall, columns, wide, channels
    )
    largest = _largest(tiles).astype(jnp.float32)
    return share_of_max * largest + (1 - share_of_max) * tiles.mean((2, 4), dtype=jnp.float32)


class Exit(nnx.Module):
    """Pooling, a linear layer, batch norm and a head, all in float32."""

    array_keys = stored_as("mix", "linear", "norm", "head")

    def __init__(
        self,
        input_shape: tuple[int, ...],
        width: int,
        make_head: Callable[[int], ExitHead],
        rng: np.random.Generator,
        pool: Callable[[Maps], jax.Array] | None = None,
        grid: int = 4,
    ) -> None:
        """`pool` replaces the windows, for a stage that is no map, or where the grid is 0."""
        self.pool, self.grid = pool, grid
        like = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
        self.pooled_size = jax.eval_shape(partial(self._pooled, share_of_max=0.5), like).size
        self.mix = nnx.Param(np.zeros(1, np.float32))
        self.linear = Linear(self.pooled_size, width, rng)
        self.norm = BatchNorm(width)
        self.head = make_head(width)

    def _pooled(self, x: Maps, share_of_max: Any) -> Array:
        return self.pool(x) if self.pool else mixed_pool(x, share_of_max, self.grid)

    def __call__(self, x: Maps) -> HeadOutput:
        pooled = self._pooled(x, jax.nn.sigmoid(self.mix.get_value()[0]))
        with jax.default_matmul_precision("highest"):
            hidden = self.linear(pooled.reshape(x.shape[0], self.pooled_size))
        return self.head(self.norm(hidden))


def _positions(config: Config, blocks: int) -> list[int]:
    """In the user's order, which is that of the loss weights."""
    positions = numbers(config, "exits.positions", int) or default_positions(blocks)
    if not all(0 <= position <= blocks for position in positions):
        raise TuringError(f"exits.positions must be from 0 (the stem) to {blocks} (the last block)")
    stem = [0] if config.exits.on_stem and 0 not in positions else []
    return list(dict.fromkeys(stem + positions))


def _deeper_half(heads: list[HeadOutput]) -> list[HeadOutput]:
    """Shallow exits are too often wrong to help a plain mean."""
    return heads[len(heads) // 2 :]


class Turing(Method):
    array_keys = stored_as("exits", "combination", "switched")

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        settings = plan.config.exits

        def make_head(inputs: int, kind: str, layer_norm: bool = True) -> ExitHead:
            if kind == "gp":
                return plan.gp(inputs, layer_norm=layer_norm)
            return LinearHead(inputs, plan.classes, plan.rng)

        given = _positions(plan.config, len(self.stage_names) - 1)
        self.positions = tuple(sorted(given))
        row = backbone_of(plan.config)
        pool, self.stepwise = None if row.spatial and settings.grid else self.pool, row.stepwise
        exit_head = partial(make_head, kind=settings.head, layer_norm=settings.layer_norm)
        shapes = [self.stage_shapes[position] for position in self.positions]
        self.exits = nnx.List(
            [
                Exit(shape, settings.width, exit_head, plan.rng, pool, settings.grid)
                for shape in shapes
            ]
        )
        self.head = make_head(self.feature_size, settings.last_head)

        heads = len(self.exits) + 1
        weights = numbers(plan.config, "exits.loss_weights") or [1.0] * heads
        if len(weights) != heads:
            raise TuringError(f"exits.loss_weights needs {heads} values: each exit, then the last")
        weights = [weights[given.index(position)] for position in self.positions] + weights[-1:]
        self.loss_weights = tuple(weight / sum(weights) for weight in weights)
        self.combined = heads if settings.combine_last else heads - 1
        self.combination = Fitted(np.full(self.combined, 1 / self.combined, np.float32))
        self.switched = Fitted(np.array([-1], np.float32))  # the hold-out's share; -1 is unknown
        self.first_switch, self.regression = settings.first_switch, settings.regression
        self.vote = settings.vote

    def __call__(self, x: Maps) -> Outputs:
        outputs = super().__call__(x)
        maps = [outputs.stages[self.stage_names[position]] for position in self.positions]
        early = [branch(stage) for branch, stage in zip(self.exits, maps, strict=True)]
        return outputs._replace(heads=early + outputs.heads)

    def heads(self) -> list[nnx.Module]:
        return [*(branch.head for branch in self.exits), self.head]

    def loss(self, x: Maps, labels: Labels) -> tuple[Array, list[Logits]]:
        """The SDN loss (Eq. 5)."""
        logits = [head.training_logits for head in self(x).heads]
        losses = jnp.stack([cross_entropy(head, labels) for head in logits])
        return (losses * jnp.array(self.loss_weights)).sum(), logits

    def fit_holdout(self, head_logits: np.ndarray) -> None:
        logits = head_logits[: self.combined]
        uncertainties = np.asarray(dempster_shafer(jnp.asarray(logits))).T
        switches = prediction_switches(logits if self.first_switch else logits[1:])
        self.combination.set_value(fit_weights(uncertainties, switches, self.regression == "cv"))
        self.switched.set_value(np.array([switches.mean()], np.float32))

    def head_facts(self) -> dict[str, Any]:
        weights, share = np.asarray(self.combination.get_value()), self.switched.get_value().item()
        facts: dict[str, Any] = {"weight": weights.tolist()}
        if share >= 0:
            equal = len(weights) > 1 and not np.ptp(weights)
            facts |= {"switched": share, "fallback": why_equal(share) if equal else ""}
        return facts

    def _depth(self, head: int) -> int:
        return (*self.positions, len(self.stage_names) - 1)[head]

    def work(self) -> list[float]:
        if not self.stepwise:
            return []
        stages = np.cumsum(self.backbone.work())
        arrays = (get_arrays(branch).values() for branch in (*self.exits, self.head))
        heads = np.cumsum([sum(a.size for a in each if a.ndim == 2) for each in arrays])
        return [float((stages[self._depth(n)] + own) / stages[-1]) for n, own in enumerate(heads)]

    def advance(self, head: int, x: Maps) -> tuple[Maps, Logits]:
        for number in range(self._depth(head - 1) + 1 if head else 0, self._depth(head) + 1):
            x = self.backbone.stage(number, x)
        if head < len(self.exits):
            return x, self.exits[head](x).logits
        return x, self.head(self.pool(x).reshape(x.shape[0], -1)).logits

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        logits = jnp.stack([head.logits for head in outputs.heads])
        each = dempster_shafer(logits)
        combined = (each[: self.combined] * self.combination.get_value()[:, None]).sum(0)
        exits = {f"exit{index + 1}": each[index] for index in range(len(self.exits))}
        # Unshrunk: on an unfamiliar image all shrunk heads are near uniform, and so agree.
        unshrunk = jnp.stack([head.training_logits for head in outputs.heads])
        own = {"turing": combined, "disagreement": disagreement(unshrunk)}
        return super().scores(outputs) | own | exits

    def head_energy(self, outputs: Outputs) -> Array:
        return super().head_energy(outputs._replace(heads=_deeper_half(outputs.heads)))

    def prediction(self, outputs: Outputs) -> Array:
        """The paper's is the last head's. A frozen backbone's last stage may not be its best."""
        return self.class_logits(outputs).argmax(-1) if self.vote else super().prediction(outputs)

    def class_logits(self, outputs: Outputs) -> Logits:
        """Without the mean-field factor, which measures novelty rather than error."""
        return mixture(jnp.stack([head.training_logits for head in _deeper_half(outputs.heads)]))
