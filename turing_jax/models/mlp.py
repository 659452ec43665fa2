"""The three-layer perceptron of the paper's spiral experiment."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from turing_jax.models.convolution import Maps, convolve
from turing_jax.models.layers import SpectralBound, along_channels
from turing_jax.models.state import stored_as


class Layer(nnx.Module):
    """A dense layer and ReLU, held as a 1x1 convolution so that the spectral bound applies."""

    array_keys = stored_as("kernel", "bias", "spectral")

    def __init__(
        self, inputs: int, outputs: int, bound: float | None, rng: np.random.Generator
    ) -> None:
        weights = rng.normal(0, math.sqrt(2 / inputs), (1, 1, inputs, outputs))
        self.kernel = nnx.Param(weights.astype(np.float32))
        self.bias = nnx.Param((rng.uniform(-1, 1, outputs) / math.sqrt(inputs)).astype(np.float32))
        self.spectral: SpectralBound | None = nnx.data(
            SpectralBound((1, 1, inputs), 1, bound, rng) if bound else None
        )

    def __call__(self, x: Maps) -> Maps:
        kernel = jnp.asarray(self.kernel.get_value())
        kernel = self.spectral(kernel) if self.spectral else kernel
        x = convolve(x, kernel.astype(x.dtype), 1)
        return jax.nn.relu(x + along_channels(self.bias.get_value(), x))


class MLP(nnx.Module):
    """Maps flattened images to `{"stem": ..., "block1": ..., "block2": ...}`, each a 1x1 map."""

    array_keys = stored_as("stem", "blocks")

    def __init__(
        self,
        width: int,
        input_shape: tuple[int, ...],
        rng: np.random.Generator,
        *,
        stem_bound: float | None = None,
        block_bound: float | None = None,
    ) -> None:
        self.stem = Layer(math.prod(input_shape), width, stem_bound, rng)
        self.blocks = nnx.List([Layer(width, width, block_bound, rng) for _ in range(2)])

    def stage(self, number: int, x: Maps) -> Maps:
        """The stem is 0, and takes the image. Each other takes the stage before it."""
        layer = [self.stem, *self.blocks][number]
        return layer(x.reshape(x.shape[0], 1, 1, math.prod(x.shape[1:])))

    def __call__(self, x: Maps) -> dict[str, Maps]:
        stages = {}
        for number, name in enumerate(("stem", "block1", "block2")):
            x = stages[name] = self.stage(number, x)
        return stages

    def work(self) -> list[int]:
        """Each stage's multiply-adds for one image."""
        return [layer.kernel.size for layer in (self.stem, *self.blocks)]
