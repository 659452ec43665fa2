"""Published weights, loaded into our networks: timm's ResNets, and transformers' ViTs."""

import math
import re
from collections.abc import Iterator

import numpy as np
from flax import nnx

from turing_jax.errors import TuringError
from turing_jax.models.layers import ConvNorm, Linear
from turing_jax.models.resnet import ResNet
from turing_jax.models.vit import AttentionPool, LayerNorm, ViT
from turing_jax.models.weight_files import Weights


def _misfit(key: str) -> TuringError:
    return TuringError(f"model.pretrained does not fit model.backbone, at {key}")


def put(target: nnx.Variable, value: np.ndarray, key: str) -> None:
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
        put(target, value.transpose(2, 3, 1, 0) if value.ndim == 4 else value, key)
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


# From SigLIP's names, and from the first ViT's, to DINOv2's.
_RENAMED = {
    r"^(vit|dinov2|vision_model)\.": "",
    r"patch_embedding\.": "patch_embeddings.projection.",
    r"position_embedding\.weight": "position_embeddings",
    r"post_layernorm": "layernorm",
    r"\.layers\.": ".layer.",
    r"layer_norm1|layernorm_before": "norm1",
    r"layer_norm2|layernorm_after": "norm2",
    r"self_attn\.q_proj": "attention.attention.query",
    r"self_attn\.k_proj": "attention.attention.key",
    r"self_attn\.v_proj": "attention.attention.value",
    r"self_attn\.out_proj": "attention.output.dense",
    r"intermediate\.dense": "mlp.fc1",
    r"(?<=\d\.)output\.dense": "mlp.fc2",
}


class _Unused:
    """A ViT's published arrays, each of which is taken once."""

    def __init__(self, weights: Weights) -> None:
        self.left = dict(weights)
        for old, new in _RENAMED.items():
            self.left = {re.sub(old, new, key): value for key, value in self.left.items()}

    def take(self, key: str) -> np.ndarray:
        if key not in self.left:
            raise _misfit(key)
        return self.left.pop(key)

    def copy(self, layer: Linear | LayerNorm, *names: str, scale: str = "") -> None:
        weight, bias = (
            np.concatenate([self.take(f"{name}.{part}") for name in names])
            for part in ("weight", "bias")
        )
        if weight.ndim == 4:
            weight = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
        factor = self.left.pop(scale, 1)
        put(layer.kernel if isinstance(layer, Linear) else layer.gain, weight.T * factor, names[0])
        put(layer.bias, bias * factor, names[0])


def _load_pool(pool: AttentionPool, unused: _Unused) -> None:
    """There is one query, so it is multiplied into the keys' kernel. Their bias cancels."""
    kernels, biases = (
        np.split(unused.take(f"head.attention.in_proj_{part}"), 3) for part in ("weight", "bias")
    )
    query = kernels[0] @ unused.take("head.probe").ravel() + biases[0]
    heads, width = pool.queries.shape
    folded = (query[:, None] * kernels[1]).reshape(heads, -1, len(query)).sum(1)
    put(pool.queries, folded / math.sqrt(width / heads), "head.probe")
    put(pool.values.kernel, kernels[2].T, "head.attention")
    put(pool.values.bias, biases[2], "head.attention")
    unused.copy(pool.mix, "head.attention.out_proj")
    unused.copy(pool.norm, "head.layernorm")
    unused.copy(pool.widen, "head.mlp.fc1")
    unused.copy(pool.narrow, "head.mlp.fc2")


def load_vit(network: ViT, weights: Weights) -> None:
    """The positions are interpolated to the network's grid."""
    unused = _Unused(weights)
    unused.copy(network.stem, "embeddings.patch_embeddings.projection")
    unused.copy(network.norm, "layernorm")
    for index, block in enumerate(network.blocks):
        at = f"encoder.layer.{index}."
        unused.copy(block.before, f"{at}norm1")
        unused.copy(
            block.attend, *(f"{at}attention.attention.{n}" for n in ("query", "key", "value"))
        )
        unused.copy(block.mix, f"{at}attention.output.dense", scale=f"{at}layer_scale1.lambda1")
        unused.copy(block.after, f"{at}norm2")
        unused.copy(block.widen, f"{at}mlp.fc1")
        unused.copy(block.narrow, f"{at}mlp.fc2", scale=f"{at}layer_scale2.lambda1")

    stored = unused.take("embeddings.position_embeddings")
    if network.pool:
        _load_pool(network.pool, unused)
        first = stored[:0]
    else:
        first, stored = unused.take("embeddings.cls_token")[0] + stored[0, :1], stored[0, 1:]
    side = math.isqrt(len(stored))
    down, across = (_bicubic(side, new) for new in network.grid)
    grid = across @ np.tensordot(down, stored.reshape(side, side, -1), 1)
    positions = np.concatenate([first, grid.reshape(-1, grid.shape[-1])])[None]
    put(network.positions, positions, "embeddings.position_embeddings")
    ignored = ("classifier.", "pooler.", "embeddings.mask_token")
    if odd := [key for key in unused.left if not key.startswith(ignored)]:
        raise _misfit(min(odd))
