"""A trained network that stops at its first confident exit, as one compiled program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, UInt8

from turing_jax.methods.base import Method
from turing_jax.models.layers import normalise
from turing_jax.models.state import Fixed
from turing_jax.posthoc.scores import msp

EARLY_OUTPUTS = ("prediction", "confidence", "head")


class EarlyExit(nnx.Module):
    """It takes one image at a time, since a batch could stop only when all of it is confident."""

    def __init__(
        self, method: Method, mean: tuple[float, ...], std: tuple[float, ...], threshold: float
    ) -> None:
        self.method, self.mean, self.std = method, mean, std
        self.threshold = Fixed(np.array([threshold], np.float32))

    def __call__(self, pixels: UInt8[Array, "1 height width channels"]) -> dict[str, Array]:
        with jax.default_matmul_precision("highest"):
            return self._from(0, normalise(pixels, self.mean, self.std), {})

    def _from(self, head: int, x: Array, best: dict[str, Any]) -> dict[str, Array]:
        """`best` is the answer of the most confident head so far."""
        x, logits = self.method.advance(head, x)
        answer = logits.argmax(-1), 1 - msp(logits), jnp.full(1, head)
        own = dict(zip(EARLY_OUTPUTS, answer, strict=True))
        if best:
            kept = best["confidence"] >= own["confidence"]
            own = {name: jnp.where(kept, best[name], own[name]) for name in own}
        if head == len(self.method.heads()) - 1:
            return own
        confident = own["confidence"][0] >= self.threshold.get_value()[0]
        return jax.lax.cond(confident, lambda: own, lambda: self._from(head + 1, x, own))
