"""The figures of a model that inspects: defects caught, good parts rejected, and pixels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from turing_jax import metrics
from turing_jax.calibration import conformal
from turing_jax.calibration.verdict import MAP, SCORE, Verdict
from turing_jax.data.ood import UNSEEN
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.data.true_masks import read_mask
from turing_jax.posthoc.defect_maps import enlarged
from turing_jax.posthoc.pixel_metrics import PixelCounts
from turing_jax.scoring.inference import Batch

_RATES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


class Judged(NamedTuple):
    samples: Samples
    outputs: Batch


def pixel_figures(
    good: Judged,
    defective: list[Judged],
    reader: Reader,
    enlarge: Callable[..., np.ndarray] = enlarged,
) -> dict[str, float] | None:
    """Over the good pictures, and the defective ones that have a mask."""
    pictures = [(good, row, "") for row in range(len(good.samples))]
    for each in (each for each in defective if each.samples.masks is not None):
        pictures += [(each, row, mask) for row, mask in enumerate(each.samples.masks) if mask]
    if len(pictures) == len(good.samples):
        return None
    grids = np.array([each.outputs[MAP][row] for each, row, _ in pictures])
    counts = PixelCounts(grids.min(), grids.max())
    for grid, ((samples, _), row, mask) in zip(grids, pictures, strict=True):
        heat = enlarge(grid, samples.own_size(row), reader)
        counts.add(heat, read_mask(mask) if mask else np.zeros(heat.shape, bool))
    return counts.figures() | {"masks": len(pictures) - len(good.samples)}


def inspected(
    verdict: Verdict, reader: Reader, good: Judged, sets: dict[str, Judged]
) -> dict[str, Any]:
    """A defect's kind is its label; in a set that was given apart, that set's name."""
    held, defective = verdict.calibration_size, list(sets.values())
    kinds, p_values, scores = list[str](), list[float](), list[float]()
    for name, (samples, outputs) in sets.items():
        labelled = name == UNSEEN and samples.kinds is not None
        kinds += map(str, samples.kinds) if labelled else [name] * len(samples)
        p_values += outputs["p_value"].tolist()
        scores += outputs[SCORE + "fused"].tolist()

    def counts(rate: float) -> dict[str, Any]:
        rejected, caught = (
            verdict.flagged(np.array(p), rate) for p in (good.outputs["p_value"], p_values)
        )
        return {"rate": rate, "rejected": int(rejected.sum()), "caught": int(caught.sum())}

    caught = verdict.flagged(np.array(p_values), verdict.default_rate)
    of_kind = {kind: caught[np.array(kinds) == kind] for kind in sorted(set(kinds))}
    rates = {rate for rate in _RATES if not conformal.shortfall(held, rate)}
    rates |= {verdict.default_rate, 1 / (held + 1)} if held else set()
    detection = metrics.detection(good.outputs[SCORE + "fused"], np.array(scores)) if kinds else {}
    return {
        "good": len(good.samples),
        "defective": len(kinds),
        **counts(verdict.default_rate),
        "kinds": {kind: {"images": len(c), "caught": int(c.sum())} for kind, c in of_kind.items()},
        "rates": [counts(rate) for rate in sorted(rates)],
        "auroc": detection.get("auroc"),
        "pixels": pixel_figures(good, defective, reader),
    }
