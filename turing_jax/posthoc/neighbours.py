"""Distances and nearest neighbours."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_AT_ONCE = 2048


def unit(x: Any) -> Any:
    """Scale the last axis of a NumPy or JAX array to length 1."""
    return x * ((x * x).sum(-1, keepdims=True) + 1e-20) ** -0.5


def squared_distances(x: Any, points: Any) -> Any:
    return (x * x).sum(-1)[:, None] + (points * points).sum(-1)[None] - 2 * (x @ points.T)


def kth_distance(
    bank: Float[Array, "stored dims"], x: Float[Array, "batch dims"], k: int
) -> Float[Array, " batch"]:
    """`bank` holds unit vectors. With fewer than k of them, the farthest counts."""
    similarity = jax.lax.top_k(unit(x) @ bank.T, min(k, len(bank)))[0].min(-1)
    return jnp.sqrt(jnp.maximum(2 - 2 * similarity, 0))


def nearest(bank: Float[Array, "stored dims"], x: Float[Array, "batch dims"], k: int) -> Array:
    """The rows of the k nearest, nearest first."""
    return jax.lax.top_k(unit(x) @ bank.T, min(k, len(bank)))[1]


def nearest_of_others(
    x: np.ndarray, stored: np.ndarray, groups: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The squared distances to the nearest `stored` rows of other groups, and their places."""
    found, points, count = [], x[stored], min(count, len(stored))
    for rows in (slice(start, start + _AT_ONCE) for start in range(0, len(x), _AT_ONCE)):
        distances = squared_distances(x[rows], points)
        distances[groups[rows, None] == groups[stored]] = distances.max()
        places = np.argpartition(distances, count - 1, axis=1)[:, :count].copy()
        found.append((np.take_along_axis(distances, places, 1), places))
    distances, places = map(np.concatenate, zip(*found, strict=True))
    return distances, places
