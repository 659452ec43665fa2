"""Published weights: where they come from, what they expect, and loading them into our networks."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open

from turing_jax.errors import TuringError
from turing_jax.models.layers import ConvNorm, Linear
from turing_jax.models.resnet import ResNet
from turing_jax.models.vit import AttentionPool, LayerNorm, ViT
from turing_jax.runtime.storage import packaged_table, read_json

Weights = dict[str, np.ndarray]
# Each channel's mean and deviation, in 0..1.
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

_FILE = "model.safetensors"
_OF_TEXT = ("text_model.", "logit_")  # three quarters of SigLIP's file
# Each repository's commit, and the SHA-256 of its weights there.
PINS = {
    row["repository"]: (row["commit"], row["sha256"])
    for row in packaged_table(__package__, "pinned_weights.csv")
}

_HEADS = ("fc", "classifier")  # timm's name, and transformers'
_NAMES_OF_IMAGENET = "google/vit-base-patch16-224"  # timm's repositories have none
_PILLOWS_FILTERS = {2: "bilinear", 3: "bicubic"}


def _is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or name.endswith(".safetensors")


def _fetched(repository: str, revision: str | None, file: str) -> Path | None:
    """None if the repository has no such file. What is cached needs no network."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if (cached := try_to_load_from_cache(repository, file, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The hub's errors come from several libraries.
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not offline:
            return None
        raise TuringError(
            f"could not fetch {repository} from Hugging Face ({type(error).__name__}); download "
            f"its {file} yourself from https://huggingface.co/{repository}, put it in this "
            f"folder, and add --config.model.pretrained={_FILE}"
        ) from error


def find_weights(name: str) -> Path:
    """Return a local safetensors file, or that of REPOSITORY or REPOSITORY@REVISION on the hub."""
    if _is_local(name):
        path = Path(name).expanduser()
        path = path / _FILE if path.is_dir() else path
        if not path.is_file():
            raise TuringError(f"model.pretrained: {path} does not exist")
        return path
    repository, _, revision = name.partition("@")
    if not (found := _fetched(repository, revision or PINS.get(repository, [None])[0], _FILE)):
        raise TuringError(f"model.pretrained: {name} has no {_FILE}")
    return found


def revision_of(name: str) -> str:
    """The commit, after which the hub's cache names its folder; empty for a local file."""
    return "" if _is_local(name) else find_weights(name).parent.name


def read_weights(name: str, prefixes: tuple[str, ...] = ("",)) -> Weights:
    path = find_weights(name)
    try:
        with safe_open(path, "numpy") as file:
            wanted = [key for key in file.keys() if key.startswith(prefixes)]  # noqa: SIM118
            return {key: file.get_tensor(key) for key in wanted if not key.startswith(_OF_TEXT)}
    except (SafetensorError, OSError, TypeError) as error:
        raise TuringError(f"model.pretrained: cannot read {path}: {error}") from error


def beside(name: str, file: str) -> dict[str, Any]:
    if _is_local(name):
        path: Path | None = find_weights(name).parent / file
    else:
        repository, _, revision = name.partition("@")
        path = _fetched(repository, revision or revision_of(name), file)
    return read_json(path) if path and path.is_file() else {}


def stated_moments(name: str) -> Normalisation | None:
    """From timm's config.json or transformers' preprocessor_config.json, beside the weights."""
    if config := beside(name, "config.json").get("pretrained_cfg"):
        stated = config.get("mean"), config.get("std")
    else:
        config = beside(name, "preprocessor_config.json")
        normalises = config.get("do_normalize", True)
        stated = (config.get("image_mean"), config.get("image_std")) if normalises else (0, 1)
    if None in stated:
        return None
    mean, std = (tuple(np.resize(np.float64(each), 3).tolist()) for each in stated)
    return mean, std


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
    kernels = np.split(unused.take("head.attention.in_proj_weight"), 3)
    biases = np.split(unused.take("head.attention.in_proj_bias"), 3)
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
        parts = (f"{at}attention.attention.{name}" for name in ("query", "key", "value"))
        unused.copy(block.attend, *parts)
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


def _last_layer(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Its kernel, as (features, classes), and its bias."""
    weights = read_weights(name, _HEADS)
    for head in _HEADS:
        if f"{head}.weight" in weights:
            return weights[f"{head}.weight"].T, weights[f"{head}.bias"]
    raise TuringError(
        "these weights have no classifier; --config=photos fits one on a backbone alone"
    )


def load_head(layer: Linear, name: str) -> None:
    kernel, bias = _last_layer(name)
    put(layer.kernel, kernel, "the classifier")
    put(layer.bias, bias, "the classifier")


def published_classes(name: str) -> list[Any]:
    """Numbers, if it has none. A name that it has twice gets its number too."""
    count, config = len(_last_layer(name)[1]), beside(name, "config.json")
    tag = config.get("pretrained_cfg", {}).get("tag", "")
    if name.startswith("timm/") and tag.endswith("in1k") and count == 1000:
        config = beside(f"{_NAMES_OF_IMAGENET}@{PINS[_NAMES_OF_IMAGENET][0]}", "config.json")
    by_number = config.get("id2label", {})
    names = config.get("label_names") or [by_number.get(str(at)) for at in range(count)]
    if len(names) != count or None in names or names[0] == "LABEL_0":
        return list(range(count))
    times = Counter(names)
    return [f"{each} ({at})" if times[each] > 1 else str(each) for at, each in enumerate(names)]


def published_resizing(name: str) -> dict[str, Any]:
    """The fields of `Preprocessing`, from timm's config.json or transformers' own file."""
    timm = beside(name, "config.json").get("pretrained_cfg", {})
    other = {} if timm else beside(name, "preprocessor_config.json")
    if "input_size" in timm and timm.get("crop_mode", "center") == "center":
        size, resize = timm["input_size"][1:], timm.get("interpolation", "bicubic")
        framing, short_side = "crop", math.floor(size[0] / timm.get("crop_pct", 0.875))
    else:
        framing, short_side = "stretch", 0
        size = None if other.get("do_center_crop") else other.get("size")
        size = [size.get("height"), size.get("width")] if isinstance(size, dict) else [size] * 2
        resize = _PILLOWS_FILTERS.get(other.get("resample", 2))
    if not size[0] or size[0] != size[1] or resize not in _PILLOWS_FILTERS.values():
        raise TuringError(
            f"it is not known how {name} resizes pictures; put timm's config.json or a ViT's "
            "preprocessor_config.json beside it, or set data.image_size to resize them our way"
        )
    fields = {"shape": (*size, 3), "resize": resize, "framing": framing}
    return fields | {"short_side": short_side, "in_full": True}
