"""SNGP (Liu et al. 2020): a spectrally bounded network under a Gaussian-process head."""

from jaxtyping import Array

from turing_jax.methods.base import Blueprint, Method, Outputs
from turing_jax.posthoc.scores import dempster_shafer


class SNGP(Method):
    default_spectral_norm = "all"

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        self.head = plan.gp(self.feature_size, **plan.config.sngp)

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        return super().scores(outputs) | {"sngp": dempster_shafer(outputs.logits)}
