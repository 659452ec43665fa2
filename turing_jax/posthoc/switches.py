"""The proxy labels of the combination head."""

import numpy as np
from jaxtyping import Bool, Float


def prediction_switches(
    exit_logits: Float[np.ndarray, "exits images classes"],
) -> Bool[np.ndarray, " images"]:
    """True where any two neighbouring exits predict different classes (Eq. 7)."""
    predictions = exit_logits.argmax(-1)
    return (predictions[1:] != predictions[:-1]).any(0)
