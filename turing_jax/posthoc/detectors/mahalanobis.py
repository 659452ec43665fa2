"""The squared Mahalanobis distance to the nearest class (Lee et al. 2018)."""

from turing_jax.posthoc.density import Gaussians, Moments, least_distance
from turing_jax.posthoc.detectors.base import Batch, Detector, Scores, Setup, State


class Mahalanobis(Detector):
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
