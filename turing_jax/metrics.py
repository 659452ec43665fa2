"""Detection and calibration figures, in float64. Higher scores are more uncertain."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy  # its parts load when first used, which prediction is spared
from jaxtyping import Bool, Float

from turing_jax.errors import TuringError

ECE_BINS = 15

THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.99, 1.0)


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
    from sklearn.metrics import roc_curve  # slow to import, and prediction needs none of it

    return roc_curve(*_joined(inside, outside, name), drop_intermediate=False)[:2]


def detection(inside: np.ndarray, outside: np.ndarray, name: str = "given") -> dict[str, float]:
    """How well a score separates two sets. `outside` is the positive class."""
    from sklearn.metrics import auc, average_precision_score

    positive, scores = _joined(inside, outside, name)
    id_flagged, ood_flagged = roc(inside, outside)
    return {
        "auroc": float(auc(id_flagged, ood_flagged)),
        "average_precision_ood": float(average_precision_score(positive, scores)),
        "average_precision_id": float(average_precision_score(~positive, -scores)),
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
    area = {"aurc": float(risk_coverage(_checked(scores, name), wrong)[1].mean())}
    if wrong.any() and not wrong.all():
        return detection(scores[~wrong], scores[wrong], name) | area
    return area


def reliability(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the share of images, mean confidence and accuracy of each occupied bin."""
    bins = np.clip(np.ceil(confidence * ECE_BINS).astype(int) - 1, 0, ECE_BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    means = (np.bincount(bins, values)[used] / counts[used] for values in (confidence, correct))
    return counts[used] / len(bins), *means


def losses(
    logits: np.ndarray, labels: np.ndarray, prediction: np.ndarray | None = None
) -> np.ndarray:
    """For each image: whether it is right, its negative log-likelihood, its Brier score summed
    over classes, and its confidence."""
    log_probabilities = scipy.special.log_softmax(_checked(logits, "class"), axis=-1)
    prediction = logits.argmax(-1) if prediction is None else prediction
    of_label, of_prediction = log_probabilities[np.arange(len(labels)), [labels, prediction]]
    brier = np.exp(2 * log_probabilities).sum(-1) - 2 * np.exp(of_label) + 1
    return np.column_stack([prediction == labels, -of_label, brier, np.exp(of_prediction)])


def summed_up(per_image: np.ndarray) -> dict[str, float]:
    """From `losses` to accuracy, NLL, the Brier score summed over classes, and ECE."""
    shares, confidence, accuracy = reliability(per_image[:, 3], per_image[:, 0])
    means = dict(zip(("accuracy", "nll", "brier"), per_image.mean(0).tolist(), strict=False))
    return means | {"ece": float(shares @ np.abs(confidence - accuracy))}


def confusion(labels: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    """Counts, with a row for each true class."""
    return np.bincount(labels * classes + prediction, minlength=classes**2).reshape(classes, -1)


def by_class(
    labels: np.ndarray,
    prediction: np.ndarray,
    flagged: np.ndarray,
    classes: int,
    groups: np.ndarray,
    of_unknown: np.ndarray,
) -> list[dict[str, float | None]]:
    """A share of no images is None. `of_unknown` are the predictions for images of no class."""
    counted = labels, np.r_[prediction, of_unknown], labels[labels == prediction], labels[flagged]
    in_groups = np.unique(np.c_[labels, groups], axis=0)[:, 0]
    counts = (np.bincount(each, minlength=classes).tolist() for each in (*counted, in_groups))
    return [
        {
            "images": images,
            "groups": independent,
            "recall": right / images if images else None,
            "precision": right / predicted if predicted else None,
            "flagged": alarms / images if images else None,
        }
        for images, predicted, right, alarms, independent in zip(*counts, strict=True)
    ]


def interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share of `count` images."""
    z2 = 1.959964**2 / count
    centre, half = share + z2 / 2, (z2 * (share * (1 - share) + z2 / 4)) ** 0.5
    return max(0.0, (centre - half) / (1 + z2)), min(1.0, (centre + half) / (1 + z2))


def early_exit_curve(
    confidences: Float[np.ndarray, "images heads"],
    right: Bool[np.ndarray, "images heads"],
    work: Sequence[float],
    thresholds: Iterable[float] = THRESHOLDS,
) -> list[dict[str, float]]:
    """Where no head reaches the threshold, all the work is done, and the most confident answers."""
    points = []
    for threshold in thresholds:
        reached = confidences >= np.float32(threshold)
        stop = np.where(reached.any(1), reached.argmax(1), len(work) - 1)
        answering = np.where(reached.any(1), stop, confidences.argmax(1))
        accuracy = float(right[np.arange(len(right)), answering].mean())
        done = float(np.take(work, stop).mean())
        points.append({"threshold": threshold, "accuracy": accuracy, "work": done})
    return points
