"""The paper's simple baselines: a plain network, SNGP and a deep ensemble. DUQ has its own file."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.methods.base import Blueprint, Labels, Method, Outputs
from turing_jax.models.backbones import Backbone
from turing_jax.models.convolution import Maps
from turing_jax.models.gp import LinearHead, Logits
from turing_jax.models.layers import along_channels
from turing_jax.models.state import Fixed, stored_as
from turing_jax.posthoc import scores
from turing_jax.posthoc.scores import dempster_shafer


class DNN(Method):
    """A plain network, scored by softmax, entropy and energy."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        self.head = LinearHead(self.feature_size, plan.classes, plan.rng)


class PublishedDNN(DNN):
    """It pools the last stage as its publisher's classifier did."""

    def pool_of(self, row: Backbone) -> Callable[[Maps], Array]:
        return row.pool_of_its_head or row.pool


class SNGP(Method):
    """A spectrally bounded network under a Gaussian-process head (Liu et al. 2020)."""

    default_spectral_norm = "all"

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        self.head = plan.gp(self.feature_size, **plan.config.sngp)

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        return super().scores(outputs) | {"sngp": dempster_shafer(outputs.logits)}


class Ensemble(Method):
    """Plain networks, trained side by side or taken from finished runs."""

    array_keys = stored_as("members", "input_scale", "input_shift")

    def __init__(self, plan: Blueprint) -> None:
        size = plan.config.ensemble.size
        self.members: nnx.List[Method] = nnx.List([DNN(plan) for _ in range(size)])
        # Finished runs each normalised with their own split's statistics; this converts to them.
        self.input_scale = Fixed(np.ones((size, plan.image_shape[-1]), np.float32))
        self.input_shift = Fixed(np.zeros((size, plan.image_shape[-1]), np.float32))
        first = self.members[0]
        self.frozen, self.feature_size = first.frozen, first.feature_size
        self.stage_names, self.stage_shapes = first.stage_names, first.stage_shapes

    def __call__(self, x: Maps) -> Outputs:
        """The stages and features are those of the first member."""
        scale, shift = self.input_scale.get_value(), self.input_shift.get_value()
        each = [
            member(x * along_channels(scale[index], x) + along_channels(shift[index], x))
            for index, member in enumerate(self.members)
        ]
        logits = scores.mixture(jnp.stack([outputs.logits for outputs in each]))
        return each[0]._replace(heads=[outputs.heads[0] for outputs in each], logits=logits)

    def heads(self) -> list[nnx.Module]:
        return [member.head for member in self.members]

    def feature_head(self) -> int:
        return 0

    def start_training(self, axis_name: str | None) -> None:
        for member in self.members:
            member.start_training(axis_name)

    def loss(self, x: Maps, labels: Labels) -> tuple[Array, list[Logits]]:
        """A sum, so that each member gets the gradient that it would get alone."""
        losses, logits = zip(*(member.loss(x, labels) for member in self.members), strict=True)
        return jnp.stack(losses).sum(), [heads[0] for heads in logits]

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        logits = jnp.stack([head.logits for head in outputs.heads])
        return super().scores(outputs) | {
            "energy": self.head_energy(outputs),
            "ensemble": scores.entropy(outputs.logits),
            "disagreement": scores.disagreement(logits),
        }
