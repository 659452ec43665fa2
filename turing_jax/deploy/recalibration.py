"""A saved model's verdict, reset on a new site's ordinary images."""

import math
from dataclasses import replace
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from turing_jax.calibration.outliers import unknown_kind
from turing_jax.calibration.verdict import HEAD_OUTPUTS, PRODUCT, HeadOutputs, Verdict
from turing_jax.data.classes import DEFECTIVE, GOOD, UNKNOWN, UNLABELLED
from turing_jax.data.groups import FEWEST_SUBFOLDERS, Fingerprints
from turing_jax.data.samples import ExclusionLog, Samples
from turing_jax.errors import TuringError, some, warn
from turing_jax.evaluation import assessment
from turing_jax.heads.scorer import Scored
from turing_jax.posthoc.neighbours import unit
from turing_jax.runtime.process import note
from turing_jax.serialization.saved_model import ModelState

Model = TypeVar("Model", bound=ModelState)

_FEWEST_GROUPS = 5  # as in training; these keep a rate of 1 in 6
_AMPLE = 40  # images; with fewer, the oddest one is the threshold, or has a large part in it
_MOSTLY_FLAGGED = 0.5  # past this share, the site as a whole is unlike the old one
_LEAST_FALL = 0.03  # in accuracy or confidence, that is worth a warning
_ASSUMED_ACCURACY = 0.9  # of a model that was calibrated without labels
_LEAST_SKILL, _LEAST_SURENESS = 0.45, 0.75  # as shares of the usual lead over guessing
_THE_RULE_ABOVE, _COLLAPSED_AT = 0.7, 0.9  # one class's share, before and now
_UTTERLY_FOREIGN = 10.0  # the median of the heads' evidence, in standard deviations
_ADVICE = "calibrating does not mend that; label images like these, and train on them"


def _fell(before: np.ndarray, after: np.ndarray) -> bool:
    """By more than chance, and by enough to matter."""
    if not len(before):
        return False
    chance = 2 * math.sqrt(before.var() / len(before) + after.var() / len(after))
    return before.mean() - after.mean() > max(_LEAST_FALL, chance)


def seems_to_guess(sureness: float, prediction: np.ndarray, former_labels: np.ndarray) -> bool:
    """On noise a network becomes unsure, or gives nearly all images one class that was no majority.

    Each sign is scaled to be 1 at its limit, and the two add up as a vector's parts do.
    """
    unsure, collapsed = max(0, 1 - sureness) / (1 - _LEAST_SURENESS), 0.0
    commonest = np.bincount(prediction).argmax()
    usual = np.sum(former_labels == commonest) / max(1, len(former_labels))
    if usual <= _THE_RULE_ABOVE:
        collapsed = max(0, (prediction == commonest).mean() - usual) / (_COLLAPSED_AT - usual)
    return math.hypot(unsure, collapsed) > 1


def _is_lost(verdict: Verdict, held: Scored) -> bool:
    """Whether the model tells nothing apart here, so that to let these pass is to let all pass."""
    (_, logits, prediction), found, labels = held.head, held.extra, held.samples.labels
    before, chance = verdict.labelled_images(), 1 / logits.shape[1]
    if (foreign := np.median(found["evidence"][:, -1]) > _UTTERLY_FOREIGN) or chance == 1:
        return bool(foreign)
    usual = 1 - before.wrong.mean() if len(before.wrong) else _ASSUMED_ACCURACY
    if labels[0] != UNLABELLED:
        return (prediction == labels).mean() - chance < _LEAST_SKILL * (usual - chance)
    sureness = (1 - found["doubt"].mean() - chance) / max(usual - chance, 1e-6)
    flagged = verdict.flagged(found["p_value"], verdict.default_rate).mean()
    return flagged > _MOSTLY_FLAGGED and seems_to_guess(sureness, prediction, before.label)


def _warn_if_far_off(verdict: Verdict, held: Scored) -> None:
    """The new verdict takes these images for ordinary, so this is the last chance to say it."""
    found, labels, before = held.extra, held.samples.labels, verdict.labelled_images()
    flagged = verdict.flagged(found["p_value"], verdict.default_rate).mean()
    note(f"The old verdict flags {flagged:.1%} of these {len(labels)} images")
    signs = [f"{flagged:.0%} of them were flagged"] if flagged > _MOSTLY_FLAGGED else []
    if _fell(1 - before.doubt, 1 - found["doubt"]):
        then, now = 1 - before.doubt.mean(), 1 - found["doubt"].mean()
        signs.append(f"mean confidence fell from {then:.2f} to {now:.2f}")
    if labels[0] != UNLABELLED and len(before.wrong) and held.head.logits.shape[1] > 1:
        right, then = held.head.prediction == labels, 1 - before.wrong.mean()
        note(f"Accuracy is {right.mean():.1%} on them, and was {then:.1%}")
        if _fell(1 - before.wrong, right):
            warn(f"accuracy has fallen from {then:.1%} to {right.mean():.1%}; {_ADVICE}")
    elif signs:
        warn(f"accuracy has probably fallen at this site: {' and '.join(signs)}; {_ADVICE}")


