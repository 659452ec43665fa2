"""The groups that runs of earlier formats were split by, so that they go on with those splits."""

import numpy as np
from PIL import Image

from turing_jax.data.copies import MOST_WITHOUT_CELLS
from turing_jax.data.images import Images
from turing_jax.data.pictures import picture_of
from turing_jax.data.rules import RULES, Rules
from turing_jax.data.samples import Samples
from turing_jax.grouping import connected, firsts, grouped_by, merged


def _pattern(pixels: np.ndarray) -> np.ndarray:
    small = picture_of(pixels, RULES[3]).resize((16, 16), Image.Resampling.BILINEAR)
    pattern = np.asarray(small, np.float32).reshape(256, -1)
    pattern -= pattern.mean(0)
    return pattern.ravel() / (np.linalg.norm(pattern) + 1e-6)


def _copies(parts: list[Samples]) -> np.ndarray:
    from sklearn.neighbors import NearestNeighbors

    if len({part.images.pixels.shape[1:] for part in parts}) == 1:
        parts = [Samples(Images(part.images.pixels), part.labels) for part in parts]
    whole = sum(parts[1:], parts[0])
    exact, labels = grouped_by(whole.hashes.tolist()), whole.labels
    rows = firsts(exact)
    if min(whole.images.shape[1:3]) < 16 or len(exact) > MOST_WITHOUT_CELLS or len(rows) < 3:
        return exact
    x = np.stack([_pattern(whole.images[row]) for row in rows])
    x = x @ np.random.default_rng(0).standard_normal((x.shape[1], 96), np.float32) / 96**0.5
    search = NearestNeighbors(n_neighbors=min(17, len(rows)), algorithm="brute")
    distances, neighbours = search.fit(x).kneighbors(x)
    before_gap = (distances[:, 1:-1] < 0.4 * distances[:, 2:]) & (distances[:, 1:-1] < 0.2)
    own, rank = np.nonzero(np.cumsum(before_gap[:, ::-1], axis=1)[:, ::-1])
    starts, ends = rows[np.r_[own, own]], rows[neighbours[np.r_[own, own], np.r_[rank, rank + 1]]]
    same = labels[starts] == labels[ends]
    near = connected(len(exact), starts[same], ends[same])
    _, label, class_sizes = np.unique(labels[rows], return_inverse=True, return_counts=True)
    most = rows[2 * np.bincount(near[rows])[near[rows]] > class_sizes[label]]
    near[most] = most
    return merged(near, exact)


def regrouped(fitted: Samples, parts: list[Samples], rules: Rules) -> Samples:
    """`fitted` is the first of the `parts`, which still have their groups' names."""
    copies = groups = np.arange(len(fitted))
    if rules.copies:
        copies = _copies(parts)
        groups = merged(copies, grouped_by(name for part in parts for name in part.groups.tolist()))
    return fitted.but(copies=copies[: len(fitted)], groups=groups[: len(fitted)])
