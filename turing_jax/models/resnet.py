"""ResNets that return every block's output by name."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from turing_jax.models.convolution import Maps
from turing_jax.models.layers import ConvNorm, relu
from turing_jax.models.state import stored_as


class Layout(NamedTuple):
    blocks: tuple[int, ...]
    width: int
    bottleneck: bool
    stem_width: int = 0  # 0 is `width`


LAYOUTS = {
    "resnet14": Layout((2, 2, 2), 16, False),
    "resnet20": Layout((3, 3, 3), 16, False),
    "resnet18": Layout((2, 2, 2, 2), 64, False),
    "resnet34": Layout((3, 4, 6, 3), 64, False),
    "resnet50": Layout((3, 4, 6, 3), 64, True),
    "resnet101": Layout((3, 4, 23, 3), 64, True),
    "resnet152": Layout((3, 8, 36, 3), 64, True),
}


class Block(nnx.Module):
    """A residual block, less its last ReLU. A bottleneck has its stride on the 3x3 convolution."""

    array_keys = stored_as("layers", "shortcut")

    def __init__(
        self,
        input_shape: tuple[int, ...],
        width: int,
        stride: int,
        bottleneck: bool,
        bound: float | None,
        rng: np.random.Generator,
    ) -> None:
        if bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            plan = [(width, 3, stride), (width, 3, 1)]
        layers, shape = [], input_shape
        for channels, size, step in plan:
            layers.append(ConvNorm(shape, channels, size, step, bound, rng))
            shape = layers[-1].output_shape
        self.layers = nnx.List(layers)
        self.output_shape = shape
        self.shortcut: ConvNorm | None = nnx.data(
            None
            if shape == input_shape
            else ConvNorm(input_shape, shape[-1], 1, stride, bound, rng)
        )

    def __call__(self, x: Maps) -> Maps:
        y = self.layers[0](x)
        for layer in list(self.layers)[1:]:
            y = layer(relu(y))
        return y + (self.shortcut(x) if self.shortcut else x)


def max_pool(x: Maps) -> Maps:
    """3x3 at stride 2. Shifted maxima have a cheaper gradient than a windowed reduction."""
    _, height, width, _ = x.shape
    # Padding with zeros is exact, since the input has passed a ReLU.
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    top, middle, bottom = (x[:, i : i + height : 2] for i in range(3))
    x = jnp.maximum(jnp.maximum(top, middle), bottom)
    left, centre, right = (x[:, :, j : j + width : 2] for j in range(3))
    return jnp.maximum(jnp.maximum(left, centre), right)


class ResNet(nnx.Module):
    """Maps normalised images to `{"stem": ..., "block1": ..., ...}`."""

    array_keys = stored_as("stem", "blocks")

    def __init__(
        self,
        layout: Layout,
        input_shape: tuple[int, ...],
        rng: np.random.Generator,
        *,
        imagenet_stem: bool = False,
        stem_bound: float | None = None,
        block_bound: float | None = None,
        remat: bool = False,
        before_relu: bool = False,
    ) -> None:
        self.layout = tuple(layout.blocks)
        self.imagenet_stem = imagenet_stem
        self.remat, self.before_relu = remat, before_relu
        size, stride = (7, 2) if imagenet_stem else (3, 1)
        channels = layout.stem_width or layout.width
        self.stem = ConvNorm(input_shape, channels, size, stride, stem_bound, rng)
        shape: tuple[int, ...] = self.stem.output_shape
        if imagenet_stem:
            shape = (-(-shape[0] // 2), -(-shape[1] // 2), shape[2])
        blocks = []
        for stage, count in enumerate(layout.blocks):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                width = layout.width * 2**stage
                blocks.append(Block(shape, width, stride, layout.bottleneck, block_bound, rng))
                shape = blocks[-1].output_shape
        self.blocks = nnx.List(blocks)

    def stage(self, number: int, x: Maps) -> Maps:
        """The stem is 0, and takes the image. Each other takes the stage before it."""
        if number == 0:
            x = relu(self.stem(x))
            return max_pool(x) if self.imagenet_stem else x
        run = nnx.remat(Block.__call__) if self.remat else Block.__call__
        block = self.blocks[number - 1]
        return run(block, relu(x)) if self.before_relu else relu(run(block, x))

    def __call__(self, x: Maps) -> dict[str, Maps]:
        stages = {}
        for number in range(len(self.blocks) + 1):
            x = stages[f"block{number}" if number else "stem"] = self.stage(number, x)
        return stages

    def work(self) -> list[int]:
        """Each stage's multiply-adds for one image."""
        return [
            sum(math.prod(layer.output_shape[:2]) * layer.kernel.size for layer in _layers(stage))
            for stage in (self.stem, *self.blocks)
        ]

    def draw_kaiming(self, rng: np.random.Generator) -> None:
        """Draw each convolution anew: normal, with a variance of 2 / fan out."""
        for layer in _layers(self):
            rows, columns, _, outputs = shape = layer.kernel.get_value().shape
            spread = math.sqrt(2 / (rows * columns * outputs))
            layer.kernel.set_value(spread * rng.standard_normal(shape, np.float32))


def _layers(module: nnx.Module) -> list[ConvNorm]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, ConvNorm)]
