"""TUrING Processes: Gaussian-process exits, the SDN loss, and a combination head."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from turing_jax.config import Config, numbers
from turing_jax.errors import TuringError
from turing_jax.methods.base import Blueprint, Labels, Method, Outputs, cross_entropy
from turing_jax.models.backbones import backbone_of
from turing_jax.models.convolution import Maps
from turing_jax.models.exits import Exit, ExitHead, default_positions
from turing_jax.models.gp import HeadOutput, LinearHead, Logits
from turing_jax.models.state import Fitted, get_arrays, stored_as
from turing_jax.posthoc.combination import fit_weights, why_equal
from turing_jax.posthoc.scores import dempster_shafer, disagreement, mixture
from turing_jax.posthoc.switches import prediction_switches


def _positions(config: Config, blocks: int) -> list[int]:
    """In the user's order, which is that of the loss weights."""
    positions = numbers(config, "exits.positions", int) or default_positions(blocks)
    if not all(0 <= position <= blocks for position in positions):
        raise TuringError(f"exits.positions must be from 0 (the stem) to {blocks} (the last block)")
    stem = [0] if config.exits.on_stem and 0 not in positions else []
    return list(dict.fromkeys(stem + positions))


def _deeper_half(heads: list[HeadOutput]) -> list[HeadOutput]:
    """Shallow exits are too often wrong to help a plain mean."""
    return heads[len(heads) // 2 :]


class Turing(Method):
    array_keys = stored_as("exits", "combination", "switched")

    def __init__(self, plan: Blueprint) -> None:
        super().__init__(plan)
        settings = plan.config.exits

        def make_head(inputs: int, kind: str, layer_norm: bool = True) -> ExitHead:
            if kind == "gp":
                return plan.gp(inputs, layer_norm=layer_norm)
            return LinearHead(inputs, plan.classes, plan.rng)

        given = _positions(plan.config, len(self.stage_names) - 1)
        self.positions = tuple(sorted(given))
        row = backbone_of(plan.config)
        pool, self.stepwise = None if row.spatial else self.pool, row.stepwise
        exit_head = partial(make_head, kind=settings.head, layer_norm=settings.layer_norm)
        shapes = [self.stage_shapes[position] for position in self.positions]
        self.exits = nnx.List(
            [
                Exit(shape, settings.width, exit_head, plan.rng, pool, settings.grid)
                for shape in shapes
            ]
        )
        self.head = make_head(self.feature_size, settings.last_head)

        heads = len(self.exits) + 1
        weights = numbers(plan.config, "exits.loss_weights") or [1.0] * heads
        if len(weights) != heads:
            raise TuringError(f"exits.loss_weights needs {heads} values: each exit, then the last")
        weights = [weights[given.index(position)] for position in self.positions] + weights[-1:]
        self.loss_weights = tuple(weight / sum(weights) for weight in weights)
        self.combined = heads if settings.combine_last else heads - 1
        self.combination = Fitted(np.full(self.combined, 1 / self.combined, np.float32))
        self.switched = Fitted(np.array([-1], np.float32))  # the hold-out's share; -1 is unknown
        self.first_switch, self.regression = settings.first_switch, settings.regression

    def __call__(self, x: Maps) -> Outputs:
        outputs = super().__call__(x)
        maps = [outputs.stages[self.stage_names[position]] for position in self.positions]
        early = [branch(stage) for branch, stage in zip(self.exits, maps, strict=True)]
        return outputs._replace(heads=early + outputs.heads)

    def heads(self) -> list[nnx.Module]:
        return [*(branch.head for branch in self.exits), self.head]

    def loss(self, x: Maps, labels: Labels) -> tuple[Array, list[Logits]]:
        """The SDN loss (Eq. 5)."""
        logits = [head.training_logits for head in self(x).heads]
        losses = jnp.stack([cross_entropy(head, labels) for head in logits])
        return (losses * jnp.array(self.loss_weights)).sum(), logits

    def fit_holdout(self, head_logits: np.ndarray) -> None:
        logits = head_logits[: self.combined]
        uncertainties = np.asarray(dempster_shafer(jnp.asarray(logits))).T
        switches = prediction_switches(logits if self.first_switch else logits[1:])
        self.combination.set_value(fit_weights(uncertainties, switches, self.regression == "cv"))
        self.switched.set_value(np.array([switches.mean()], np.float32))

    def head_facts(self) -> dict[str, Any]:
        weights, share = np.asarray(self.combination.get_value()), self.switched.get_value().item()
        facts: dict[str, Any] = {"weight": weights.tolist()}
        if share >= 0:
            equal = len(weights) > 1 and not np.ptp(weights)
            facts |= {"switched": share, "fallback": why_equal(share) if equal else ""}
        return facts

    def _depth(self, head: int) -> int:
        return (*self.positions, len(self.stage_names) - 1)[head]

    def work(self) -> list[float]:
        if not self.stepwise:
            return []
        stages = np.cumsum(self.backbone.work())
        arrays = (get_arrays(branch).values() for branch in (*self.exits, self.head))
        heads = np.cumsum([sum(a.size for a in each if a.ndim == 2) for each in arrays])
        return [float((stages[self._depth(n)] + own) / stages[-1]) for n, own in enumerate(heads)]

    def advance(self, head: int, x: Maps) -> tuple[Maps, Logits]:
        for number in range(self._depth(head - 1) + 1 if head else 0, self._depth(head) + 1):
            x = self.backbone.stage(number, x)
        if head < len(self.exits):
            return x, self.exits[head](x).logits
        return x, self.head(self.pool(x).reshape(x.shape[0], -1)).logits

    def scores(self, outputs: Outputs) -> dict[str, Array]:
        logits = jnp.stack([head.logits for head in outputs.heads])
        each = dempster_shafer(logits)
        combined = (each[: self.combined] * self.combination.get_value()[:, None]).sum(0)
        exits = {f"exit{index + 1}": each[index] for index in range(len(self.exits))}
        # Unshrunk: on an unfamiliar image all shrunk heads are near uniform, and so agree.
        unshrunk = jnp.stack([head.training_logits for head in outputs.heads])
        own = {"turing": combined, "disagreement": disagreement(unshrunk)}
        return super().scores(outputs) | own | exits

    def head_energy(self, outputs: Outputs) -> Array:
        return super().head_energy(outputs._replace(heads=_deeper_half(outputs.heads)))

    def class_logits(self, outputs: Outputs) -> Logits:
        """Without the mean-field factor, which measures novelty rather than error."""
        return mixture(jnp.stack([head.training_logits for head in _deeper_half(outputs.heads)]))
