"""Blocks of unfamiliar samples that are like each other, as those of a new class are."""

import numpy as np

from turing_jax.posthoc.neighbours import unit

NO_BLOCK = -1
_FEWEST, _MOST_CLUSTERED, _AT_ONCE = 3, 2000, 1024
_SAME_WAY = 0.85  # between unit vectors: 50 degrees


def _closest(x: np.ndarray, others: np.ndarray) -> np.ndarray:
    pieces = np.split(x, range(_AT_ONCE, len(x), _AT_ONCE))
    return np.concatenate([(piece @ others.T).max(1) for piece in pieces])


def with_their_like(x: np.ndarray, flagged: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The flagged, and those that lie nearer to one of them than to any training sample.

    A new class that resembles a known one is flagged only in part. All vectors have length 1.
    """
    if not (flagged.any() and len(known)):
        return flagged
    return flagged | (_closest(x, x[flagged]) > _closest(x, known))


def blocks_of(x: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """A number for each row, by its direction from the training samples' `centre`.

    Ward's clusters are pure but small, so those whose middles point the same way are then joined.
    """
    from sklearn.cluster import AgglomerativeClustering

    if len(x) < _FEWEST:
        return np.full(len(x), NO_BLOCK)
    x, chosen = unit(x - centre), slice(None, None, -(-len(x) // _MOST_CLUSTERED))
    count = max(2, round((len(x[chosen]) / 2) ** 0.5))
    own = AgglomerativeClustering(count).fit_predict(x[chosen])
    middles = unit(np.array([x[chosen][own == cluster].mean(0) for cluster in range(count)]))
    clusters = (x @ middles.T).argmax(1)
    clusters[chosen] = own
    joining = AgglomerativeClustering(None, linkage="complete", distance_threshold=_SAME_WAY)
    blocks = joining.fit_predict(middles)[clusters]
    return np.where(np.bincount(blocks)[blocks] < _FEWEST, NO_BLOCK, blocks)
