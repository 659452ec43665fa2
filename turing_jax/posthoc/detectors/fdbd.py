"""fDBD (Liu and Qin 2024): -mean distance to the decision boundaries / distance to the mean."""

import jax.numpy as jnp
import numpy as np

from turing_jax.posthoc.detectors.base import Batch, ClassMeans, Detector, Scores, Setup, State


class FDBD(Detector):
    needs = ("last_layer",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.mean = ClassMeans(1)

    def add(self, batch: Batch) -> None:
        x = batch["last_layer"]["inputs"]
        self.mean.add(x, np.zeros(len(x), int))

    def fitted(self) -> State:
        return {"mean": self.mean.means()}

    def score(self, state: State, batch: Batch) -> Scores:
        x, weights, bias = (batch["last_layer"][name] for name in ("inputs", "weights", "bias"))
        logits = x @ weights + bias[None]
        # Expanded, so that no classes x classes x dims array is needed.
        chosen, lengths = jnp.asarray(weights).T[logits.argmax(-1)], jnp.square(weights).sum(0)
        gaps = jnp.square(chosen).sum(-1, keepdims=True) - 2 * chosen @ weights + lengths[None]
        rivals = jnp.arange(logits.shape[1])[None] != logits.argmax(-1)[:, None]
        distances = (logits.max(-1, keepdims=True) - logits) / jnp.sqrt(jnp.maximum(gaps, 1e-12))
        from_mean = jnp.linalg.norm(x - state["mean"], axis=-1) + 1e-8
        return -distances.mean(-1, where=rivals) / from_mean
