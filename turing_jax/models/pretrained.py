"""Published weights, loaded into our networks: timm's ResNets, and transformers' ViTs."""

import math
import re
from collections.abc import Iterator

import numpy as np
from flax import nnx

from turing_jax.errors import TuringError
from turing_jax.models.layers import ConvNorm, Linear
from turing_jax.models.resnet import ResNet
from turing_jax.models.vit import LayerNorm, ViT
from turing_jax.models.weight_files import Weights


def _misfit(key: str) -> TuringError:
    return TuringError(f"model.pretrained does not fit model.backbone, at {key}")


def _put(target: nnx.Variable, value: np.ndarray, key: str) -> None:
    if value.shape != target.shape:
        raise _misfit(key)
    target.set_value(np.ascontiguousarray(value, np.float32))


def _named_layers(network: ResNet) -> Iterator[tuple[ConvNorm, str, str]]:
    yield network.stem, "conv1", "bn1"
    names = [f"layer{s}.{i}" for s, count in enumerate(network.layout, 1) for i in range(count)]
    for name, block in zip(names, network.blocks, strict=True):
        for number, layer in enumerate(block.layers, 1):
            yield layer, f"{name}.conv{number}", f"{name}.bn{number}"
        if block.shortcut:
            yield block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1"


def load_pretrained(network: ResNet, weights: Weights) -> None:
    unused = {key for key in weights if not key.startswith("fc.") and "num_batches" not in key}

    def copy(key: str, target: nnx.Variable) -> None:
        value = weights.get(key, np.empty(0))
        _put(target, value.transpose(2, 3, 1, 0) if value.ndim == 4 else value, key)
        unused.remove(key)

    for layer, convolution, norm in _named_layers(network):
        assert layer.norm is not None
        copy(f"{convolution}.weight", layer.kernel)
        copy(f"{norm}.weight", layer.norm.gain)
        copy(f"{norm}.bias", layer.norm.bias)
        copy(f"{norm}.running_mean", layer.norm.mean)
        copy(f"{norm}.running_var", layer.norm.variance)
    if unused:
        raise _misfit(min(unused))


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's bicubic interpolation as a matrix. Pillow's and JAX's have another kernel."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = abs(taps - centres[:, None]), -0.75
    shares = np.where(x <= 1, ((a + 2) * x - a - 3) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), shares)
    return matrix


def load_vit(network: ViT, weights: Weights) -> None:
    """The positions are interpolated to the network's grid."""
    left = {re.sub(r"^(vit|dinov2)\.", "", key): value for key, value in weights.items()}

    def take(key: str) -> np.ndarray:
        if key not in left:
            raise _misfit(key)
        return left.pop(key)

    def copy(layer: Linear | LayerNorm, *names: str, scale: str = "") -> None:
        weight, bias = (
            np.concatenate([take(f"{name}.{part}") for name in names])
            for part in ("weight", "bias")
        )
        if weight.ndim == 4:
            weight = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
        factor = left.pop(scale, 1)
        _put(layer.kernel if isinstance(layer, Linear) else layer.gain, weight.T * factor, names[0])
        _put(layer.bias, bias * factor, names[0])

    copy(network.stem, "embeddings.patch_embeddings.projection")
    copy(network.norm, "layernorm")
    for index, block in enumerate(network.blocks):
        at = f"encoder.layer.{index}."
        dino = f"{at}norm1.weight" in left
        copy(block.before, at + ("norm1" if dino else "layernorm_before"))
        copy(block.attend, *(f"{at}attention.attention.{n}" for n in ("query", "key", "value")))
        copy(block.mix, f"{at}attention.output.dense", scale=f"{at}layer_scale1.lambda1")
        copy(block.after, at + ("norm2" if dino else "layernorm_after"))
        copy(block.widen, at + ("mlp.fc1" if dino else "intermediate.dense"))
        narrow = at + ("mlp.fc2" if dino else "output.dense")
        copy(block.narrow, narrow, scale=f"{at}layer_scale2.lambda1")

    stored = take("embeddings.position_embeddings")[0]
    side = math.isqrt(len(stored) - 1)
    down, across = (_bicubic(side, new) for new in network.grid)
    grid = across @ np.tensordot(down, stored[1:].reshape(side, side, -1), 1)
    first = take("embeddings.cls_token")[0] + stored[:1]
    positions = np.concatenate([first, grid.reshape(-1, grid.shape[-1])])[None]
    _put(network.positions, positions, "embeddings.position_embeddings")
    ignored = ("classifier.", "pooler.", "embeddings.mask_token")
    if unused := [key for key in left if not key.startswith(ignored)]:
        raise _misfit(min(unused))
