"""Users' samples for a saved model: read as its own were, identified, and new to it."""

import warnings
from collections import Counter

import numpy as np

from turing_jax.data.classes import (
    UNKNOWN,
    among,
    class_indices,
    composed,
)
from turing_jax.data.discovery.manifest import Hints
from turing_jax.data.groups import choose_grouper, list_copies, matched
from turing_jax.data.samples import Ledger, Samples
from turing_jax.deploy.saved_model import Contents
from turing_jax.errors import TuringError, some
from turing_jax.posthoc.neighbours import unit


def _in_bank(model: Contents, samples: Samples) -> np.ndarray:
    """A model without fingerprints still knows the features that `knn` keeps."""
    warnings.warn(
        "this model stores no fingerprints, and recognises only the training images that its "
        "detector knn keeps; run its training command again",
        stacklevel=5,
    )
    if not model.scorer.detectors.remembers:
        return np.zeros(len(samples), bool)
    found = model.outputs_of(("features", "nearest"), samples)
    closest = model.scorer.detectors.knn["bank"][found["nearest"][:, 0]]  # type: ignore[attr-defined]
    return np.linalg.norm(unit(found["features"]) - closest, axis=1) < 1e-4


def _classes(model: Contents) -> list[str]:
    return [composed(str(name)) for name in model.description.class_names]


def hints_for(model: Contents) -> Hints:
    return Hints.of(model.description.config)._replace(layout="auto", classes=set(_classes(model)))


def identified(model: Contents, samples: Samples, role: str) -> Samples:
    """With their copies, groups, and classes' indices. The labels as given become their `kinds`."""
    reader, pattern = model.description.reader, model.description.config.data.groups
    classes = _classes(model)
    if samples.labels is not None:
        names = [composed(str(n)) for n in samples.labels.tolist()]
        # In calibration, a folder of another name is not taken for a model's only class.
        match = among if role == "val" and len(classes) == 1 else model.kind.match_labels
        samples = samples.but(labels=class_indices(names, classes, match), kinds=np.array(names))
    elif not classes[1:]:
        samples = samples.but(labels=np.zeros(len(samples), int))
    samples = samples.completed()
    if pattern and not any(samples.groups):
        samples = samples.but(groups=matched(samples.names, pattern))
    return identified(samples, reader, choose_grouper(samples, classes))[0]


def seen_by(model: Contents, samples: Samples) -> np.ndarray:
    seen = model.seen.holds(samples, model.description.reader)
    seen |= False if model.fingerprinted else _in_bank(model, samples)
    return np.isin(samples.copies, samples.copies[seen])


def unseen(samples: Samples, seen: np.ndarray, where: str, ledger: Ledger) -> Samples:
    if seen.all():
        raise TuringError(
            f"all {len(samples)} images have already fitted or calibrated this model, or are "
            "copies of such, so any figure from them would be false; give it new ones"
        )
    samples = ledger.without(samples, seen, where, "seen")
    list_copies(samples, ledger, where)
    return samples


def unknown_in(samples: Samples) -> dict[str, int]:
    """The count of each class that the model lacks."""
    lacking = samples.labels == UNKNOWN
    return dict(Counter(samples.kinds[lacking].tolist())) if lacking.any() else {}


def warn_of_unknown(unknown: dict[str, int], fate: str) -> None:
    if unknown:
        listed = some([f"{name} ({count})" for name, count in unknown.items()], 20)
        warnings.warn(f"the model lacks these classes, which {fate}: {listed}", stacklevel=3)
