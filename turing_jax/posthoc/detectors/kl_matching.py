"""KL matching (Hendrycks et al. 2022): the least KL(p || a predicted class's mean softmax)."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from turing_jax.posthoc.detectors.base import Batch, ClassMeans, Detector, Scores, Setup, State


class KLMatching(Detector):
    needs = ("logits",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.templates = ClassMeans(setup.classes)

    def add(self, batch: Batch) -> None:
        logits = batch["logits"]
        self.templates.add(scipy.special.softmax(logits, axis=-1), logits.argmax(-1))

    def fitted(self) -> State:
        return {"log_templates": np.log(self.templates.means()[self.templates.counts > 0] + 1e-37)}

    def score(self, state: State, batch: Batch) -> Scores:
        log_p = jax.nn.log_softmax(batch["logits"])
        p = jnp.exp(log_p)
        return (p * log_p).sum(-1) - (p @ state["log_templates"].T).max(-1)
