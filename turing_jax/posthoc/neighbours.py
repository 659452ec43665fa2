"""The distance to the k-th nearest training feature, on the unit sphere (Sun et al. 2022)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def unit(x: Float[Array, "batch dims"]) -> Float[Array, "batch dims"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-20)


def kth_distance(
    bank: Float[Array, "stored dims"], x: Float[Array, "batch dims"], k: int
) -> Float[Array, " batch"]:
    """`bank` holds unit vectors. With fewer than k of them, the farthest counts."""
    similarity = jax.lax.top_k(unit(x) @ bank.T, min(k, len(bank)))[0].min(-1)
    return jnp.sqrt(jnp.maximum(2 - 2 * similarity, 0))
