"""Uncertainty from logits of shape (..., classes). Higher is more uncertain.

Each keeps its resolution in float32 when one class has nearly all the probability.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Logits = Float[Array, "*batch classes"]
Scores = Float[Array, "*batch"]


def _gaps_and_rivals(logits: Logits) -> tuple[Logits, Scores]:
    """Return each logit less the largest, and the summed odds of the others against the largest."""
    gaps = logits - logits.max(-1, keepdims=True)
    ties = jnp.where(gaps == 0, 1.0, 0.0).sum(-1) - 1
    return gaps, jnp.where(gaps == 0, 0.0, jnp.exp(gaps)).sum(-1) + ties


def msp(logits: Logits) -> Scores:
    """One minus the largest softmax probability."""
    _, rivals = _gaps_and_rivals(logits)
    return rivals / (1 + rivals)


def doubt(logits: Float[Array, "batch classes"], chosen: Int[Array, " batch"]) -> Scores:
    """The softmax probability of every class but the chosen one."""
    others = np.arange(logits.shape[-1], dtype=np.int32)[None] != chosen[:, None]
    odds = jnp.exp(logits - logits.max(-1, keepdims=True))
    return jnp.where(others, odds, 0.0).sum(-1) / odds.sum(-1)


def entropy(logits: Logits) -> Scores:
    """The entropy of the softmax, in nats."""
    gaps, rivals = _gaps_and_rivals(logits)
    return jnp.log1p(rivals) - (jnp.exp(gaps) * gaps).sum(-1) / (1 + rivals)


def energy(logits: Logits) -> Scores:
    """-log sum exp g."""
    return -logits.max(-1) - jnp.log1p(_gaps_and_rivals(logits)[1])


def dempster_shafer(logits: Logits) -> Scores:
    """K / (K + sum exp g), the paper's Eq. 19."""
    return jnp.exp(-jax.nn.softplus(-energy(logits) - math.log(logits.shape[-1])))


def mixture(logits: Float[Array, "members batch classes"]) -> Logits:
    """The log of the members' mean probabilities."""
    log_probabilities = logits + energy(logits)[..., None]
    return -energy(jnp.moveaxis(log_probabilities, 0, -1)) - math.log(logits.shape[0])


def disagreement(logits: Float[Array, "members batch classes"]) -> Scores:
    """The entropy of the mean less the mean entropy, the paper's Eq. 18."""
    return entropy(mixture(logits)) - entropy(logits).mean(0)
