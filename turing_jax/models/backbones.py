"""The table of backbones, and checks on a user's own. Nothing else tells networks apart."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Float

from turing_jax.config import Config, numbers
from turing_jax.errors import TuringError, suggestion
from turing_jax.models import resnet, vit
from turing_jax.models.convolution import Maps
from turing_jax.models.mlp import MLP
from turing_jax.models.state import get_arrays, set_mode, with_arrays
from turing_jax.models.weights import (
    PINS,
    Normalisation,
    Weights,
    beside,
    load_pretrained,
    load_vit,
    read_weights,
    stated_moments,
)

Shape = tuple[int, ...]
Bounds = dict[str, float | None]  # the spectral bounds of the stem and of the blocks


def pool_map(stage: Maps) -> Float[Array, "batch 1 channels"]:
    return stage.mean((1, 2), dtype=jnp.float32)[:, None]


def _pool_activated(stage: Maps) -> Float[Array, "batch 1 channels"]:
    """With model.before_relu, a ResNet's stages have yet to pass their ReLU."""
    return pool_map(jnp.maximum(stage, 0))


@dataclass(frozen=True)
class Backbone:
    """`build` returns a module that maps normalised images to its stages, shallow to deep."""

    build: Callable[[Config, Shape, np.random.Generator, Bounds], nnx.Module] | None
    pool: Callable[[Maps], Float[Array, "batch parts channels"]] = pool_map
    pool_of_its_head: Callable[[Maps], Array] | None = None  # if a published classifier's differs
    build_blank: Callable[..., nnx.Module] | None = None  # quicker, since it draws no weights
    spatial: bool = True  # whether an exit may pool a stage in windows
    patch: int = 1  # the images' sides must be multiples of it
    boundable: bool = True  # whether it takes spectral bounds
    stepwise: bool = False  # whether its module has `stage` and `work`, and so can stop early
    load: Callable[[Any, Weights], None] | None = None
    stem: str = ""  # the model.stem that its published weights need
    repository: str = ""  # its usual weights, for model.pretrained=auto
    # What its published weights were trained to take.
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    publishers_agree: bool = True  # whether other weights for it are known to take the same
    # From model.width to the values that a config.json beside its weights may state.
    settings: Callable[[int], dict[str, tuple[Any, ...]]] = lambda _: {}


def _resnet(
    layout: resnet.Layout, model: Config, shape: Shape, rng: np.random.Generator, bounds: Bounds
) -> nnx.Module:
    layout = layout._replace(width=model.width or layout.width, stem_width=model.stem_width)
    options = {"remat": model.remat, "before_relu": model.before_relu, **bounds}
    network = resnet.ResNet(layout, shape, rng, imagenet_stem=model.stem == "imagenet", **options)
    if model.init == "kaiming":
        network.draw_kaiming(rng)
    return network


def _timms_names(name: str, _width: int) -> dict[str, tuple[Any, ...]]:
    return {"architecture": (name, *(f"{trainer}_{name}" for trainer in ("tv", "ssl", "swsl")))}


def _mlp(model: Config, shape: Shape, rng: np.random.Generator, bounds: Bounds) -> nnx.Module:
    return MLP(model.width or 128, shape, rng, **bounds)


