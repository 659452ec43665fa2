"""What known defects teach: a kernel ridge regression on the most unusual patches of each picture.

It only adds to the evidence of patches that stand out anyway, so other defects are still found.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from turing_jax.calibration.verdict import Constants
from turing_jax.heads.regression import kernel
from turing_jax.posthoc.neighbours import squared_distances

Regression = Mapping[str, Any]  # its `points`, their `weights`, and which are `defective`

_OF_A_DEFECT = 5  # patches of each defective picture that are taken for the defect
_RIDGE = 0.3
_MOST_GOOD, _MOST_DEFECTIVE = 100, 200  # pictures that give points; further ones are only judged


class Peaks(NamedTuple):
    """A picture's evidence before any defect is known, and its most unusual patches."""

    of_picture: float
    of_patches: Float[np.ndarray, " patches"]
    places: np.ndarray  # of the highest patches, the highest first
    vectors: Float[np.ndarray, "places dims"]
    likeliest: Float[np.ndarray, "few dims"]  # to be its defect, if it has one

    @classmethod
    def of(cls, of_picture: float, of_patches: Any, x: Any, marked: Any, count: int) -> "Peaks":
        """`marked` is true for the patches under its true mask, or else for all."""
        order = np.argsort(-of_patches, kind="stable")
        likeliest = order[marked[order]][:_OF_A_DEFECT]
        return cls(of_picture, of_patches, order[:count], x[order[:count]], x[likeliest])


def raised(regression: Regression, x: Array, of_patches: Array, constants: Constants) -> Array:
    """The evidence of (batch, patches), raised where it is high and like a known defect's."""
    batch, patches = of_patches.shape
    places = jax.lax.top_k(of_patches, min(constants.defect_patches, patches))[1]
    numbers = np.arange(patches, dtype=np.int32)[None, None]
    chosen = jnp.where(places[..., None] == numbers, 1.0, 0.0)
    vectors = (chosen @ x.reshape(batch, patches, -1)).reshape(-1, x.shape[-1])
    means = jnp.exp(-squared_distances(vectors, regression["points"]) / 2) @ regression["weights"]
    return of_patches + constants.defect_weight * (means.reshape(batch, -1, 1) * chosen).sum(1)


def learn(
    peaks: list[Peaks], good: int, groups: np.ndarray, weight: float, earlier: Regression
) -> tuple[Regression, list[Peaks]]:
    """The first `good` pictures are good. Also return each raised, had its group been left out.

    With A = (K + ridge I)^-1 and weights w, leaving out the points g gives w - A_g A_gg^-1 w_g.
    The defects of an `earlier` regression stay.
    """
    zeros = [each.vectors for each in peaks[: min(good, _MOST_GOOD)]]
    ones = [each.likeliest for each in peaks[good:][:_MOST_DEFECTIVE]]
    owners: Any = [*groups[: len(zeros)], *groups[good:][: len(ones)], -1]
    ones.append(earlier["points"][earlier["defective"] > 0] if earlier else zeros[0][:0])
    owners, points = np.repeat(owners, list(map(len, zeros + ones))), np.concatenate(zeros + ones)
    targets = np.arange(len(points)) >= sum(map(len, zeros))
    inverse = scipy.linalg.inv(kernel(points, points) + _RIDGE * np.eye(len(points)))
    weights, found = inverse @ targets, []
    for each, group in zip(peaks, groups, strict=True):
        own, of_patches = owners == group, each.of_patches.copy()
        without = weights - inverse[:, own] @ np.linalg.solve(inverse[own][:, own], weights[own])
        of_patches[each.places] += weight * kernel(each.vectors, points) @ without
        found.append(each._replace(of_patches=of_patches))
    return {"points": points, "weights": weights, "defective": targets}, found
