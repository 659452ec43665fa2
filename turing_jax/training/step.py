"""The training step and its optimiser: one jitted function, the same on any devices."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from turing_jax.config import Config, numbers
from turing_jax.models.state import Fitted, get_arrays, in_backbone, variables, with_arrays
from turing_jax.runtime.devices import BATCH_AXIS, cpu_threading, keeping_barriers
from turing_jax.training.feed import DRAWS_PER_IMAGE, Augmentation

# Any module with `frozen`, `heads`, `start_training`, `loss` and `after_step`.
Trainable = Any


def make_schedule(config: Config, total_steps: int) -> optax.Schedule:
    """Rise linearly during the warm-up; then fall in steps, linearly, or as a cosine."""
    train, milestones = config.train, numbers(config, "train.milestones")
    warmup = round(train.warmup * total_steps)

    peak, falling = train.learning_rate, max(1, total_steps - warmup)
    if train.schedule == "linear":
        fall = optax.linear_schedule(peak, 0, falling)
    elif train.schedule == "cosine":
        fall = optax.cosine_decay_schedule(peak, falling)
    else:
        drops = Counter(round(milestone * total_steps) - warmup for milestone in milestones)
        factors = {step: train.decay**count for step, count in drops.items()}
        fall = optax.piecewise_constant_schedule(peak, factors)
    if not warmup:
        return fall
    rise = optax.linear_schedule(peak / warmup, peak, max(1, warmup - 1))
    return optax.join_schedules([rise, fall], [warmup])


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


class TrainState(NamedTuple):
    step: Any
    params: dict[str, Any]
    others: dict[str, Any]  # running statistics, random features, frozen weights
    optimiser: Any


def initial_state(model: Trainable, optimiser: optax.GradientTransformation) -> TrainState:
    params: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, variable in variables(model).items():
        if isinstance(variable, Fitted):
            continue
        frozen = model.frozen and in_backbone(name)
        group = params if isinstance(variable, nnx.Param) and not frozen else others
        group[name] = np.asarray(variable.get_value())
    # Both optimisers start from zeros; asking only for shapes avoids compiling one op per array.
    shapes = jax.eval_shape(optimiser.init, params)
    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    return TrainState(np.zeros((), np.int32), params, others, zeros)


def make_step(
    model: Trainable,
    optimiser: optax.GradientTransformation,
    augment: Augmentation,
    seed: int,
    mesh: Mesh,
) -> Callable[[TrainState, Array, Array], tuple[TrainState, Array]]:
    """Return `run(state, images, labels)`, for uint8 images of shape (steps, batch, H, W, C).

    It consumes `state`, and returns the new one and a row per step: the loss, then each head's
    accuracy. All randomness derives from `seed` and the step number.
    """

    def on_shard(
        state: TrainState, images: Array, labels: Array, draws: Array, key: Array
    ) -> tuple[TrainState, Array]:
        x = augment(images, draws)

        def objective(params: dict[str, Array]) -> tuple[Array, Any]:
            network = with_arrays(model, params | state.others)
            network.start_training(BATCH_AXIS)
            _reseed_dropout(network, jax.random.fold_in(key, jax.lax.axis_index(BATCH_AXIS)))
            loss, logits = network.loss(x, labels)
            correct = [(head.argmax(-1) == labels).mean() for head in logits]
            return loss, (jnp.stack([loss, *correct]), get_arrays(network))

        gradients, (row, arrays) = jax.grad(objective, has_aux=True)(state.params)
        gradients, row = jax.lax.pmean((gradients, row), BATCH_AXIS)
        updates, optimiser_state = optimiser.update(gradients, state.optimiser, state.params)
        params = optax.apply_updates(state.params, updates)
        network = with_arrays(model, arrays | params)
        network.after_step(x, labels, BATCH_AXIS)
        arrays = get_arrays(network)
        others = {name: arrays[name] for name in state.others}
        return TrainState(state.step + 1, params, others, optimiser_state), row

    split = P(BATCH_AXIS)
    # Unchecked, a device differentiates its own loss and the gradients are averaged once, above.
    sharded = jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=(P(), split, split, split, P()),
        out_specs=P(),
        check_vma=False,
    )

    def step(state: TrainState, batch: tuple[Array, Array]) -> tuple[TrainState, Array]:
        images, labels = batch
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step))
        draws = jax.random.uniform(keys[0], (len(labels), DRAWS_PER_IMAGE))
        return sharded(state, images, labels, draws, keys[1])

    def run(state: TrainState, images: Array, labels: Array) -> tuple[TrainState, Array]:
        if len(images) > 1:
            return jax.lax.scan(step, state, (images, labels))
        # A CPU runs a network many times slower inside a loop, even a loop of one.
        state, row = step(state, (images[0], labels[0]))
        return state, row[None]

    options = keeping_barriers() | cpu_threading(mesh)
    return jax.jit(run, donate_argnums=0, compiler_options=options)


def _reseed_dropout(network: nnx.Module, key: Array) -> None:
    for number, (_, node) in enumerate(nnx.iter_graph(network)):
        if isinstance(node, nnx.RngKey):
            node.set_value(jax.random.fold_in(key, number))
