"""Gaussian-process regression in closed form, with what it would say of each row left out.

The kernel is exp(-|a - b|^2 / 2). Both forms predict alike from their stored points: with k the
kernel to them, the mean is k `weights` and the variance is 1 - |k `root`|^2. A row's target is
1 for its class and 0 for the others; with the label -1, it is 0 for all.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy  # its parts load when first used, which prediction is spared
from jaxtyping import Float, Int

from turing_jax.runtime.tables import empty_table

Rows = Float[np.ndarray, "rows dims"]
Indices = Int[np.ndarray, " rows"]

_AT_ONCE = 2048
_JITTER = 1e-3  # so that near-equal inducing points can still be factorised


class Solution(NamedTuple):
    weights: Float[np.ndarray, "points classes"]
    root: Float[np.ndarray, "points points"]
    left_out_mean: Any  # a table of (rows, classes)
    left_out_variance: Float[np.ndarray, " rows"]


def kernel(a: Rows, b: Rows) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    exponent = a @ b.T
    exponent -= np.square(a).sum(1)[:, None] / 2
    exponent -= np.square(b).sum(1) / 2
    return np.exp(exponent, out=exponent)


def relative_kernel(distances: Any) -> tuple[Any, Any]:
    """The least squared distance, and the kernel over its largest value, which cannot underflow."""
    least = distances.min(-1)
    return least, distances.__array_namespace__().exp((least[:, None] - distances) / 2)


def times(root: Any) -> Callable[[Any], Any]:
    """The `whiten` of a stored root."""
    return lambda k: k @ root


def variance_gaps(distances: Any, whiten: Callable[[Any], Any]) -> Any:
    """-log(1 - variance), where variance = 1 - k^T (K + ridge I)^-1 k = 1 - |whiten(k)|^2.

    `distances` are squared, to the stored points. The variance stops at 1. This goes on rising, so
    that far rows stay ranked.
    """
    xp, (least, k) = distances.__array_namespace__(), relative_kernel(distances)
    return least - xp.log(xp.square(whiten(k)).sum(-1) + 1e-30)


def _members(groups: Indices) -> list[np.ndarray]:
    """The rows of each group."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def _one_hot(labels: Indices, classes: int) -> "scipy.sparse.csr_array":
    return scipy.sparse.csr_array(
        (np.float64(labels >= 0), (np.arange(len(labels)), labels.clip(0))), (len(labels), classes)
    )


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _AT_ONCE) for start in range(0, count, _AT_ONCE))


def solve_exactly(
    x: Rows, labels: Indices, classes: int, groups: Indices, ridge: float
) -> Solution:
    """With A = (K + ridge I)^-1, leaving out a group g gives Y_g - A_gg^-1 (A Y)_g as its mean,
    and the diagonal of A_gg^-1 less the ridge as its variance."""
    matrix = kernel(x, x)
    matrix[np.diag_indices(len(x))] += ridge
    factor = scipy.linalg.cholesky(matrix, overwrite_a=True)
    root = scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)[0]
    weights = root @ (_one_hot(labels, classes).T @ root).T
    spread = 1 / np.square(root).sum(1)
    errors = weights * spread[:, None]
    for rows in (rows for rows in _members(groups) if len(rows) > 1):
        block = np.linalg.inv(root[rows] @ root[rows].T)
        errors[rows], spread[rows] = block @ weights[rows], np.diag(block)
    errors[np.arange(len(x)), labels] -= labels >= 0
    return Solution(weights, root, -errors.astype(np.float32), spread - ridge)


def _apart_from(x: Rows, directions: Rows) -> Rows:
    axes = np.linalg.qr(directions.T)[0]
    return x - x @ axes @ axes.T


def _refitted(b: Rows, errors: Rows) -> tuple[Rows, np.ndarray]:
    """A group's errors, and the growth of its variances, once it is left out of a regression."""
    if len(b) <= b.shape[1]:
        block = np.linalg.inv(np.eye(len(b)) - b @ b.T)
        return block @ errors, np.diag(block)
    # Woodbury's identity, so that no matrix grows with the square of a large group.
    carried = b @ np.linalg.inv(np.eye(b.shape[1]) - b.T @ b)
    return errors + carried @ (b.T @ errors), 1 + (carried * b).sum(1)


def solve_through(
    stored: Indices, x: Rows, labels: Indices, classes: int, groups: Indices, ridge: float
) -> Solution:
    """The same through the `stored` rows as inducing points (Seeger et al. 2003), at linear cost.

    It is linear regression on features whose products are the kernel as seen through the points,
    plus the variance that they miss. A group's points leave with it, by a projection.
    """
    points = x[stored]
    inner = kernel(points, points) + _JITTER * np.eye(len(points))
    whiten = scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(inner))[0]
    gram, moments = np.zeros_like(inner), np.zeros((len(points), classes), np.float32)
    for part in _chunks(len(x)):
        k = kernel(x[part], points)
        gram += k.T @ k
        present = np.unique(labels[part].clip(0))
        moments[:, present] += (_one_hot(labels[part], classes)[:, present].T @ k).T
    strengths, axes = scipy.linalg.eigh(whiten.T @ gram @ whiten, driver="evd")
    strengths = strengths.clip(0)
    # In this basis the hat matrix is B B^T, with B = k `basis`.
    basis = whiten @ axes / np.sqrt(strengths + ridge)
    projected = np.empty_like(moments)
    for columns in _chunks(classes):
        projected[:, columns] = basis.T @ moments[:, columns]
    mean, variance = empty_table(len(x), classes), np.empty(len(x))

    stretch, members, of_points = np.sqrt(strengths + ridge), _members(groups), groups[stored]
    ends = np.cumsum([len(rows) for rows in members])
    for chunk in _members((ends - 1) // _AT_ONCE):
        rows = np.concatenate([members[at] for at in chunk])
        places, b = _members(groups[rows]), kernel(x[rows], points) @ basis
        whitened, own = b * stretch, (np.arange(len(rows)), labels[rows])
        for at in places:
            if len(its_points := basis[of_points == groups[rows[at[0]]]]):
                b[at] = _apart_from(b[at], its_points)
                whitened[at] = _apart_from(whitened[at], its_points * stretch)
        errors, growth = b.astype(np.float32) @ projected, np.empty(len(rows))
        errors[own] -= labels[rows] >= 0
        alone = np.array([at[0] for at in places if len(at) == 1], int)
        growth[alone] = 1 / (1 - np.square(b).sum(1)[alone])
        errors[alone] *= growth[alone, None]
        for at in (at for at in places if len(at) > 1):
            errors[at], growth[at] = _refitted(b[at], errors[at])
        errors[own] += labels[rows] >= 0
        mean[rows], variance[rows] = errors, 1 - np.square(whitened).sum(1) + ridge * (growth - 1)
    weights = np.matmul(basis.astype(np.float32), projected, out=moments)
    return Solution(weights, basis * np.sqrt(strengths), mean, variance)


def solve(
    stored: Indices, x: Any, labels: Indices, classes: int, groups: Indices, ridge: float
) -> Solution:
    """Exactly, where all rows are `stored`."""
    if len(stored) == len(labels):
        return solve_exactly(x[:], labels, classes, groups, ridge)
    return solve_through(stored, x, labels, classes, groups, ridge)
