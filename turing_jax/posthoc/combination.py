"""The combination head: a weighted mean of the exits' uncertainties (Eq. 6 and 8)."""

import numpy as np
from jaxtyping import Bool, Float

from turing_jax.errors import warn

_FOLDS = 5


def why_equal(switched: float) -> str:
    """The cause of equal weights, where this share of the hold-out switched."""
    causes = {0.0: "no hold-out image switched", 1.0: "every hold-out image switched"}
    if switched in causes:
        return f"{causes[switched]} its prediction, so the exits are weighted equally"
    return "the fitted weights sum to zero or less, so the exits are weighted equally"


def _coefficients(x: np.ndarray, switches: np.ndarray, cross_validated: bool) -> np.ndarray:
    # Imported here because it takes a second, and prediction does not need it.
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    regression = LogisticRegression(max_iter=1000)
    if not cross_validated or np.bincount(switches).min() < _FOLDS:
        return regression.fit(x, switches).coef_[0]
    # The search of LogisticRegressionCV, whose own arguments differ between releases.
    search = GridSearchCV(regression, {"C": np.logspace(-4, 4, 10)}, cv=_FOLDS)
    return search.fit(x, switches).best_estimator_.coef_[0]


def fit_weights(
    uncertainties: Float[np.ndarray, "images exits"],
    switches: Bool[np.ndarray, " images"],
    cross_validated: bool = False,
) -> Float[np.ndarray, " exits"]:
    """Return r / sum(r), with r from a logistic regression whose intercept is dropped.

    Single weights may be negative. Where the regression is undefined, or dividing by its sum
    would reverse the ranking, the exits are weighted equally, with a warning.
    """
    if switches.any() and not switches.all():
        weights = _coefficients(uncertainties.astype(np.float64), switches, cross_validated)
        if weights.sum() > 1e-6 * np.abs(weights).sum():
            return (weights / weights.sum()).astype(np.float32)
    warn(why_equal(float(switches.mean())))
    exits = uncertainties.shape[1]
    return np.full(exits, 1 / exits, np.float32)
