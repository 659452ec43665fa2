"""The combination head: a weighted mean of the exits' uncertainties (Eq. 6 and 8)."""

import warnings

import numpy as np
from jaxtyping import Bool, Float


def fit_weights(
    uncertainties: Float[np.ndarray, "images exits"], switches: Bool[np.ndarray, " images"]
) -> Float[np.ndarray, " exits"]:
    """Return r / sum(r), with r from a logistic regression whose intercept is dropped.

    Single weights may be negative. Where the regression is undefined, or dividing by its sum
    would reverse the ranking, the exits are weighted equally, with a warning.
    """
    # Imported here because it takes a second, and prediction does not need it.
    from sklearn.linear_model import LogisticRegression

    if switches.all() or not switches.any():
        reason = f"{'every' if switches.any() else 'no'} hold-out image switched its prediction"
    else:
        regression = LogisticRegression(max_iter=1000)
        weights = regression.fit(uncertainties.astype(np.float64), switches).coef_[0]
        if weights.sum() > 1e-6 * np.abs(weights).sum():
            return (weights / weights.sum()).astype(np.float32)
        reason = "the fitted weights sum to zero or less"
    warnings.warn(f"{reason}, so the exits are weighted equally", stacklevel=2)
    exits = uncertainties.shape[1]
    return np.full(exits, 1 / exits, np.float32)
