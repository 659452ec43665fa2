"""From a grid of patches to a map, a mask and boxes at a picture's own size."""

from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

Map = Float[np.ndarray, "height width"]
Mask = Bool[np.ndarray, "height width"]

# A flagged picture always has a mark: at least what is this near to its map's peak.
_BELOW_THE_PEAK = 0.5


def _weights(pixels: int, start: int, end: int, full: int, patches: int) -> np.ndarray:
    """(pixels, patches): linear between the patches' centres. The picture spans start to end."""
    places = (start + (np.arange(pixels) + 0.5) * (end - start) / pixels) * patches / full - 0.5
    apart = abs(places.clip(0, patches - 1)[:, None] - np.arange(patches))
    return np.maximum(1 - apart, 0).astype(np.float32)


def enlarged(grid: np.ndarray, size: tuple[int, int], framing: Any) -> Map:
    """`size` is the picture's own, and `framing` the model's reader. Margins are cut off."""
    shape, (left, top, right, bottom) = framing.shape, framing.box(*size)
    down = _weights(size[0], top, bottom, shape[0], grid.shape[0])
    across = _weights(size[1], left, right, shape[1], grid.shape[1])
    return down @ grid @ across.T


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
