"""What every method is: a backbone, heads on it, a loss and scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from turing_jax.config import Config
from turing_jax.errors import TuringError
from turing_jax.models.backbones import Backbone, backbone_of, build_backbone
from turing_jax.models.convolution import Maps
from turing_jax.models.gp import GaussianProcess, HeadOutput, Logits
from turing_jax.models.state import set_mode, stored_as
from turing_jax.posthoc import scores
from turing_jax.runtime.devices import in_bfloat16, on_cpu

Labels = Int[Array, " batch"]


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build a method's network."""

    config: Config
    image_shape: tuple[int, ...]
    classes: int
    rng: np.random.Generator
    backbone: nnx.Module | None = None  # the user's own

    def gp(self, inputs: int, **changes: int) -> GaussianProcess:
        settings = self.config.gp.to_dict() | changes
        return GaussianProcess(inputs, self.classes, self.rng, **settings)


class Outputs(NamedTuple):
    """One forward pass."""

    stages: dict[str, Maps]
    features: Float[Array, "batch features"]
    heads: list[HeadOutput]  # from shallow to deep
    logits: Logits  # the prediction


def cross_entropy(logits: Logits, labels: Labels) -> Array:
    chosen = jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)
    return -chosen.sum(-1).mean()


def as_map(x: Array) -> Maps:
    """Let a backbone return vectors and token sequences as well as maps."""
    return x.reshape(x.shape[0], *[1] * (4 - x.ndim), *x.shape[1:])


def stage_shapes(backbone: nnx.Module, image_shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Read off a traced pass, so that any module can be a backbone."""
    shapes: dict[str, tuple[int, ...]] = {}

    def record(x: Maps) -> None:
        probe = nnx.clone(backbone)
        set_mode(probe, training=False)
        stages = probe(x)
        if not isinstance(stages, dict) or len(stages) < 2:
            raise TuringError("a backbone must return a dict of two or more stages, in order")
        shapes.update({name: as_map(stage).shape[1:] for name, stage in stages.items()})

    jax.eval_shape(record, jax.ShapeDtypeStruct((1, *image_shape), jnp.float32))
    return shapes


class Method(nnx.Module):
    """A subclass adds `self.head`, and overrides what else differs from a plain classifier."""

    array_keys = stored_as("backbone", "head")
    default_spectral_norm = "none"
    head: nnx.Module

    def __init__(self, plan: Blueprint) -> None:
        self.backbone: Any = build_backbone(
            plan.config, plan.image_shape, plan.rng, self.default_spectral_norm, plan.backbone
        )
        self.pool = self.pool_of(backbone_of(plan.config))
        self.frozen = plan.config.model.freeze
        self.dtype = plan.config.model.dtype
        shapes = stage_shapes(self.backbone, plan.image_shape)
        self.stage_names = tuple(shapes)
        self.stage_shapes = tuple(shapes.values())
        last = jax.ShapeDtypeStruct((1, *self.stage_shapes[-1]), jnp.float32)
        self.feature_size = jax.eval_shape(self.pool, last).size

    def pool_of(self, row: Backbone) -> Callable[[Maps], Array]:
        return row.pool

    def embed(self, x: Maps) -> tuple[dict[str, Maps], Array]:
        """Return the backbone's stages, and the last one pooled, in float32."""
        narrow = in_bfloat16(self.dtype) and not (on_cpu() and self.dtype == "auto")
        dtype = "bfloat16" if narrow else "float32"
        stages = {name: as_map(stage) for name, stage in self.backbone(x.astype(dtype)).items()}
        return stages, self.pool(stages[self.stage_names[-1]]).reshape(x.shape[0], -1)

    def __call__(self, x: Maps) -> Outputs:
        stages, features = self.embed(x)
        head = self.head(features)
        return Outputs(stages, features, [head], head.logits)

    def heads(self) -> list[nnx.Module]:
        """The modules behind `Outputs.heads`, in the same order."""
        return [self.head]

    def feature_head(self) -> int:
        """Which of `heads` reads `Outputs.features`."""
        return -1

    def as_odds(self, logits: Logits) -> Logits:
        """A head's logits as detectors read them: their log-sum-exp must carry its confidence."""
        return logits

    def start_training(self, axis_name: str | None) -> None:
        set_mode(self, training=True, axis_name=axis_name)
        if self.frozen:
            set_mode(self.backbone, training=False)

    def loss(self, x: Maps, labels: Labels) -> tuple[Array, list[Logits]]:
        """Return the mean loss of these images, and each head's logits."""
        logits = self(x).heads[-1].training_logits
        return cross_entropy(logits, labels), [logits]

    def after_step(self, x: Maps, labels: Labels, axis_name: str) -> None:
        """Update whatever gradients do not train."""

    def fit_holdout(self, head_logits: np.ndarray) -> None:
        """Fit on the unlabelled hold-out, given logits of shape (heads, images, classes)."""

    def head_facts(self) -> dict[str, Any]:
        """For the report. `weight` is each head's in the method's own score, where it has any."""
        return {"weight": []}

    def work(self) -> list[float]:
        """The work up to each head, as a share of the backbone's; none if it cannot stop early."""
        return []

    def advance(self, head: int, x: Maps) -> tuple[Maps, Logits]:
        """Go on from the stage that the head before this one reads, or from the image."""
        raise NotImplementedError

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        """Return this method's uncertainties by name. Higher is more uncertain."""
        return {
            "msp": scores.msp(outputs.logits),
            "entropy": scores.entropy(outputs.logits),
            "energy": scores.energy(outputs.logits),
        }

    def head_energy(self, outputs: Outputs) -> Array:
        """The heads' evidence for `fused`."""
        return scores.energy(jnp.stack([head.logits for head in outputs.heads])).mean(0)

    def prediction(self, outputs: Outputs) -> Array:
        return outputs.logits.argmax(-1)

    def class_logits(self, outputs: Outputs) -> Logits:
        """The logits of the class probabilities, before they are calibrated."""
        return outputs.logits
