"""Where pretrained weights come from, at which revision, and what input they expect."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from turing_jax.errors import TuringError
from turing_jax.runtime.storage import read_json

Weights = dict[str, np.ndarray]
Moments = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation, in 0..1

_FILE = "model.safetensors"
_OF_TEXT = ("text_model.", "logit_")  # three quarters of SigLIP's file
# Each repository's commit, and the SHA-256 of its weights there.
PINS = {
    "facebook/dinov2-small": (
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "facebook/dinov2-base": (
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    ),
    "facebook/dinov2-large": (
        "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
        "399fba97a95f22c36834418bc69373364a99af3a1153da1c0fb31db567c92e23",
    ),
    "google/siglip2-base-patch16-224": (
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
    ),
    "google/vit-base-patch16-224": (
        "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        "1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
    ),
    "timm/resnet18.a1_in1k": (
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "timm/resnet34.a1_in1k": (
        "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
    ),
    "timm/resnet50.a1_in1k": (
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}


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


def stated_moments(name: str) -> Moments | None:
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
