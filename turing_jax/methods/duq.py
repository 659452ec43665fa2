"""DUQ (van Amersfoort et al. 2020): kernel distance to class centroids, and a gradient penalty."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.methods.base import Blueprint, Labels, Method, Outputs
from turing_jax.models.convolution import Maps
from turing_jax.models.gp import HeadOutput, Logits
from turing_jax.models.state import get_arrays, set_arrays, set_mode, stored_as
from turing_jax.posthoc.scores import energy


class CentroidHead(nnx.Module):
    """Logits are log K_c = -mean_j (W_c f - e_c)_j^2 / (2 length_scale^2)."""

    array_keys = stored_as("kernel", "counts", "sums")

    def __init__(self, inputs: int, plan: Blueprint) -> None:
        settings, rng = plan.config.duq, plan.rng
        shape = (plan.classes, settings.centroid_size)
        # Small enough that no kernel starts where its gradient has vanished.
        spread = np.float32(settings.length_scale / np.sqrt(inputs))
        self.kernel = nnx.Param(spread * rng.standard_normal((inputs, *shape), np.float32))
        self.counts = nnx.BatchStat(np.ones(plan.classes, np.float32))
        self.sums = nnx.BatchStat(0.05 * rng.standard_normal(shape, np.float32))
        self.length_scale = settings.length_scale
        self.momentum = settings.momentum

    def project(self, features: Array) -> Array:
        kernel = self.kernel.get_value()
        flat = jnp.matmul(features, kernel.reshape(len(kernel), -1), precision="highest")
        return flat.reshape(features.shape[0], *kernel.shape[1:])

    def __call__(self, features: Array) -> HeadOutput:
        centroids = self.sums.get_value() / self.counts.get_value()[:, None]
        distances = jnp.square(self.project(features) - centroids[None]).mean(-1)
        log_kernels = -distances / (2 * self.length_scale**2)
        return HeadOutput(log_kernels, log_kernels)

    def move_centroids(self, features: Array, labels: Labels, axis_name: str) -> None:
        members = jax.nn.one_hot(labels, len(self.counts.get_value()))
        sums = (members[:, :, None] * self.project(features)).sum(0)
        for average, new in ((self.counts, members.sum(0)), (self.sums, sums)):
            new = jax.lax.psum(new, axis_name)
            average.set_value(self.momentum * average.get_value() + (1 - self.momentum) * new)


def _log_complement(log_kernels: Logits) -> Logits:
    """log(1 - K)."""
    return jnp.log(-jnp.expm1(jnp.minimum(log_kernels, -1e-7)))


def binary_cross_entropy(log_kernels: Logits, labels: Labels) -> Array:
    """Computed from log K, so that a distant class keeps its gradient."""
    members = jax.nn.one_hot(labels, log_kernels.shape[-1])
    return -(members * log_kernels + (1 - members) * _log_complement(log_kernels)).mean()


class DUQ(Method):
    head: CentroidHead

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        self.head = CentroidHead(self.feature_size, plan)
        self.penalty = plan.config.duq.penalty
        self.log_odds = plan.config.duq.log_odds

    def loss(self, x: Maps, labels: Labels) -> tuple[Array, list[Logits]]:
        def total_kernel(x: Maps) -> tuple[Array, tuple[Logits, dict[str, Array]]]:
            # Running statistics cannot change across a transformation, so a copy carries them.
            model = nnx.clone(self)
            log_kernels = model(x).logits
            return jnp.exp(log_kernels).sum(), (log_kernels, get_arrays(model))

        gradient, (log_kernels, arrays) = jax.grad(total_kernel, has_aux=True)(x)
        set_arrays(self, arrays)
        slope = jnp.sqrt(jnp.square(gradient).sum((1, 2, 3)) + 1e-12)
        penalty = self.penalty * jnp.square(slope - 1).mean()
        return binary_cross_entropy(log_kernels, labels) + penalty, [log_kernels]

    def after_step(self, x: Maps, labels: Labels, axis_name: str) -> None:
        set_mode(self, training=False)
        self.head.move_centroids(self.embed(x)[1], labels, axis_name)

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        own = {"energy": self.head_energy(outputs), "duq": -jnp.exp(outputs.logits.max(-1))}
        return super().scores(outputs) | own

    def as_odds(self, logits: Logits) -> Logits:
        """log K / (1 - K). Kernels are trained as probabilities, so their sum stays near 1."""
        return logits - _log_complement(logits) if self.log_odds else logits

    def head_energy(self, outputs: Outputs) -> Array:
        return energy(self.as_odds(outputs.logits))
