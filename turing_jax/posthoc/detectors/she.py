"""Simplified Hopfield energy (Zhang et al. 2023): -features . the predicted class's pattern.

A pattern is the mean feature of the class's rightly classified training images.
"""

import jax.numpy as jnp

from turing_jax.posthoc.detectors.base import Batch, ClassMeans, Detector, Scores, Setup, State


class SHE(Detector):
    needs = ("features", "logits")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.patterns = ClassMeans(setup.classes)

    def add(self, batch: Batch) -> None:
        right = batch["logits"].argmax(-1) == batch["labels"]
        self.patterns.add(batch["features"][right], batch["labels"][right])

    def fitted(self) -> State:
        return {"patterns": self.patterns.means()}

    def score(self, state: State, batch: Batch) -> Scores:
        patterns = jnp.asarray(state["patterns"])[batch["logits"].argmax(-1)]
        return -(batch["features"] * patterns).sum(-1)
