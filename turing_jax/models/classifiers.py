"""What a published classifier says of itself: its last layer, its classes and its resizing."""

import math
from collections import Counter
from typing import Any

import numpy as np

from turing_jax.errors import TuringError
from turing_jax.models.layers import Linear
from turing_jax.models.pretrained import put
from turing_jax.models.weight_files import PINS, beside, read_weights

_HEADS = ("fc", "classifier")  # timm's name, and transformers'
_NAMES_OF_IMAGENET = "google/vit-base-patch16-224"  # timm's repositories have none
_PILLOWS_FILTERS = {2: "bilinear", 3: "bicubic"}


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


def class_names(name: str) -> list[Any]:
    """Numbers, if it has none. A name that it has twice gets its number too."""
    count, config = len(_last_layer(name)[1]), beside(name, "config.json")
    if (
        count == 1000
        and config.get("pretrained_cfg", {}).get("tag", "").endswith("in1k")
        and name.startswith("timm/")
    ):
        config = beside(f"{_NAMES_OF_IMAGENET}@{PINS[_NAMES_OF_IMAGENET][0]}", "config.json")
    by_number = config.get("id2label", {})
    names = config.get("label_names") or [by_number.get(str(at)) for at in range(count)]
    if len(names) != count or None in names or names[0] == "LABEL_0":
        return list(range(count))
    times = Counter(names)
    return [f"{each} ({at})" if times[each] > 1 else str(each) for at, each in enumerate(names)]


def resizing(name: str) -> dict[str, Any]:
    """The fields of `Preprocessing`, from timm's config.json or transformers' own file."""
    timm = beside(name, "config.json").get("pretrained_cfg", {})
    other = {} if timm else beside(name, "preprocessor_config.json")
    if "input_size" in timm and timm.get("crop_mode", "center") == "center":
        size, resize = timm["input_size"][1:], timm.get("interpolation", "bicubic")
        framing = {
            "framing": "crop",
            "short_side": math.floor(size[0] / timm.get("crop_pct", 0.875)),
        }
    else:
        size, framing = (
            None if other.get("do_center_crop") else other.get("size"),
            {"framing": "stretch"},
        )
        size = [size.get("height"), size.get("width")] if isinstance(size, dict) else [size] * 2
        resize = _PILLOWS_FILTERS.get(other.get("resample", 2))
    if not size[0] or size[0] != size[1] or resize not in _PILLOWS_FILTERS.values():
        raise TuringError(
            f"it is not known how {name} resizes pictures; put timm's config.json or a ViT's "
            "preprocessor_config.json beside it, or set data.image_size to resize them our way"
        )
    return {"shape": (*size, 3), "resize": resize, "in_full": True, **framing}
