"""Generalised entropy (Liu et al. 2023): the sum of (p (1 - p))^0.1 over the 100 largest p."""

import jax
import jax.numpy as jnp

from turing_jax.posthoc.detectors.base import Batch, Detector, Scores, State
from turing_jax.posthoc.scores import msp

_GAMMA, _LARGEST = 0.1, 100


class GEN(Detector):
    needs = ("logits",)

    def score(self, state: State, batch: Batch) -> Scores:
        count = min(_LARGEST, batch["logits"].shape[-1])
        log_p = jax.lax.top_k(jax.nn.log_softmax(batch["logits"]), count)[0]
        # For the largest p, 1 - p would round to 0, where this power is at its steepest.
        log_rest = jnp.concatenate(
            [jnp.log(msp(batch["logits"]) + 1e-37)[:, None], jnp.log1p(-jnp.exp(log_p[:, 1:]))], 1
        )
        return jnp.exp(_GAMMA * (log_p + log_rest)).sum(-1)
