"""Whether one model is right more often than another, on the same labelled images."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from turing_jax.data.classes import GOOD, UNKNOWN
from turing_jax.data.ood import UNSEEN
from turing_jax.data.samples import Samples
from turing_jax.errors import TuringError
from turing_jax.grouping import group_sizes
from turing_jax.heads.forward import Batch
from turing_jax.report.pictures import Change
from turing_jax.serialization.saved_model import ModelState

LEVEL = 0.05  # of the test, to go with its 95% interval

_READ = ("prediction", "p_value")


def sign_flip_p(sums: np.ndarray) -> float:
    """The exact chance of so large a total, were each whole number's sign a toss of a coin.

    Where all are 1, 0 or -1, this is McNemar's exact test.
    """
    chances = np.ones(1)  # of each total of those that fall positive
    for size, count in zip(*np.unique(abs(sums[sums != 0]), return_counts=True), strict=True):
        own = np.zeros(size * count + 1)
        own[::size] = scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = np.convolve(chances, own)
    smaller = min(sums[sums > 0].sum(), -sums[sums < 0].sum())
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def difference(right: np.ndarray, other_right: np.ndarray, groups: np.ndarray) -> dict:
    """The difference in accuracy, with its 95% interval and p-value. A group is one draw.

    The interval adds a group that favours each side, so that it holds when few samples differ
    (Bonett and Price 2012).
    """
    group, sizes = group_sizes(groups)
    sums = np.bincount(group, right.astype(int) - other_right).round().astype(int)
    usual = sizes.mean()
    gains, sizes = np.r_[sums, usual, -usual], np.r_[sizes, usual, usual]
    middle = gains.sum() / sizes.sum()
    margin = 1.96 * np.linalg.norm(gains - middle * sizes) / sizes.sum()
    return {
        "images": len(right),
        "accuracy": float(right.mean()),
        "other_accuracy": float(other_right.mean()),
        "difference": float(sums.sum() / len(right)),
        "interval": np.clip([middle - margin, middle + margin], -1, 1).tolist(),
        "p_value": sign_flip_p(sums),
    }


def outcome(found: dict, tries: int = 1) -> str:
    """Of one among `tries` comparisons, any of which might have stood out by chance."""
    low, high = found["interval"]
    if found["p_value"] > LEVEL / tries or low <= 0 <= high:
        return "not told apart"
    return "better" if low > 0 else "worse"


class Rival(NamedTuple):
    model: ModelState
    samples: Samples  # as it reads them, with its own classes' indices


class _Answers(NamedTuple):
    said: np.ndarray
    right: np.ndarray
    flagged: np.ndarray


def check_comparable(model: ModelState, other: ModelState) -> None:
    if model.description.reader.input_name != other.description.reader.input_name:
        raise TuringError("one model takes pictures and the other embeddings; compare like ones")
    both = model, other
    if any(each.task == "inspection" for each in both) and not _only_flag(*both):
        raise TuringError("one model inspects and the other classifies; compare like ones")


def _only_flag(*models: ModelState) -> bool:
    return all(len(each.description.class_names) == 1 for each in models)


def _answers(model: ModelState, samples: Samples, found: Batch, by_verdict: bool) -> _Answers:
    verdict = model.scorer.verdict
    flagged = verdict.flagged(found["p_value"], verdict.default_rate)
    if by_verdict:
        words = np.array(model.kind.verdict_names)
        return _Answers(words[flagged.astype(int)], flagged == (samples.labels == UNKNOWN), flagged)
    said = np.array(model.description.class_names, str)[found["prediction"]]
    return _Answers(said, found["prediction"] == samples.labels, flagged)


def _in_order(samples: Samples, scores: Batch) -> Batch:
    """An evaluation keeps the classes that its model lacks apart."""
    known = samples.labels != UNKNOWN
    sets = ["test"] if known.all() else ["test", UNSEEN]
    order = np.argsort(np.argsort(~known, kind="stable"))
    return {key: np.concatenate([scores[f"{each}/{key}"] for each in sets])[order] for key in _READ}


def compared(
    model: ModelState, samples: Samples, scores: Batch, rival: Rival
) -> tuple[dict[str, Any], list[Change]]:
    """A model is wrong on a class that only the other has. One that both lack does not count.

    Models of one class are right where they flag all but that class.
    """
    other, by_verdict = rival.model, _only_flag(model, rival.model)
    found = other.outputs_of(_READ, other.encoding()(rival.samples, "for the other model"))
    ours = _answers(model, samples, _in_order(samples, scores), by_verdict)
    theirs = _answers(other, rival.samples, found, by_verdict)
    counted = (samples.labels != UNKNOWN) | (rival.samples.labels != UNKNOWN) | by_verdict
    kinds = np.full(len(samples), GOOD) if samples.given_labels is None else samples.given_labels

    def metrics(rows: np.ndarray) -> dict[str, Any]:
        flagged = {"flagged": ours.flagged, "other_flagged": theirs.flagged}
        shares = {name: float(each[rows].mean()) for name, each in flagged.items()}
        return difference(ours.right[rows], theirs.right[rows], samples.groups[rows]) | shares

    classes = {kind: metrics(kinds == kind) for kind in sorted(set(kinds[counted].tolist()))}
    for each in classes.values():
        each["outcome"] = outcome(each, len(classes))
    overall = metrics(counted)
    overall |= {"outcome": outcome(overall), "model": other.id, "by_verdict": by_verdict}
    overall |= {"path": model.path, "other_path": other.path}
    overall |= {
        "mended": int((ours.right & ~theirs.right).sum()),
        "broken": int((theirs.right & ~ours.right).sum()),
    }
    changed = [
        Change(
            samples.names[row],
            kinds[row],
            theirs.said[row],
            ours.said[row],
            "mended" if ours.right[row] else "broken",
            samples,
            row,
        )
        for row in np.flatnonzero(ours.right != theirs.right).tolist()
    ]
    return overall | {"classes": classes}, changed


def on_the_sample(
    model: ModelState, other: ModelState, traffic: Samples, cache_owner: Path
) -> dict[str, Any] | None:
    """By the model's left-out values. A picture of no class is right where it is flagged.

    None if the other model reads pictures otherwise, or has seen them all.
    """
    verdict, names = model.scorer.verdict, np.array(model.description.class_names, str)
    ours, traffic = verdict.sample(), traffic.select(verdict.traffic["row"].astype(int))
    new = ~np.isin(traffic.hashes, other.seen.hashes)
    if other.description.reader != model.description.reader or not new.any():
        return None
    found = other.outputs_of(_READ, other.encoding(cache_owner)(traffic, "the sample"))
    theirs, known = _answers(other, traffic, found, by_verdict=False), traffic.labels >= 0
    right = np.where(known, ours.wrong == 0, verdict.flagged(ours.p_value, verdict.default_rate))
    was_right = np.where(known, theirs.said == names[traffic.labels], theirs.flagged)
    overall = difference(right[new], was_right[new], traffic.groups[new])
    return overall | {"outcome": outcome(overall), "model": other.id}
