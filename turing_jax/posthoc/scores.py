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


def _sum_of_others(values: Logits, chosen: Int[Array, "*batch"]) -> Scores:
    classes = np.arange(values.shape[-1], dtype=np.int32).reshape(*[1] * chosen.ndim, -1)
    return jnp.where(classes == chosen[..., None], 0.0, values).sum(-1)


def _gaps_and_rivals(logits: Logits) -> tuple[Logits, Scores]:
    """Return each logit less the largest, and the summed odds of the others against the largest."""
    gaps = logits - logits.max(-1, keepdims=True)
    # Not `gaps == 0`: XLA may compute the logits twice, with different rounding.
    return gaps, _sum_of_others(jnp.exp(gaps), logits.argmax(-1))


def msp(logits: Logits) -> Scores:
    """One minus the largest softmax probability."""
    _, rivals = _gaps_and_rivals(logits)
    return rivals / (1 + rivals)


def doubt(logits: Float[Array, "batch classes"], chosen: Int[Array, " batch"]) -> Scores:
    """The softmax probability of every class but the chosen one."""
    odds = jnp.exp(logits - logits.max(-1, keepdims=True))
    return _sum_of_others(odds, chosen) / odds.sum(-1)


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
