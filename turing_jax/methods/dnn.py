"""A plain network, scored by softmax, entropy and energy."""

from collections.abc import Callable

from jaxtyping import Array

from turing_jax.methods.base import Blueprint, Method
from turing_jax.models.backbones import Backbone
from turing_jax.models.convolution import Maps
from turing_jax.models.gp import LinearHead


class DNN(Method):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        self.head = LinearHead(self.feature_size, plan.classes, plan.rng)


class PublishedDNN(DNN):
    """It pools the last stage as its publisher's classifier did."""

    def pool_of(self, row: Backbone) -> Callable[[Maps], Array]:
        return row.pool_of_its_head or row.pool
