"""Gaussian-process regression in closed form, with what it would say of each row left out.

The kernel is exp(-|a - b|^2 / 2). Both forms predict alike from their stored points: with k the
kernel to them, the mean is k `weights` and the variance is 1 - |k `root`|^2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy  # its parts load when first used, which prediction is spared
from jaxtyping import Float, Int

from turing_jax.runtime.spill import Spilled

Rows = Float[np.ndarray, "rows dims"]
Indices = Int[np.ndarray, " rows"]

_AT_ONCE = 2048
_JITTER = 1e-3


class Solution(NamedTuple):
    weights: Float[np.ndarray, "points classes"]
    root: Float[np.ndarray, "points points"]
    left_out_mean: Float[np.ndarray, "rows classes"] | Spilled
    left_out_variance: Float[np.ndarray, " rows"]


def kernel(a: Rows, b: Rows) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    exponent = a @ b.T
    exponent -= np.square(a).sum(1)[:, None] / 2
    exponent -= np.square(b).sum(1) / 2
    return np.exp(exponent, out=exponent)


def _shared(groups: Indices) -> Iterator[np.ndarray]:
    """The rows of each group that has more than one."""
    order = np.argsort(groups, kind="stable")
    each = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    return (rows for rows in each if len(rows) > 1)


def _one_hot(labels: Indices, classes: int) -> "scipy.sparse.csr_array":
    return scipy.sparse.csr_array(
        (np.ones(len(labels)), (np.arange(len(labels)), labels)), (len(labels), classes)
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
    for rows in _shared(groups):
        block = np.linalg.inv(root[rows] @ root[rows].T)
        errors[rows], spread[rows] = block @ weights[rows], np.diag(block)
    errors[np.arange(len(x)), labels] -= 1
    return Solution(weights, root, -errors.astype(np.float32), spread - ridge)


def solve_through(
    points: Rows, x: Rows, labels: Indices, classes: int, groups: Indices, ridge: float
) -> Solution:
    """The same through inducing `points` (Seeger et al. 2003), at a cost linear in the rows.

    It is linear regression on features whose products are the kernel as seen through the points,
    plus the variance that they miss. The points stay when a row is left out.
    """
    inner = kernel(points, points) + _JITTER * np.eye(len(points))
    whiten = scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(inner))[0]
    gram, moments = np.zeros_like(inner), np.zeros((len(points), classes), np.float32)
    for rows in _chunks(len(x)):
        k = kernel(x[rows], points)
        gram += k.T @ k
        present, local = np.unique(labels[rows], return_inverse=True)
        moments[:, present] += (_one_hot(local, len(present)).T @ k).T
    strengths, axes = scipy.linalg.eigh(whiten.T @ gram @ whiten, driver="evd")
    strengths = strengths.clip(0)
    # In this basis the hat matrix is B B^T, with B = k `basis`.
    basis = whiten @ axes / np.sqrt(strengths + ridge)
    projected = np.empty_like(moments)
    for columns in _chunks(classes):
        projected[:, columns] = basis.T @ moments[:, columns]
    mean, variance = Spilled(len(x), classes), np.empty(len(x))

    def leave_out(rows: slice | np.ndarray, together: bool) -> None:
        b = kernel(x[rows], points) @ basis
        own = np.arange(len(b)), labels[rows]
        errors = b.astype(np.float32) @ projected
        errors[own] -= 1
        if not together:
            growth = 1 / (1 - np.square(b).sum(1))
            errors *= growth[:, None]
        elif len(b) <= len(points):
            block = np.linalg.inv(np.eye(len(b)) - b @ b.T)
            errors, growth = block @ errors, np.diag(block)
        else:  # Woodbury's identity, so that no matrix grows with the square of a large group
            carried = b @ np.linalg.inv(np.eye(len(points)) - b.T @ b)
            errors, growth = errors + carried @ (b.T @ errors), 1 + (carried * b).sum(1)
        missed = 1 - np.square(b) @ (strengths + ridge)
        errors[own] += 1
        mean[rows], variance[rows] = errors, missed + ridge * (growth - 1)

    for rows in _chunks(len(x)):
        leave_out(rows, together=False)
    for members in _shared(groups):
        leave_out(members, together=True)
    weights = np.matmul(basis.astype(np.float32), projected, out=moments)
    return Solution(weights, basis * np.sqrt(strengths), mean, variance)
