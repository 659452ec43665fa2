"""Relative Mahalanobis (Ren et al. 2021): to the nearest class, less that to the whole set."""

import jax.numpy as jnp

from turing_jax.posthoc.density import Gaussians, least_distance
from turing_jax.posthoc.detectors.base import Batch, Scores, State
from turing_jax.posthoc.detectors.mahalanobis import Mahalanobis


class RelativeMahalanobis(Mahalanobis):
    def fitted(self) -> State:
        whole = self.moments.pooled().fit(shrink=False)
        return {**super().fitted(), "background": whole.whitener}

    def score(self, state: State, batch: Batch) -> Scores:
        x, classes = batch["features"], Gaussians.of(state)
        white = (x - state["origin"][None]) @ state["background"]
        return least_distance(classes, x) - jnp.square(white).sum(-1)