def _transformer(layout: vit.Layout, repository: str, **normalisation: Any) -> Backbone:
    def build(model: Config, shape: Shape, rng: Any, _: Bounds, blank: bool = False) -> nnx.Module:
        own = layout._replace(width=model.width or layout.width)
        return vit.ViT(own, shape, rng, model.remat, blank)

    def settings(width: int) -> dict[str, tuple[Any, ...]]:
        heads = max(1, (width or layout.width) // vit.HEAD_WIDTH)
        activation = "gelu_pytorch_tanh" if layout.tanh_gelu else "gelu"
        return {"num_attention_heads": (heads,), "hidden_act": (activation,)}

    return Backbone(
        build,
        vit.pool_tokens if layout.class_token else vit.pool_mean_first,
        vit.class_token,
        build_blank=partial(build, blank=True),
        spatial=False,
        patch=layout.patch,
        boundable=False,
        load=load_vit,
        repository=repository,
        settings=settings,
        **normalisation,
    )


BACKBONES: dict[str, Backbone] = {
    **{
        name: Backbone(
            partial(_resnet, layout),
            _pool_activated,
            stepwise=True,
            load=load_pretrained,
            stem="imagenet",
            repository=f"timm/{name}.a1_in1k" if layout.width == 64 else "",
            settings=partial(_timms_names, name),
        )
        for name, layout in resnet.LAYOUTS.items()
    },
    "dinov2_small": _transformer(vit.Layout(384, 12, 14, 1e-6), "facebook/dinov2-small"),
    "dinov2_base": _transformer(vit.Layout(768, 12, 14, 1e-6), "facebook/dinov2-base"),
    "dinov2_large": _transformer(vit.Layout(1024, 24, 14, 1e-6), "facebook/dinov2-large"),
    "vit_b16": _transformer(
        vit.Layout(768, 12, 16, 1e-12),
        "google/vit-base-patch16-224",
        mean=(0.5,) * 3,
        std=(0.5,) * 3,
        publishers_agree=False,  # DINO's and MAE's take ImageNet's
    ),
    "siglip2_base": _transformer(
        vit.Layout(768, 12, 16, 1e-6, tanh_gelu=True, class_token=False),
        "google/siglip2-base-patch16-224",
        mean=(0.5,) * 3,
        std=(0.5,) * 3,
    ),
    "mlp": Backbone(_mlp, stepwise=True),
    "custom": Backbone(None, boundable=False),
}


def backbone_of(config: Config) -> Backbone:
    model = config.model
    if model.backbone not in BACKBONES:
        raise TuringError(
            f"model.backbone must be one of {', '.join(BACKBONES)}, not {model.backbone!r}"
            + suggestion(model.backbone, list(BACKBONES))
        )
    return BACKBONES[model.backbone]


def check_backbone(config: Config) -> None:
    """Refuse settings that the config's row cannot follow."""
    model, row = config.model, backbone_of(config)
    if model.pretrained and not (row.repository if model.pretrained == "auto" else row.load):
        raise TuringError(f"model.pretrained: {model.backbone} has no published weights")
    if model.pretrained and row.stem not in ("", model.stem):
        raise TuringError(f"model.pretrained needs model.stem={row.stem}")
    if (model.freeze or not row.boundable) and model.spectral_norm in ("first", "all"):
        kind = "frozen" if model.freeze else model.backbone
        raise TuringError(f"model.spectral_norm must be none with a {kind} backbone")


def weights_name(config: Config) -> str:
    """The file or repository of the pretrained weights; empty if there are none."""
    name = config.model.pretrained
    return backbone_of(config).repository if name == "auto" else name


def moments_of(config: Config, sha256: str) -> Normalisation:
    """What the pretrained weights expect, whose file has this checksum."""
    row, name = backbone_of(config), weights_name(config)
    if config.model.mean:
        return tuple(numbers(config, "model.mean")), tuple(numbers(config, "model.std"))
    if any(sha256 == known for _, known in PINS.values()):
        return row.mean, row.std
    if not (stated := stated_moments(name)) and not row.publishers_agree:
        raise TuringError(
            f"it is not known how {name} expects its input; put its preprocessor_config.json "
            "beside it, or set model.mean and model.std, each as R,G,B from 0 to 1"
        )
    return stated or (row.mean, row.std)


def _check_stated(config: Config) -> None:
    """Another network's weights can have the very same shapes, as resnetblur50's have."""
    name = weights_name(config)
    stated = {} if name in PINS else beside(name, "config.json")
    stated |= stated.get("vision_config", {})
    for key, ours in backbone_of(config).settings(config.model.width).items():
        if stated.get(key, ours[0]) not in ours:
            raise TuringError(
                f"the config.json of {name} states {key}={stated[key]}, and "
                f"model.backbone={config.model.backbone} has {ours[0]}"
            )


def load_weights(config: Config, backbones: list[nnx.Module]) -> None:
    """Give each the pretrained weights, if the config names any."""
    if config.model.pretrained and (load := backbone_of(config).load):
        _check_stated(config)
        weights = read_weights(weights_name(config))
        for backbone in backbones:
            load(backbone, weights)


def build_backbone(
    config: Config,
    shape: Shape,
    rng: np.random.Generator,
    default_spectral_norm: str = "none",
    own: nnx.Module | None = None,
    blank: bool = False,
) -> nnx.Module:
    """With `blank`, its weights are about to be read, and so may be anything."""
    model, row = config.model, backbone_of(config)
    reach = default_spectral_norm if model.spectral_norm == "auto" else model.spectral_norm
    # A bound would rescale the weights that the user asked to keep.
    reach = reach if row.boundable and not model.freeze else "none"
    if row.build:
        bounds = {
            "stem_bound": model.spectral_bound if reach != "none" else None,
            "block_bound": model.spectral_bound if reach == "all" else None,
        }
        build = row.build_blank if blank and row.build_blank else row.build
        return build(model, shape, rng, bounds)
    if own is None:
        raise TuringError("model.backbone=custom needs your module, passed as backbone=")
    return nnx.clone(own)


def _stages(backbone: nnx.Module, arrays: dict[str, Any], x: Any) -> OrderedDict[str, jax.Array]:
    copy = with_arrays(backbone, arrays)
    set_mode(copy, training=False)
    return OrderedDict(copy(x))


def check_order(backbone: nnx.Module, shape: tuple[int, ...]) -> None:
    """Refuse stages that a transformation has sorted by name, and so put out of order."""
    traced, shapes = jax.make_jaxpr(lambda *inputs: _stages(backbone, *inputs), return_shape=True)(
        get_arrays(backbone), jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    )
    names = list(shapes)
    if names != sorted(names):
        return
    weights = [
        set(np.flatnonzero(dce_jaxpr(traced.jaxpr, [name == other for other in names])[1]))
        for name in names
    ]
    for index in range(1, len(names)):
        if weights[index] < weights[index - 1]:
            raise TuringError(
                f"the backbone returns {names[index]} after the deeper {names[index - 1]}. Under "
                "jit a dict is sorted by name: return a collections.OrderedDict, shallow to deep"
            )


def probe(backbone: nnx.Module, shape: tuple[int, ...]) -> tuple[float, ...]:
    """A few numbers that change with the module's code, and not with its weights."""
    rng = np.random.default_rng(0)

    def stand_in(like: Any) -> Any:
        if not jnp.issubdtype(jnp.result_type(like), jnp.floating):
            return like
        if np.ndim(like) < 2:  # it may be a variance
            return rng.uniform(0.2, 1, np.shape(like)).astype(np.float32)
        values = rng.uniform(-2, 2, like.shape) / math.sqrt(math.prod(like.shape[:-1]))
        return values.astype(np.float32)

    arrays = {name: stand_in(like) for name, like in sorted(get_arrays(backbone).items())}
    x = rng.uniform(-2, 2, (2, *shape)).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        stages = jax.jit(lambda *inputs: _stages(backbone, *inputs))(arrays, x)
    numbers = []
    for stage in stages.values():
        flat = np.nan_to_num(np.asarray(stage, np.float64).ravel())
        size = math.sqrt(np.square(flat).mean()) + 1e-30
        signs = rng.uniform(-1, 1, (4, len(flat))) / math.sqrt(len(flat))
        numbers += [math.log(size), *(signs @ flat / size).tolist()]
    return tuple(numbers)


def check_probe(stored: Any, found: Any, where: object) -> None:
    """Nothing can be checked against a format that stored no probe."""
    if stored and not (len(stored) == len(found) and np.allclose(stored, found, atol=0.01)):
        raise TuringError(
            f"this backbone computes something other than the one that {where} was trained with"
        )
