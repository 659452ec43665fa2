"""Mahalanobis++ (Müller and Hein 2025): the distance between features of length 1."""

from turing_jax.posthoc.density import Gaussians, least_distance
from turing_jax.posthoc.detectors.base import Batch, Scores, State
from turing_jax.posthoc.detectors.mahalanobis import Mahalanobis
from turing_jax.posthoc.neighbours import unit


class UnitMahalanobis(Mahalanobis):
    def add(self, batch: Batch) -> None:
        self.moments.add(unit(batch["features"]), batch["labels"])

    def score(self, state: State, batch: Batch) -> Scores:
        return least_distance(Gaussians.of(state), unit(batch["features"]))
