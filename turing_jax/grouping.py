"""Choosing rows, and grouping them. A grouping gives each row the first row of its group."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

Grouping = Int[np.ndarray, " rows"]


def grouped_by(keys: Iterable[object]) -> Grouping:
    """Rows with equal keys form a group. An empty text is no key."""
    first: dict[object, int] = {}
    rows = [row if key == "" else first.setdefault(key, row) for row, key in enumerate(keys)]
    return np.array(rows, np.int64)


def connected(count: int, starts: np.ndarray, ends: np.ndarray) -> Grouping:
    from scipy.sparse import coo_matrix, csgraph

    links = coo_matrix((np.ones(len(starts), bool), (starts, ends)), (count, count))
    return grouped_by(csgraph.connected_components(links, directed=False)[1].tolist())


def merged(*groupings: Grouping) -> Grouping:
    """Rows that share a group in any of these share one in the result."""
    rows = np.arange(len(groupings[0]))
    return connected(len(rows), np.tile(rows, len(groupings)), np.concatenate(groupings))


def firsts(grouping: np.ndarray) -> np.ndarray:
    """One row of each group."""
    return np.unique(grouping, return_index=True)[1]


def group_sizes(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group as a number from 0, and each group's size."""
    return np.unique(groups, return_inverse=True, return_counts=True)[1:]


def limit(count: int, most: int, seed: int = 0) -> np.ndarray:
    """Return at most `most` rows (0: all), in order."""
    if not 0 < most < count:
        return np.arange(count)
    return np.sort(np.random.default_rng(seed).permutation(count)[:most])
