"""The internal classifiers of a shallow-deep network, and where they go."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from turing_jax.models.convolution import Maps
from turing_jax.models.gp import GaussianProcess, HeadOutput, LinearHead
from turing_jax.models.layers import BatchNorm, Linear
from turing_jax.models.state import stored_as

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


def mixed_pool(x: Maps, share_of_max: jax.Array, grid: int = 4) -> Maps:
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
        """`pool` replaces the windows, for a stage that is no map."""
        rows, columns = (side // _window(side, grid) for side in input_shape[:2])
        self.grid = grid
        self.pool, self.pooled_size = pool, rows * columns * input_shape[2]
        if pool:
            like = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
            self.pooled_size = jax.eval_shape(pool, like).size
        self.mix = nnx.Param(np.zeros(1, np.float32))
        self.linear = Linear(self.pooled_size, width, rng)
        self.norm = BatchNorm(width)
        self.head = make_head(width)

    def __call__(self, x: Maps) -> HeadOutput:
        share_of_max = jax.nn.sigmoid(self.mix.get_value()[0])
        pooled = self.pool(x) if self.pool else mixed_pool(x, share_of_max, self.grid)
        with jax.default_matmul_precision("highest"):
            hidden = self.linear(pooled.reshape(x.shape[0], self.pooled_size))
        return self.head(self.norm(hidden))
