"""What the labels of the random sample show so far, in the words of the review page."""

import math

import numpy as np

from turing_jax.calibration import conformal
from turing_jax.data.discovery.decision_log import DecisionLog
from turing_jax.errors import counted
from turing_jax.report.answers import with_interval
from turing_jax.review.queue import ReviewQueue

_USUAL_RATE = 0.05


def _still_needed(risks: np.ndarray, wrong: np.ndarray, labels: int, rate: float) -> str:
    """`risks` and `wrong` are of the unflagged among these `labels`."""
    found = conformal.acceptance(risks, wrong, rate, of_traffic=True)
    goal = f"an error rate of {100 * rate:g}%"
    if not found.shortfall:
        share = np.sum(risks < found.risk_below) / labels
        return f"Train with these labels, and about {share:.0%} can be accepted at {goal}."
    if not found.needed:
        return f"This model errs too often to prove {goal}; go on, and train with these labels."
    more = math.ceil((found.needed - len(risks)) * max(1, labels) / max(1, len(risks)))
    about = "At least" if found.too_few else "About"
    return f"{about} {counted(more, 'more label[s]')} would prove {goal}."


def what_is_known(queue: ReviewQueue, log: DecisionLog, error_rate: float | None) -> str:
    if not queue.sample:
        return ""
    run, limits = log.sampled(), queue.limits
    lines = [f"Random sample: {counted(len(run), 'label[s] count[s|]')}."]
    if waiting := len(queue.sample & log.rows.keys() - set(run)):
        lines.append(f"{waiting:,} more will, once those before them are decided.")
    if not queue.model.class_names[1:]:
        return " ".join(lines)
    # What the model has learnt would flatter it.
    items = [queue.items[key] for key in run if key in queue.items and not queue.items[key].seen]
    wrong = np.array([log.rows[e.key]["label"] != str(e.row["prediction"]) for e in items], bool)
    confidence, p_values = (np.array([e.row[n] for e in items]) for n in ("confidence", "p_value"))
    verdict, how = queue.model.scorer.verdict, "does not flag"
    taken = p_values >= limits.p_value_below
    bound = verdict.acceptance(error_rate or _USUAL_RATE, limits.false_alarm_rate)
    if error_rate and not bound.shortfall:
        judged = {"doubt": 1 - confidence, "p_value": p_values}
        taken, how = limits._replace(risk_below=bound.risk_below)(judged)["accepted"], "accepts"
    if count := int(taken.sum()):
        found = with_interval((errors := int(wrong[taken].sum())) / count, count)
        lines.append(f"The model is wrong on {errors} of the {count} that it {how}: {found}.")
    earlier = verdict.sample()
    p_values, wrong = np.r_[earlier.p_value, p_values], np.r_[earlier.wrong, wrong]
    risks = conformal.risk(np.r_[earlier.doubt, 1 - confidence], p_values, conformal.STRAY_WEIGHT)
    kept = p_values >= limits.p_value_below
    rate = error_rate or _USUAL_RATE
    return " ".join([*lines, _still_needed(risks[kept], wrong[kept], len(kept), rate)])
