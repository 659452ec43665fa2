"""What was merged or set aside, and why. Each entry is said once, and can be listed in a file."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from turing_jax.data.samples import Samples
from turing_jax.errors import some

MEANINGS = {
    "copy": "are copies of others, and count once",
    "seen": "have fitted or calibrated the model, or are copies of such, and are set aside",
    "same group": "share a group with training images, and are set aside",
    "two labels": "are one picture under two labels, and are set aside",
    "outlier": "lie far from all the others, and are set aside",
    "discarded": "were discarded in a review, and are left out",
    "defective": "were labelled as not good, and are left out",
    "unknown kind": "form a cluster far from every class, and are set aside",
}


class Remark(NamedTuple):
    path: str
    set: str
    reason: str
    same_as: str = ""


class Ledger(list[Remark]):
    def add(self, names: np.ndarray, where: str, reason: str, same_as: object = "") -> None:
        pairs = np.column_stack(np.broadcast_arrays(names, np.asarray(same_as))).tolist()
        self.extend(Remark(name, where, reason, other) for name, other in pairs)
        if pairs:
            listed = some([f"{name} (as {other})" if other else name for name, other in pairs], 3)
            warnings.warn(f"{len(pairs)} {where} images {MEANINGS[reason]}: {listed}", stacklevel=3)

    def without(self, samples: Samples, unwanted: np.ndarray, where: str, reason: str) -> Samples:
        self.add(samples.names[unwanted], where, reason)
        return samples.select(~unwanted)

    def counts(self) -> dict[str, dict[str, int]]:
        found: dict[str, dict[str, int]] = {}
        for remark in self:
            reasons = found.setdefault(remark.set, {})
            reasons[remark.reason] = reasons.get(remark.reason, 0) + 1
        return found

    def table(self) -> list[list[Any]]:
        return [list(Remark._fields), *map(list, self)]
