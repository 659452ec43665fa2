"""Exits that are aware of distance: a departure from the paper, which docs/paper.md measures."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from turing_jax.calibration.fused import standardise
from turing_jax.posthoc import scores
from turing_jax.posthoc.density import inverse_root
from turing_jax.posthoc.detectors.base import Batch, Sampling, Scores, State
from turing_jax.posthoc.neighbours import unit

_RIDGE = 1e-3


def _energies(batch: Batch) -> Any:
    """Of the deeper half of the exits. The last head is no exit."""
    logits = batch["exit_logits"][:, :-1]
    return scores.energy(logits[:, logits.shape[1] // 2 :])


class ExitDistance(Sampling):
    """The exits' energy, plus their log variances x^T (X^T X + ridge I)^-1 x.

    x is an exit's pooled stage at length 1, from before the trained layer that may discard what is
    new. Each term is standardised on training images, and so is the mean of either kind.
    """

    needs = ("exit_features", "exit_logits")

    def keep(self, batch: Batch) -> np.ndarray:
        self.ends = np.cumsum([x.shape[1] for x in batch["exit_features"]])
        return np.hstack([*map(unit, batch["exit_features"]), _energies(batch)])

    def fitted(self) -> State:
        *features, energies = np.split(self.sample().astype(float), self.ends, axis=1)
        state, variances = {}, []
        for at, x in enumerate(features):
            root = inverse_root(x.T @ x + _RIDGE * np.eye(x.shape[1]), "an exit's precision")
            own = np.square(x @ root).sum(1)
            state[f"root{at}"] = root
            variances.append(np.log(own / (1 - own) + 1e-12))  # as if each were left out
        for name, terms in {"variance": np.transpose(variances), "energy": energies}.items():
            state[name] = scales = np.stack([terms.mean(0), terms.std(0) + 1e-6])
            state[f"{name}_spread"] = standardise(scales, terms).mean(1).std(keepdims=True) + 1e-6
        return state

    def score(self, state: State, batch: Batch) -> Scores:
        whitened = (unit(x) @ state[f"root{at}"] for at, x in enumerate(batch["exit_features"]))
        variances = jnp.stack([jnp.log(jnp.square(x).sum(1) + 1e-12) for x in whitened], axis=1)
        variance, energy = (
            standardise(state[name], terms).mean(1) / state[f"{name}_spread"][0]
            for name, terms in {"variance": variances, "energy": _energies(batch)}.items()
        )
        return variance + energy
