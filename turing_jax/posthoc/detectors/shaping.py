"""Activation shaping: the energy, after a change to the features."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from turing_jax.posthoc.detectors.base import Batch, Detector, Sampling, Scores, State
from turing_jax.posthoc.scores import energy

_ASH_PERCENTILE = 0.9

_SCALE_PERCENTILE = 0.85


class ReAct(Sampling):
    """ReAct (Sun et al. 2021): features are clipped at their 90th percentile."""

    needs = ("features", "head")

    def fitted(self) -> State:
        return {"ceiling": np.percentile(self.sample(), [90])}

    def score(self, state: State, batch: Batch) -> Scores:
        return energy(batch["head"](jnp.minimum(batch["features"], state["ceiling"][0])))


def sharpening(features: Array, percentile: float) -> tuple[Array, Array]:
    """Return the least feature above the percentile, and exp(sum of all / sum of those above)."""
    dims = features.shape[-1]
    largest = jax.lax.top_k(features, max(1, dims - round(percentile * dims)))[0]
    ratio = features.sum(-1, keepdims=True) / (largest.sum(-1, keepdims=True) + 1e-20)
    return largest[:, -1:], jnp.exp(jnp.clip(ratio, -30, 30))


class ASH(Detector):
    """ASH-S (Djurisic et al. 2023): the largest features are scaled up, and the rest are 0."""

    needs = ("features", "head")

    def score(self, state: State, batch: Batch) -> Scores:
        features = batch["features"]
        least, factor = sharpening(features, _ASH_PERCENTILE)
        # Not an exact comparison: XLA may compute the features twice, with different rounding.
        kept = features >= least - 1e-6 * abs(least)
        return energy(batch["head"](jnp.where(kept, features * factor, 0)))


class Scale(Detector):
    """SCALE (Xu et al. 2024): all features are scaled as ASH-S scales the largest."""

    needs = ("features", "head")

    def score(self, state: State, batch: Batch) -> Scores:
        _, factor = sharpening(batch["features"], _SCALE_PERCENTILE)
        return energy(batch["head"](batch["features"] * factor))
