"""The Mahalanobis distance, and two later forms of it."""

import jax.numpy as jnp

from turing_jax.posthoc.density import Gaussians, Moments, least_distance
from turing_jax.posthoc.detectors.base import Batch, Detector, Scores, Setup, State
from turing_jax.posthoc.neighbours import unit


class Mahalanobis(Detector):
    """The squared Mahalanobis distance to the nearest class (Lee et al. 2018)."""

    needs = ("features",)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.moments = Moments(setup.classes)

    def add(self, batch: Batch) -> None:
        self.moments.add(batch["features"], batch["labels"])

    def fitted(self) -> State:
        return self.moments.fit(shrink=False).arrays()

    def score(self, state: State, batch: Batch) -> Scores:
        return least_distance(Gaussians.of(state), batch["features"])


class RelativeMahalanobis(Mahalanobis):
    """Relative Mahalanobis (Ren et al. 2021): to the nearest class, less that to the whole set."""

    def fitted(self) -> State:
        whole = self.moments.pooled().fit(shrink=False)
        return {**super().fitted(), "background": whole.whitener}

    def score(self, state: State, batch: Batch) -> Scores:
        x, classes = batch["features"], Gaussians.of(state)
        white = (x - state["origin"][None]) @ state["background"]
        return least_distance(classes, x) - jnp.square(white).sum(-1)


class UnitMahalanobis(Mahalanobis):
    """Mahalanobis++ (Müller and Hein 2025): the distance between features of length 1."""

    def add(self, batch: Batch) -> None:
        self.moments.add(unit(batch["features"]), batch["labels"])

    def score(self, state: State, batch: Batch) -> Scores:
        return least_distance(Gaussians.of(state), unit(batch["features"]))
