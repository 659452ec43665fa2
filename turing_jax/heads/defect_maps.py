"""From a grid of patches to a map, a mask and boxes, and how well those find the defects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from turing_jax.calibration import conformal
from turing_jax.calibration.verdict import MAP, PRODUCT, SCORE
from turing_jax.data.discovery.masks import read_mask
from turing_jax.data.ood import UNSEEN
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.heads.forward import Batch
from turing_jax.metrics import detection

Map = Float[np.ndarray, "height width"]
Mask = Bool[np.ndarray, "height width"]

# A flagged picture always has a mark: at least what is this near to its map's peak.
_BELOW_THE_PEAK = 0.5

_BINS, _MOST_FALSE = 2**16, 0.3

_RATES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_MISS_RATES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def _weights(pixels: int, start: int, end: int, full: int, patches: int) -> Any:
    """Sparse (pixels, patches): linear between their centres. The picture spans start to end."""
    places = (start + (np.arange(pixels) + 0.5) * (end - start) / pixels) * patches / full - 0.5
    seen = abs(places + 0.5 - patches / 2) < patches / 2
    share, before = np.modf(places.clip(0, patches - 1))
    weights = np.float32(np.c_[1 - share, share] * seen[:, None])
    columns = np.c_[before, before + 1].clip(0, patches - 1).astype(int)
    parts = weights.ravel(), columns.ravel(), 2 * np.arange(pixels + 1)
    return scipy.sparse.csr_array(parts, (pixels, patches))


def enlarged(grid: np.ndarray, size: tuple[int, int], framing: Any) -> Map:
    """`size` is the picture's own, and `framing` the model's reader. Margins are cut off.

    What lies outside its region is 0.
    """
    shape, (left, top, right, bottom) = framing.shape, framing.box(*size)
    down = _weights(size[0], top, bottom, shape[0], grid.shape[0])
    across = _weights(size[1], left, right, shape[1], grid.shape[1])
    # The shorter side first, so that a strip needs no table of its length by the patches.
    return down @ (grid @ across.T) if size[0] > size[1] else (down @ grid) @ across.T


def marked(heat: Map, flagged: bool, threshold: float) -> Mask:
    """Empty exactly when the picture is not flagged. A higher threshold marks a subset.

    A strong defect warms all around it, so nothing below half of the peak is marked.
    """
    peak = heat.max()
    return (heat >= min(max(threshold, peak / 2), peak - _BELOW_THE_PEAK)) & flagged


def regions(mask: Mask) -> np.ndarray:
    """Numbered from 1. Pixels that touch at a corner are of one region."""
    return scipy.ndimage.label(mask, np.ones((3, 3)))[0]


def boxes(mask: Mask, heat: Map) -> Int[np.ndarray, "regions 4"]:
    """Each region's left, top, right and bottom, as Pillow takes them; the hottest first."""
    spans = sorted(scipy.ndimage.find_objects(regions(mask)), key=lambda span: -heat[span].max())
    return np.array([(x.start, y.start, x.stop, y.stop) for y, x in spans], int).reshape(-1, 4)


def _area_up_to(x: np.ndarray, y: np.ndarray, end: float) -> float:
    """Under a rising curve from the origin, as a share of `end`."""
    x, y = np.r_[0, x], np.r_[0, y]
    before = x < end
    crossing = slice(before.sum() - 1, before.sum() + 1)
    last = np.interp(end, x[crossing], y[crossing])
    return float(np.trapezoid(np.r_[y[before], last], np.r_[x[before], end]) / end)


class PixelCounts:
    """Values between `low` and `high` are counted in 65,536 bins, so no map need be kept."""

    def __init__(self, low: float, high: float) -> None:
        self.high, self.span = high, (high - low) or 1.0
        self.good, self.defective, self.overlap = np.zeros((3, _BINS))
        self.regions = 0

    def add(self, heat: Map, truth: Mask) -> None:
        bins = ((self.high - heat) * (_BINS / self.span)).clip(0, _BINS - 1).astype(np.int32)
        self.good += np.bincount(bins[~truth], minlength=_BINS)
        if truth.any():
            region = regions(truth)[truth]
            self.defective += np.bincount(bins[truth], minlength=_BINS)
            self.overlap += np.bincount(bins[truth], 1 / np.bincount(region)[region], _BINS)
            self.regions += int(region.max())

    def metrics(self) -> dict[str, float]:
        """AUPRO weighs every region alike, however small, up to 30% of good pixels marked."""
        good, found = np.cumsum(self.good), np.cumsum(self.defective)
        precision = found / np.maximum(found + good, 1)
        false, overlap = good / good[-1], np.cumsum(self.overlap) / self.regions
        return {
            "auroc": _area_up_to(false, found / found[-1], 1.0),
            "average_precision": float(precision @ self.defective / found[-1]),
            "aupro": _area_up_to(false, overlap, _MOST_FALSE),
        }


class Judged(NamedTuple):
    samples: Samples
    outputs: Batch


def pixel_metrics(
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
    return counts.metrics() | {"masks": len(pictures) - len(good.samples)}


def inspected(
    verdict: Any, description: Any, good: Judged, sets: dict[str, Judged]
) -> dict[str, Any]:
    """A defect's kind is its label; in a set that was given apart, that set's name."""
    defective, kinds, rate = list(sets.values()), list[str](), verdict.default_rate
    for name, (samples, _) in sets.items():
        labelled = name == UNSEEN and samples.given_labels is not None
        kinds += map(str, samples.given_labels) if labelled else [name] * len(samples)
    keys = ["p_value", SCORE + "fused", *[PRODUCT] * bool(description.products)]
    ok = {key: good.outputs[key] for key in keys}
    bad = {key: np.concatenate([ok[key][:0], *(e.outputs[key] for e in defective)]) for key in keys}

    def counts(rate: float, ok: Batch = ok, bad: Batch = bad) -> dict[str, Any]:
        rejected, caught = (int(verdict.flagged(each["p_value"], rate).sum()) for each in (ok, bad))
        return {"rate": rate, "rejected": rejected, "caught": caught}

    def summed_up(ok: Batch, bad: Batch) -> dict[str, Any]:
        scores = ok[SCORE + "fused"], bad[SCORE + "fused"]
        auroc = detection(*scores)["auroc"] if all(map(len, scores)) else None
        sizes = {"good": len(scores[0]), "defective": len(scores[1])}
        return sizes | counts(rate, ok, bad) | {"auroc": auroc}

    def of_product(outputs: Batch, number: int) -> Batch:
        return {key: values[outputs[PRODUCT] == number] for key, values in outputs.items()}

    caught = verdict.flagged(bad["p_value"], rate)
    of_kind = {kind: caught[np.array(kinds) == kind] for kind in sorted(set(kinds))}
    rates = {each for each in (*_RATES, rate) if not conformal.shortfall(verdict.resolution, each)}
    known = verdict.defect_p_values
    miss_rates = [each for each in _MISS_RATES if not conformal.shortfall(len(known), each)]
    return summed_up(ok, bad) | {
        "kinds": {kind: {"images": len(c), "caught": int(c.sum())} for kind, c in of_kind.items()},
        "rates": [counts(each) for each in sorted(rates)],
        "products": {
            name: summed_up(of_product(ok, number), of_product(bad, number))
            for number, name in enumerate(description.products)
        },
        "known": {
            "defective": len(known),
            "caught": int(verdict.flagged(known, rate).sum()),
            "rates": [{"miss_rate": m} | counts(verdict.rate_for_misses(m)) for m in miss_rates],
        },
        "pixels": pixel_metrics(good, defective, description.reader),
    }
