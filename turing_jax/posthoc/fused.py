"""The fused score: evidence from several depths and from the heads. docs/fused.md has the method."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

MOST_DEPTHS = 5
MOST_CHANNELS = 128


def tapped_stages(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, MOST_DEPTHS).round().astype(int)).tolist()


def channel_statistics(x: Float[Array, "batch height width channels"]) -> Array:
    x = x[..., :MOST_CHANNELS].astype(jnp.float32)
    mean = x.mean((1, 2))
    if x.shape[1] * x.shape[2] == 1:
        return mean
    variance = jnp.square(x - mean[:, None, None]).mean((1, 2))
    return jnp.concatenate([mean, 0.5 * jnp.log(variance + 1e-4)], axis=-1)


def fit_standardisation(evidence: Float[np.ndarray, "images sources"]) -> np.ndarray:
    return np.stack([evidence.mean(0), evidence.std(0) + 1e-6]).astype(np.float32)


def objections(standardisation: Array, evidence: Array) -> Array:
    return (evidence - standardisation[0][None]) / standardisation[1][None]


def combine(objections: Array) -> Array:
    return objections[:, -1] + jax.nn.softplus(objections[:, :-1].max(-1) - 2)
