"""A saved model's verdict, reset on a new site's ordinary images."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from flax import nnx

from turing_jax.deploy.samples import judge_of, read_sample, warn_of_unseen
from turing_jax.deploy.saved_model import SavedModel
from turing_jax.errors import TuringError
from turing_jax.models.state import Arrays
from turing_jax.posthoc import conformal
from turing_jax.posthoc.verdict import Findings, Verdict
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import note
from turing_jax.scoring.inference import Batch, Pass

_FEWEST_IMAGES = 5
_MOSTLY_FLAGGED = 0.5
_LEAST_FALL = 0.03


def _fell(before: np.ndarray, after: np.ndarray) -> bool:
    """By more than chance, and by enough to matter."""
    if not len(before):
        return False
    chance = 2 * math.sqrt(before.var() / len(before) + after.var() / len(after))
    return before.mean() - after.mean() > max(_LEAST_FALL, chance)


def _warn_if_far_off(verdict: Verdict, found: Batch, labels: np.ndarray | None) -> None:
    """The new verdict takes these images for ordinary, so this is the last chance to say it."""
    held = verdict.labelled_images()
    flagged = verdict.flagged(found["p_value"], verdict.default_rate).mean()
    note(f"The old verdict flags {flagged:.1%} of these {len(found['doubt'])} images")
    signs = [f"{flagged:.0%} of them were flagged"] if flagged > _MOSTLY_FLAGGED else []
    if _fell(1 - held.doubt, found["confidence"]):
        before, after = 1 - held.doubt.mean(), found["confidence"].mean()
        signs.append(f"mean confidence fell from {before:.2f} to {after:.2f}")
    advice = "calibrating does not mend that, so train with images from this site"
    if labels is not None and len(held.wrong):
        right, before = found["prediction"] == labels, 1 - held.wrong.mean()
        note(f"Accuracy is {right.mean():.1%} on them, and was {before:.1%}")
        if _fell(1 - held.wrong, right):
            message = f"accuracy has fallen from {before:.1%} to {right.mean():.1%}; {advice}"
            warnings.warn(message, stacklevel=4)
    elif signs:
        message = f"accuracy has probably fallen at this site: {' and '.join(signs)}; {advice}"
        warnings.warn(message, stacklevel=4)


def calibrate(model: SavedModel, images: Any, labels: Any) -> SavedModel:
    sample = read_sample(model, images, labels, role="val", labelled=False)
    if sample.labels is not None and (sample.labels < 0).all() and labels is None:
        note("None of these folders is a class of the model, so they are taken as unlabelled")
        sample = sample._replace(labels=None)
    elif sample.labels is not None:
        warn_of_unseen(sample, "are not ordinary, and are left out")
        sample = sample.select(np.flatnonzero(sample.labels >= 0))
    given = len(sample.inputs)
    sample = sample.distinct() if given else sample
    if given > len(sample.inputs):
        note(f"{given - len(sample.inputs)} images are copies of others, and count once")
    if len(sample.inputs) < _FEWEST_IMAGES:
        raise TuringError(
            f"calibrating needs {_FEWEST_IMAGES} or more distinct images of the model's classes, "
            f"and there are {len(sample.inputs)}"
        )
    wanted = (*Findings._fields, "p_value", "doubt", "confidence")
    run = Pass(model.scorer, wanted, model.description.config.eval.batch_size, local_mesh())
    found = run(judge_of(model).prepare(sample.inputs, ""), "calibrating")
    _warn_if_far_off(model.scorer.verdict, found, sample.labels)

    scorer = nnx.clone(model.scorer)
    verdict, findings = scorer.verdict, Findings.of(found)
    verdict.fit_and_calibrate(findings.raw_evidence)
    if sample.labels is None:
        # The old site's guarantees would be a false promise here.
        verdict.labelled = Arrays()
        note("Without labels, the new model offers no --error-rate and no --coverage")
    else:
        verdict.fit_temperature(findings, sample.labels)
        verdict.record(findings, sample.labels)
    if message := conformal.raised_rate(verdict.calibration_size):
        warnings.warn(message, stacklevel=3)
    return replace(model, scorer=scorer)
