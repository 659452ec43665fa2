"""The Laplace posterior of a random-feature Gaussian process, summed in float64."""

import numpy as np
from jaxtyping import Float

from turing_jax.errors import TuringError


def inverse_root(matrix: Float[np.ndarray, "n n"], name: str) -> Float[np.ndarray, "n n"]:
    """Return R with R R^T = matrix^-1, so that x^T matrix^-1 x = ||x R||^2."""
    if not np.isfinite(matrix).all():
        raise TuringError(f"{name} is not finite, so the network's outputs are not")
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix)).T
    except np.linalg.LinAlgError as error:
        raise TuringError(f"{name} is not positive definite") from error


class Precision:
    """P = ridge I + sum of phi phi^T."""

    def __init__(self, features: int, ridge: float) -> None:
        self.ridge = ridge
        self.matrix = ridge * np.eye(features)

    def add(self, phi: Float[np.ndarray, "images features"]) -> None:
        wide = phi.astype(np.float64)
        self.matrix += wide.T @ wide

    def covariance_root(self) -> Float[np.ndarray, "features features"]:
        """Return R with ||phi R||^2 = ridge phi^T P^-1 phi."""
        root = inverse_root(self.matrix, f"the GP precision at gp.ridge={self.ridge}")
        return (np.sqrt(self.ridge) * root).astype(np.float32)