def _check_all_good(samples: Samples, unknown: dict[str, int], model: ModelState) -> None:
    """Of several folders, only one that is called good settles which are."""
    known = model.description.class_names if (samples.labels != UNKNOWN).any() else []
    others_are_defects = known == [GOOD] or model.task == "inspection"
    if known and (model.description.products or unknown and others_are_defects):
        return
    parents = {str(PurePath(name).parent) for name in samples.names}
    folders = sorted({*unknown, *map(str, known)} if unknown else parents)
    if 1 < len(folders) < FEWEST_SUBFOLDERS:
        raise TuringError(
            f"{some(folders)} may hold defects, which would become ordinary; give the folder "
            "of good images alone"
        )


def _ordinary(
    model: ModelState,
    images: Any,
    labels: Any,
    groups: Any,
    recurring: bool,
    exclusions: ExclusionLog,
) -> Samples:
    hints = assessment.hints_for(model)
    given = model.description.reader.read(images, labels, groups, "val", hints)
    samples = assessment.labelled_for(model, given, "val")
    # A site that numbers its groups from 0 does not mean the model's by that.
    recurring |= set(samples.group_names) == set(map(str, range(len(set(samples.group_names)))))
    unknown = assessment.unknown_in(samples)
    seen = assessment.seen_by(model, samples, recurring)
    samples = assessment.without_seen(samples, seen, "calibration", exclusions)
    one_class, foreign = not model.description.class_names[1:], (samples.labels == UNKNOWN).all()
    if labels is None and one_class:
        _check_all_good(samples, unknown, model)
    if model.task == "inspection" and (not foreign or labels is not None or DEFECTIVE in unknown):
        return samples
    if labels is None and foreign:
        note("None of these folders is a class of the model, so they are taken as unlabelled")
        return samples.replace(labels=np.full(len(samples), 0 if one_class else UNLABELLED))
    fate = "are left out" if one_class else "count as errors where they are accepted"
    assessment.warn_of_unknown(unknown, f"are not ordinary, and {fate}")
    return samples.select(samples.labels != UNKNOWN) if one_class else samples


def calibrate(model: Model, images: Any, labels: Any, groups: Any, recurring: bool) -> Model:
    exclusions, scorer = ExclusionLog(), nnx.clone(model.scorer)
    samples = _ordinary(model, images, labels, groups, recurring, exclusions)
    others = samples.select(samples.labels == UNKNOWN)
    samples = samples.select(samples.labels != UNKNOWN)
    if (count := len(set(samples.groups))) < _FEWEST_GROUPS:
        raise TuringError(
            f"calibrating needs {_FEWEST_GROUPS} or more distinct images or groups of the model's "
            f"classes, and there are {count}"
        )
    extra: tuple[str, ...] = ("p_value", "doubt", "evidence", "features")
    extra += (PRODUCT,) if model.description.products else ()
    encode = model.encoding()
    encoded = encode(samples, "calibrating")
    found = model.outputs_of((*HEAD_OUTPUTS, *extra), encoded, "calibrating")
    found["row"], extra = np.arange(len(samples)), (*extra, "row")
    held = Scored(samples, HeadOutputs.of(found), {name: found[name] for name in extra})
    if samples.labels[0] == UNLABELLED or not model.description.class_names[1:]:
        new = unknown_kind(unit(found["features"]), found["evidence"], samples.groups)
        exclusions.add(samples.names[new], "calibration", "unknown kind")
        held = held.select(np.flatnonzero(~new))
    held = held.without_outliers(exclusions, "calibration", scorer.head.outlier_deviations)
    if _is_lost(scorer.verdict, held):
        raise TuringError(f"the model can no longer tell its classes apart on these; {_ADVICE}")
    _warn_if_far_off(scorer.verdict, held)
    before, now = scorer.verdict.calibration_size, len(set(held.samples.groups))
    if now < min(before, _AMPLE):
        sizes = f"the old threshold came from {before} images or groups, and the new one from {now}"
        warn(f"{sizes}, so its rate is less sure")
    strays = others, encode(others, "strays") if others else encoded
    size = model.description.config.eval.batch_size
    scorer.head.recalibrate(scorer.verdict, held, encoded.select(held.extra["row"]), strays, size)
    if samples.labels[0] == UNLABELLED:  # the old site's guarantees would be a false promise here
        note("Without labels, the new model offers no --error-rate and no --coverage")
    return replace(
        model,
        scorer=scorer,
        seen=model.seen.joined(Fingerprints.of(held.samples)).joined(Fingerprints(others.hashes)),
        set_aside=exclusions,
        saved_id="",
    )
