"""Finding samples that are the same but for saving, turning or noise.

A grouping gives each row the index of the first row of its group.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float, Int

Grouping = Int[np.ndarray, " rows"]
Points = Float[np.ndarray, "rows dims"]

MOST_FOR_NEAR_COPIES = 100_000
# Copies lie at most this share of the way to the next sample. A fixed distance alone would not do:
# pictures from a fixed camera are all close to each other.
_GAP = 0.45
_CHANCE_PAIRS = 0.02  # how many distinct pairs may pass for copies, on average
_AT_ONCE = 256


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


def _nearest_outside(x: Points, rows: np.ndarray, grouping: Grouping) -> np.ndarray:
    halves, nearest = np.square(x).sum(1) / 2, []
    for chunk in np.split(rows, range(_AT_ONCE, len(rows), _AT_ONCE)):
        closeness = x[chunk] @ x.T
        closeness -= halves
        closeness[grouping[chunk, None] == grouping] = -np.inf
        nearest.append(closeness.argmax(1))
    return np.concatenate(nearest)


def _links(x: Points, rows: np.ndarray, farthest: float) -> Iterator[tuple[float, int, int]]:
    """Borůvka's shortest spanning links, from `rows` until each cluster's next link is long."""
    grouping = np.arange(len(x))
    while len(rows) and grouping.any():
        others = _nearest_outside(x, rows, grouping)
        lengths = np.linalg.norm(x[rows] - x[others], axis=1)
        order = np.argsort(lengths, kind="stable")
        best = order[firsts(grouping[rows[order]])]
        yield from zip(lengths[best], rows[best], others[best], strict=True)
        short = best[lengths[best] < farthest]
        grouping = merged(grouping, connected(len(x), rows[short], others[short]))
        rows = np.flatnonzero(np.isin(grouping, grouping[rows[short]]))


def _isolated(x: Points, rows: np.ndarray, farthest: float) -> Iterator[tuple[list[int], float]]:
    """Yield tight clusters of any size, small ones first, with their longest link over the gap."""
    leader, longest = np.arange(len(x)), np.zeros(len(x))
    members = [[row] for row in range(len(x))]
    for length, *ends in sorted(_links(x, rows, farthest)):
        small, large = sorted(leader[ends], key=lambda side: len(members[side]))
        if small == large:
            continue
        for side in (small, large):
            if members[side][1:] and longest[side] < min(farthest, _GAP * length):
                yield list(members[side]), longest[side] / length
        leader[members[small]], longest[large] = large, length
        members[large] += members[small]


def _telling_gap(x: Points) -> float:
    """Among points that vary in d ways, a share g^d is by chance g times nearer to one than to the
    next. So few ways need a wider gap. d comes from the second and sixth neighbours' distances."""
    from scipy.spatial.distance import cdist

    if len(x) < 8:
        return _GAP
    distances = np.partition(cdist(x[:: -(-len(x) // 200)], x), (2, 6), axis=1) + 1e-12
    per_way = np.median(np.log(distances[:, 6] / distances[:, 2])) / 1.2
    return (_CHANCE_PAIRS / len(x)) ** per_way


def near_copies(x: Points, labels: np.ndarray, farthest: float, start: int = 0) -> Grouping:
    """Group distinct rows that are far closer to each other than to any other.

    Only groups that hold a row from `start` on are looked for.
    """
    if not 2 < len(x) <= MOST_FOR_NEAR_COPIES:
        return np.arange(len(x))
    x = np.asarray(x - np.median(x, axis=0), np.float32)
    _, label, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    found = []
    for rows, ratio in _isolated(x, np.arange(start, len(x)), farthest):
        # A cluster that is much of its class is one of that class's looks, and no set of copies.
        if len(rows) <= class_sizes[label[min(rows)]] / (2 if len(rows) <= 8 else 5):
            found.append((rows, ratio))

    def within(gap: float) -> Grouping:
        grouping = np.arange(len(x))
        for rows, ratio in found:
            if ratio < gap:
                grouping[rows] = min(rows)
        return grouping

    return within(_telling_gap(x[firsts(within(_GAP))]) if found else _GAP)
