"""Choosing rows: the hold-out, a stratified test set, imbalance and removal."""

from collections.abc import Callable, Sequence

import numpy as np


def holdout_split(count: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training rows and hold-out rows, chosen without a look at the labels."""
    order = np.random.default_rng([seed, 1]).permutation(count)
    held = min(count - 1, round(fraction * count))
    return np.sort(order[held:]), order[:held]


def stratified_split(
    labels: np.ndarray, fraction: float, seed: int, stream: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return kept rows and taken rows. Every class keeps at least one image."""
    rng = np.random.default_rng([seed, stream])
    taken = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        taken[rows[: min(len(rows) - 1, round(fraction * len(rows)))]] = True
    return np.flatnonzero(~taken), np.flatnonzero(taken)


def by_group(
    labels: np.ndarray,
    groups: np.ndarray | None,
    split: Callable[[np.ndarray], Sequence[np.ndarray]],
) -> Sequence[np.ndarray]:
    """Split the first rows of the groups, by their labels; the other rows follow them."""
    if groups is None or len(np.unique(groups)) == len(groups):
        return split(labels)
    first = np.sort(np.unique(groups, return_index=True)[1])
    sides = split(labels[first])
    if not len(sides[1]):
        # Too few groups in each class to spare one, as where every patient has every class.
        sides = split(np.zeros(len(first), int))
    return tuple(np.flatnonzero(np.isin(groups, groups[first[side]])) for side in sides)


def thin(labels: np.ndarray, kept_share: np.ndarray, seed: int) -> np.ndarray:
    """Return random rows that hold `kept_share[c]` of each class c."""
    rng = np.random.default_rng([seed, 5])
    kept = []
    for label, share in enumerate(kept_share):
        rows = rng.permutation(np.flatnonzero(labels == label))
        kept.append(rows[: max(1, round(share * len(rows)))])
    return np.sort(np.concatenate(kept))


def imbalance_shares(classes: int, severity: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's kept share of training and of test images (Appendix B.1).

    `severity` is the share of classes touched. The first half of those lose 80% of their training
    images, and the second half 90% of their test images.
    """
    half = int(severity * classes / 2 + 1e-9)
    train, test = np.ones(classes), np.ones(classes)
    train[:half], test[half : 2 * half] = 0.2, 0.1
    return train, test
