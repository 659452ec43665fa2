"""The verdict of inspection: a threshold from few pictures, for each product, and a miss rate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from turing_jax.calibration import conformal, fused
from turing_jax.calibration.verdict import CalibrationSet, Constants, Verdict
from turing_jax.errors import TuringError
from turing_jax.models.state import Arrays, stored_as

STEPS = 10_000  # of a p-value
FEWEST_GROUPS = 5  # for a verdict
_ONLY_FITTED, _ONLY_RANKS = 32, 80  # pictures, between which the one passes into the other
# With no verdict, maps are drawn on a scale that is usual for good pictures.
_USUAL_SCALES = np.array([[0.0, 0.0], [fused.UNWATCHED, 0.15]])


def thresholds_from(scores: np.ndarray) -> np.ndarray:
    """The threshold at each rate of 1, 2, ... in `STEPS`, from n left-out scores.

    Student's prediction limit is mean + t(1 - rate, n - 1) sd sqrt(1 + 1/n). It is steady, but
    assumes a normal tail. Ranks assume nothing, but of few pictures they are the oddest one.
    """
    count, steps = len(scores), np.arange(1, STEPS)

    def student(rates: np.ndarray | float) -> np.ndarray:
        spread = scores.std(ddof=1) * math.sqrt(1 + 1 / count)
        return scores.mean() - scipy.special.stdtrit(count - 1, rates) * spread

    fitted, ranks = student(steps / STEPS), steps * (count + 1) // STEPS
    past_the_oddest = scores.max() + fitted - student(1 / (count + 1))
    ranked = np.where(ranks, np.sort(scores)[-ranks], past_the_oddest)
    share = np.interp(count, [_ONLY_FITTED, _ONLY_RANKS], [1, 0])
    return share * fitted + (1 - share) * ranked


class Product(NamedTuple):
    """Left-out outputs of one product's pictures."""

    good: CalibrationSet
    defective: CalibrationSet


class InspectionVerdict(Verdict):
    """Its calibration scores are a table of thresholds, so that it takes any rate."""

    array_keys = stored_as("defects")

    def __init__(
        self, reasons: tuple[str, ...], gates: tuple[float, ...], constants: Constants
    ) -> None:
        super().__init__(reasons, gates, constants)
        self.defects = Arrays()

    def _fit_thresholds(self, score: np.ndarray, held: CalibrationSet) -> None:
        scores = conformal.group_quantiles(score, held.groups).astype(np.float64)
        self.state.put(calibration=thresholds_from(scores)[::-1], groups=[len(scores)])

    def _p_values_of(self, defective: CalibrationSet) -> np.ndarray:
        if not len(defective.groups):
            return np.empty(0)
        batches = self.batches(defective.outputs)
        p_values = np.concatenate([batch["p_value"] for _, batch in batches])
        return conformal.group_quantiles(p_values, defective.groups)

    def fit_products(self, products: Sequence[Product | None]) -> None:
        """Of several, one that is None keeps its thresholds."""
        names, states, defects = ("standardisation", "calibration", "groups"), [], [np.empty(0)]
        for at, product in enumerate(products):
            own = InspectionVerdict(self.reasons, self.state["gates"], self.constants)
            if product is None:
                own.state.put(**{name: self.state[name][at] for name in names})
            elif len(set(product.good.groups)) < FEWEST_GROUPS:
                own.state.put(standardisation=_USUAL_SCALES, groups=[0])
                own.warn_if_few()
            else:
                own.fit(product.good, scale_temperature=False)
                defects.append(own._p_values_of(product.defective))
            states.append([own.state[name] for name in names])
        arrays = map(np.stack, zip(*states, strict=True)) if products[1:] else states[0]
        self.state.put(**dict(zip(names, arrays, strict=True)))
        self.defects = Arrays(p_values=np.sort(np.concatenate(defects)))

    @property
    def defect_p_values(self) -> np.ndarray:
        return self.defects.all().get("p_values", np.empty(0))

    def rate_for_misses(self, miss_rate: float) -> float:
        """Of n known defects, floor(miss_rate (n + 1)) - 1 may pass."""
        p_values, needed = self.defect_p_values, conformal.fewest_for("miss rate", miss_rate)
        if len(p_values) < needed:
            raise TuringError(
                f"a miss rate of {miss_rate:g} needs {needed} known defects, and the model has "
                f"{len(p_values)}; give them to `turing train --add` or `turing calibrate`"
            )
        p_value = p_values[-math.floor(miss_rate * (len(p_values) + 1) + 1e-9)]
        return min(round(float(p_value) * STEPS), STEPS - 1) / STEPS
