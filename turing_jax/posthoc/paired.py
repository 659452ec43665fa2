"""Whether one model is right more often than another, on the same samples."""

import numpy as np
import scipy

from turing_jax.grouping import group_sizes

LEVEL = 0.05


def sign_flip_p(sums: np.ndarray) -> float:
    """The exact chance of so large a total, were each whole number's sign a toss of a coin.

    Where all are 1, 0 or -1, this is McNemar's exact test.
    """
    chances = np.ones(1)  # of each total of those that fall positive
    for size, count in zip(*np.unique(abs(sums[sums != 0]), return_counts=True), strict=True):
        own = np.zeros(size * count + 1)
        own[::size] = scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = np.convolve(chances, own)
    smaller = min(sums[sums > 0].sum(), -sums[sums < 0].sum())
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def difference(right: np.ndarray, other_right: np.ndarray, groups: np.ndarray) -> dict:
    """The difference in accuracy, with its 95% interval and p-value. A group is one draw.

    The interval adds a group that favours each side, so that it holds when few samples differ
    (Bonett and Price 2012).
    """
    group, sizes = group_sizes(groups)
    sums = np.bincount(group, right.astype(int) - other_right).round().astype(int)
    usual = sizes.mean()
    gains, sizes = np.r_[sums, usual, -usual], np.r_[sizes, usual, usual]
    middle = gains.sum() / sizes.sum()
    margin = 1.96 * np.linalg.norm(gains - middle * sizes) / sizes.sum()
    return {
        "images": len(right),
        "accuracy": float(right.mean()),
        "other_accuracy": float(other_right.mean()),
        "difference": float(sums.sum() / len(right)),
        "interval": np.clip([middle - margin, middle + margin], -1, 1).tolist(),
        "p_value": sign_flip_p(sums),
    }


def outcome(found: dict, tries: int = 1) -> str:
    """Of one among `tries` comparisons, any of which might have stood out by chance."""
    low, high = found["interval"]
    if found["p_value"] > LEVEL / tries or low <= 0 <= high:
        return "not told apart"
    return "better" if low > 0 else "worse"
