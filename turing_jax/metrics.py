"""Detection and calibration figures, in float64. Higher scores are more uncertain."""

import numpy as np
from scipy.special import log_softmax
from sklearn import metrics

from turing_jax.errors import TuringError

ECE_BINS = 15


def _checked(scores: np.ndarray, name: str) -> np.ndarray:
    scores = np.asarray(scores, np.float64)
    if not scores.size:
        raise TuringError(f"the {name} scores are empty")
    if not np.isfinite(scores).all():
        raise TuringError(f"the {name} scores hold NaN or infinity")
    return scores


def _joined(inside: np.ndarray, outside: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    inside, outside = _checked(inside, f"{name} in-distribution"), _checked(outside, f"{name} OOD")
    return np.arange(len(inside) + len(outside)) >= len(inside), np.concatenate([inside, outside])


def roc(inside: np.ndarray, outside: np.ndarray, name: str = "given") -> tuple[np.ndarray, ...]:
    """Return the shares of ID and of OOD images flagged, at every threshold from high to low."""
    return metrics.roc_curve(*_joined(inside, outside, name), drop_intermediate=False)[:2]


def detection(inside: np.ndarray, outside: np.ndarray, name: str = "given") -> dict[str, float]:
    """How well a score separates two sets. `outside` is the positive class."""
    positive, scores = _joined(inside, outside, name)
    id_flagged, ood_flagged = roc(inside, outside)
    return {
        "auroc": float(metrics.auc(id_flagged, ood_flagged)),
        "average_precision_ood": float(metrics.average_precision_score(positive, scores)),
        "average_precision_id": float(metrics.average_precision_score(~positive, -scores)),
        # Both of these are called FPR95 elsewhere.
        "ood_accepted_at_95_id_kept": float(1 - ood_flagged[id_flagged <= 0.05 + 1e-12].max()),
        "id_flagged_at_95_ood_caught": float(id_flagged[ood_flagged >= 0.95 - 1e-12].min()),
    }


def risk_coverage(scores: np.ndarray, wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the share answered, most certain first, and the error rate among those.

    Tied images share their errors, so that the order of the file does not matter.
    """
    _, group, sizes = np.unique(_checked(scores, "given"), return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(group, weights=wrong) / sizes, sizes)
    answered = np.arange(1, len(errors) + 1)
    return answered / len(errors), np.cumsum(errors) / answered


def error_detection(scores: np.ndarray, wrong: np.ndarray, name: str = "given") -> dict[str, float]:
    """Detection with wrong predictions as positives, and the area under risk against coverage.

    Where all predictions are right, or all wrong, only that area is defined.
    """
    figures = {"aurc": float(risk_coverage(_checked(scores, name), wrong)[1].mean())}
    if wrong.any() and not wrong.all():
        return detection(scores[~wrong], scores[wrong], name) | figures
    return figures


def reliability(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the share of images, mean confidence and accuracy of each occupied bin."""
    bins = np.clip(np.ceil(confidence * ECE_BINS).astype(int) - 1, 0, ECE_BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    means = (np.bincount(bins, values)[used] / counts[used] for values in (confidence, correct))
    return counts[used] / len(bins), *means


def classification(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Accuracy, negative log-likelihood, the Brier score summed over classes, and ECE."""
    log_probabilities = log_softmax(_checked(logits, "class"), axis=-1)
    probabilities = np.exp(log_probabilities)
    of_label = log_probabilities[np.arange(len(labels)), labels]
    correct = logits.argmax(-1) == labels
    shares, confidence, accuracy = reliability(probabilities.max(-1), correct)
    return {
        "accuracy": float(correct.mean()),
        "nll": float(-of_label.mean()),
        "brier": float((np.square(probabilities).sum(-1) - 2 * np.exp(of_label) + 1).mean()),
        "ece": float(shares @ np.abs(confidence - accuracy)),
    }
