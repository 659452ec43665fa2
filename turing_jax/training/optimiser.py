"""The learning-rate schedule and the optimiser that the settings describe."""

import jax.numpy as jnp
import optax
from jaxtyping import Array

from turing_jax.config import Config, numbers
from turing_jax.models.state import in_backbone


def make_schedule(config: Config, total_steps: int) -> optax.Schedule:
    """Rise linearly during the warm-up; then fall in steps, linearly, or as a cosine."""
    train, milestones = config.train, numbers(config, "train.milestones")
    warmup = round(train.warmup * total_steps)

    def schedule(step: Array) -> Array:
        progress = (step - warmup) / max(1, total_steps - warmup)
        if train.schedule == "linear":
            factor = 1 - progress
        elif train.schedule == "cosine":
            factor = (1 + jnp.cos(jnp.pi * progress)) / 2
        else:
            factor = train.decay ** sum(1.0 * (step >= round(m * total_steps)) for m in milestones)
        return train.learning_rate * jnp.where(step < warmup, (step + 1) / max(1, warmup), factor)

    return schedule  # type: ignore[return-value]


def make_optimiser(config: Config, total_steps: int) -> optax.GradientTransformation:
    """SGD with Nesterov momentum and L2 decay, or AdamW."""
    train, schedule = config.train, make_schedule(config, total_steps)
    if train.optimizer == "adam":
        optimiser = optax.adamw(schedule, b1=train.momentum, weight_decay=train.weight_decay)
    else:
        optimiser = optax.chain(
            optax.add_decayed_weights(train.weight_decay),
            optax.sgd(schedule, train.momentum, nesterov=True),
        )
    backbone = optax.masked(
        optax.scale(train.backbone_rate),
        lambda params: {name: in_backbone(name) for name in params},
    )
    return optax.chain(optimiser, backbone)
