"""Temperature scaling (Guo et al. 2017)."""

import numpy as np
import scipy
from jaxtyping import Float, Int

_RANGE = (0.01, 100.0)
_MOST_LOGITS = 2**22


def enough_rows(images: int, classes: int) -> slice:
    """One number needs no more logits than these."""
    return slice(None, None, -(-images // max(1, _MOST_LOGITS // classes)))


def fit_temperature(
    logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]
) -> float:
    """Return the T that minimises the negative log-likelihood of softmax(logits / T).

    One more error is assumed than was seen, in favour of the runner-up. A small set with no error
    would otherwise ask for certainty.
    """
    if logits.shape[1] < 2:
        return 1.0
    rows = enough_rows(*logits.shape)
    wide, labels = logits[rows].astype(np.float64), labels[rows]
    assumed = 1 / (len(labels) + 2)
    runner_up = np.partition(wide, -2, axis=1)[:, -2]
    target = ((1 - assumed) * wide[np.arange(len(labels)), labels] + assumed * runner_up).mean()

    def loss(log_temperature: float) -> float:
        sharpness = np.exp(-log_temperature)
        return scipy.special.logsumexp(sharpness * wide, axis=-1).mean() - sharpness * target

    best = scipy.optimize.minimize_scalar(loss, bounds=np.log(_RANGE), method="bounded")
    return float(np.exp(best.x))
