"""A plain network, scored by softmax, entropy and energy."""

from turing_jax.methods.base import Blueprint, Method
from turing_jax.models.gp import LinearHead


class DNN(Method):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        self.head = LinearHead(self.feature_size, plan.classes, plan.rng)
