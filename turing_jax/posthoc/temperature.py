"""Temperature scaling (Guo et al. 2017). The only use of the hold-out's labels."""

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

# With no errors on the hold-out the best temperature is zero, so the search is bounded.
_RANGE = (0.05, 20.0)


def fit_temperature(
    logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]
) -> float:
    """Return the T that minimises the negative log-likelihood of softmax(logits / T)."""

    def loss(log_temperature: float) -> float:
        scaled = log_softmax(logits.astype(np.float64) / np.exp(log_temperature), axis=-1)
        return -scaled[np.arange(len(labels)), labels].mean()

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_RANGE), method="bounded").x))
