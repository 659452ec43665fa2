"""NNGuide (Park et al. 2023): the energy, times the mean of the k largest guided similarities.

A similarity is the cosine to a training feature, times that image's own log-sum-exp.
"""

import jax
import numpy as np
import scipy

from turing_jax.posthoc.detectors.base import Batch, Sampling, Scores, State
from turing_jax.posthoc.neighbours import unit
from turing_jax.posthoc.scores import energy


class NNGuide(Sampling):
    needs = ("features", "logits")

    def keep(self, batch: Batch) -> np.ndarray:
        confidence = scipy.special.logsumexp(batch["logits"], axis=-1, keepdims=True)
        return unit(batch["features"]) * confidence

    def fitted(self) -> State:
        return {"bank": self.sample()}

    def score(self, state: State, batch: Batch) -> Scores:
        guided = unit(batch["features"]) @ state["bank"].T
        guidance = jax.lax.top_k(guided, min(self.setup.neighbours, guided.shape[1]))[0].mean(-1)
        return guidance * energy(batch["logits"])
