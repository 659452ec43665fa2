"""ImageNet weights in timm's and torchvision's naming, loaded into our ResNet."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load_file

from turing_jax.errors import TuringError
from turing_jax.models.layers import ConvNorm
from turing_jax.models.resnet import ResNet


def read_weights(name: str) -> dict[str, np.ndarray]:
    """Read a local safetensors file, or `model.safetensors` of a Hugging Face repository."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "model.safetensors"
    elif not path.exists() and path.suffix != ".safetensors":
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(name, "model.safetensors"))
        except Exception as error:  # The hub's errors come from several libraries.
            raise TuringError(
                f"could not fetch {name} from Hugging Face ({type(error).__name__}); download its "
                "model.safetensors yourself and give that file as model.pretrained"
            ) from error
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise TuringError(f"model.pretrained: cannot read {path}: {error}") from error


def _named_layers(network: ResNet) -> Iterator[tuple[ConvNorm, str, str]]:
    yield network.stem, "conv1", "bn1"
    names = [f"layer{s}.{i}" for s, count in enumerate(network.layout, 1) for i in range(count)]
    for name, block in zip(names, network.blocks, strict=True):
        for number, layer in enumerate(block.layers, 1):
            yield layer, f"{name}.conv{number}", f"{name}.bn{number}"
        if block.shortcut:
            yield block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1"


def load_pretrained(network: ResNet, weights: dict[str, np.ndarray]) -> None:
    unused = {key for key in weights if not key.startswith("fc.") and "num_batches" not in key}

    def copy(key: str, target: nnx.Variable) -> None:
        value = weights.get(key, np.empty(0))
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
        if value.shape != target.shape:
            raise TuringError(f"model.pretrained does not fit model.backbone, at {key}")
        target.set_value(np.ascontiguousarray(value, np.float32))
        unused.remove(key)

    for layer, convolution, norm in _named_layers(network):
        assert layer.norm is not None
        copy(f"{convolution}.weight", layer.kernel)
        copy(f"{norm}.weight", layer.norm.gain)
        copy(f"{norm}.bias", layer.norm.bias)
        copy(f"{norm}.running_mean", layer.norm.mean)
        copy(f"{norm}.running_var", layer.norm.variance)
    if unused:
        raise TuringError(f"model.pretrained does not fit model.backbone, at {min(unused)}")
