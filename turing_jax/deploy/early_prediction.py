"""Predicting with early exit. The deep evidence is never computed, so there is no verdict."""

from dataclasses import dataclass

import numpy as np

from turing_jax.data.samples import ClassName, Samples
from turing_jax.errors import TuringError
from turing_jax.heads.forward import Pass
from turing_jax.heads.network import EARLY_OUTPUTS
from turing_jax.heads.scorer import Head
from turing_jax.runtime.devices import local_mesh


@dataclass(frozen=True)
class EarlyPrediction:
    """One entry for each image."""

    path: np.ndarray
    prediction: np.ndarray
    class_index: np.ndarray  # -1 for an unreadable file
    exit: np.ndarray  # the head that answered: exit1, exit2, ..., or last
    exit_confidence: np.ndarray  # its largest softmax probability, which is not calibrated
    error: np.ndarray

    def __len__(self) -> int:
        return len(self.path)


class EarlyPredictor:
    def __init__(self, head: Head, class_names: list[ClassName]) -> None:
        self.head, self.class_names = head, np.array(class_names)
        self.exits = np.array([f"exit{n}" for n in range(1, len(head.facts()["work"]))] + ["last"])
        self.passes: dict[float, Pass] = {}

    def __call__(self, samples: Samples, threshold: float) -> EarlyPrediction:
        if not 0 < threshold <= 1:
            raise TuringError(f"early exit needs a threshold above 0 and up to 1, not {threshold}")
        if threshold not in self.passes:
            network = self.head.leaving_early(threshold)
            self.passes = {threshold: Pass(network, EARLY_OUTPUTS, 1, local_mesh(1))}
        nothing = dict.fromkeys(EARLY_OUTPUTS, np.empty(0, int))
        found, failed = self.passes[threshold](samples.images) or nothing, samples.errors != ""
        names = self.class_names[found["prediction"]]
        names[failed] = "" if names.dtype.kind == "U" else -1
        return EarlyPrediction(
            path=samples.names,
            prediction=names,
            class_index=np.where(failed, -1, found["prediction"]),
            exit=np.where(failed, "", self.exits[found["head"]]),
            exit_confidence=np.where(failed, np.nan, found["confidence"]),
            error=samples.errors,
        )
