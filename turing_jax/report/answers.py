"""An engineer's first questions about a model, answered from its metrics in plain words."""

import shlex
from typing import Any

import numpy as np
import scipy

from turing_jax.calibration.conformal import rate_text
from turing_jax.data.ood import UNSEEN
from turing_jax.data.samples import set_aside_text
from turing_jax.errors import counted, some
from turing_jax.metrics import interval
from turing_jax.report.tables import Table

Metrics = dict[str, Any]

_MOST_PAIRS, _MOST_BROKEN = 3, 8
_WORTH_TAKING = 0.5  # a stricter error rate is advised while it accepts this share
_WRONG = "Serve it with --keep, review the sample, and train with --add, which proves the rate anew"
_CALIBRATE = "If these images are ordinary now, run `turing calibrate` on labelled ones like them"
# What each promise is about, and what to do if it is broken.
_PROMISES = {
    "flagged": ("ordinary images flagged", _CALIBRATE),
    "uncovered": ("true class not in the list that --coverage gives", _CALIBRATE),
    "wrong": ("wrong among the accepted", _WRONG),
    "wrong or unseen": ("wrong or of an unknown class, among the accepted", _WRONG),
}
_OUTCOMES = {"better": "This model is better than", "worse": "This model is worse than"}


def with_interval(share: float | None, count: int) -> str:
    if share is None:
        return "-"
    low, high = interval(share, count)
    digits = 0 if high - low > 0.04 else 1
    return f"{share:.1%} ({100 * low:.{digits}f} to {high:.{digits}%})"


def recall_of(of_a_class: Metrics) -> str:
    """Every interval goes by the number of groups."""
    return with_interval(of_a_class["recall"], of_a_class.get("groups") or of_a_class["images"])


def set_name(name: str, metrics: Metrics) -> str:
    if "inspection" in metrics:
        return {"test": "good", UNSEEN: "defective"}.get(name, name)
    return {"test": "ordinary images", UNSEEN: "images of unknown classes"}.get(name, name)


def _independent(metrics: Metrics, name: str) -> int:
    return metrics["groups"] if name == "test" and "groups" in metrics else metrics["images"][name]


def _right(metrics: Metrics) -> list[str]:
    count, groups = metrics["images"]["test"], _independent(metrics, "test")
    which = " of its own classes" * (UNSEEN in metrics["images"])
    which += f", in {groups:,} groups" * (groups < count)
    accuracy = with_interval(metrics["accuracy"], groups)
    lines = [f"{accuracy} of {counted(count, 'image[s]')}{which}."]
    present = {name: each for name, each in metrics["classes"].items() if each["images"]}
    name, worst = min(present.items(), key=lambda item: item[1]["recall"])
    if worst["recall"] < metrics["accuracy"]:
        lines.append(f"The weakest class is {name}: {recall_of(worst)} of {worst['images']:,}.")
    return lines


def confusions(metrics: Metrics, most: int) -> list[str]:
    """The commonest first, those of classes that the model lacks among them."""
    if metrics["confusion"] is None:
        return ["There are too many classes to list pairs."]
    names, unknown = metrics["class_names"], metrics.get("unseen_confusion", {})
    counts = np.array([*metrics["confusion"], *unknown.values()])
    errors = counts * (np.arange(len(counts))[:, None] != np.arange(len(names)))
    truths = [*names, *(f"{name}, which the model lacks," for name in unknown)]
    worst = np.argsort(-errors, axis=None, kind="stable")[:most]
    return [
        f"{truths[row]} is taken for {names[given]}: {errors[row, given]} of {counts[row].sum()}."
        for row, given in zip(*np.unravel_index(worst, errors.shape), strict=True)
        if errors[row, given]
    ] or ["None."]


def _flagged(metrics: Metrics) -> list[str]:
    verdict, lines = metrics["verdict"], []
    expected = f", where {rate_text(verdict['false_alarm_rate'])} is expected"
    for name, each in verdict["sets"].items():
        found = with_interval(each["flagged"], _independent(metrics, name))
        lines.append(f"{found} of {set_name(name, metrics)}{expected if name == 'test' else ''}.")
    return lines


def _proven(metrics: Metrics) -> dict[str, tuple[float, int, int]]:
    """By error rate: the share accepted, the errors, and the count. A sample goes first."""
    found, sample = {}, metrics.get("sample")
    for rate, each in (sample or metrics)["accepted"].items():
        if not each["shortfall"]:
            strays = each.get("unseen", 0)
            share = each.get("share_of_all", each.get("share"))
            found[rate] = share, each["errors"] + strays, each["images"] + strays
    return found


def _accepted(metrics: Metrics) -> list[str]:
    lines, rates = [], metrics.get("sample", metrics)["accepted"]
    if sample := metrics.get("sample"):
        of_none = counted(sample["strays"], "[is|are] of none of the classes")
        lines.append(f"Of the traffic's sample of {sample['images']:,}, in which {of_none}:")
    for rate, (share, errors, count) in _proven(metrics).items():
        strays = rates[rate].get("unseen")
        of_them = f" ({strays} of unknown classes)" if strays else ""
        lines.append(
            f"--error-rate={rate} accepts {share:.0%}; wrong: {errors} of {count:,}{of_them}."
        )
    if unproven := [each["shortfall"] for each in rates.values() if each["shortfall"]]:
        lines.append(f"{'No stricter rate yet' if _proven(metrics) else 'None'}: {unproven[-1]}.")
    return lines


def promise_table(metrics: Metrics) -> Table:
    rows = [
        [
            _PROMISES[p["promise"]][0],
            "all" if p["class"] is None else str(p["class"]),
            rate_text(p["allowed"]),
            f"{p['measured']:.1%}",
            f"{p['count']:,}",
            p["status"].replace("broken", "BROKEN"),
        ]
        for p in sorted(
            metrics["promises"], key=lambda p: (p["status"] != "broken", p["class"] is not None)
        )
    ]
    return [["rate", "class", "at most", "measured", "of", "result"], *rows]


def _promises(metrics: Metrics) -> list[str]:
    lines, advice = [], dict(_PROMISES.values())
    rows = promise_table(metrics)[1:]
    for what, name, allowed, measured, count, status in rows:
        where = "" if name == "all" else f" in the class {name}"
        found = f"{what}{where}: {measured} of {count}, where at most {allowed} is stated."
        if status == "BROKEN":
            lines.append(f"BROKEN: {found}")
        elif status != "kept" and what.startswith("wrong"):
            lines.append(f"Above its rate, though within chance: {found}")
    todo = dict.fromkeys(f"{advice[row[0]]}." for row in rows if row[-1] == "BROKEN")
    more = ["There are more in the report."] * (len(lines) > _MOST_BROKEN)
    by_class = any(row[1] != "all" for row in rows)
    first = [] if todo else ["None is broken" + ", overall or in any class" * by_class + "."]
    return [*first, *lines[:_MOST_BROKEN], *more, *todo]


def _sureness(verdict: Metrics) -> str:
    """The true rate at a threshold from n ranks has a beta distribution."""
    rate, count = verdict["false_alarm_rate"], max(1, verdict["calibration_images"])
    low, high = scipy.special.betaincinv(rate * (count + 1), (1 - rate) * (count + 1), [0.05, 0.95])
    return (
        f"The threshold comes from {count:,} good pictures or groups. Nine in ten such reject "
        f"between {low:.1%} and {high:.1%} in the long run; more pictures narrow that."
    )


def _by_catch(found: Metrics) -> list[tuple[str, Metrics]]:
    return sorted(found["kinds"].items(), key=lambda item: item[1]["caught"] / item[1]["images"])


def _inspected(metrics: Metrics) -> dict[str, list[str]]:
    found, verdict = metrics["inspection"], metrics["verdict"]
    caught, known = [], found.get("known", {"defective": 0, "rates": []})
    if count := found["defective"]:
        share = with_interval(found["caught"] / count, count)
        caught = [f"{found['caught']} of {count:,}: {share}. The AUROC is {found['auroc']:.3f}."]
        kinds = [f"{name} {each['caught']} of {each['images']}" for name, each in _by_catch(found)]
        caught += [f"By kind: {some(kinds, 8)}."] if kinds[1:] else []
    if count := known["defective"]:
        share = with_interval(known["caught"] / count, count)
        caught += [f"{known['caught']} of {count:,} known ones, each as if it were new: {share}."]
    share = with_interval(found["rejected"] / found["good"], _independent(metrics, "test"))
    expected = f"where {rate_text(verdict['false_alarm_rate'])} is expected"
    rejected = f"{found['rejected']} of {found['good']:,}: {share}, {expected}."
    answered = {
        "How many defects are caught?": caught
        or ["That is not known. A few defective pictures, with --add, would tell, and teach it."],
        "How many good parts are rejected?": [rejected, _sureness(verdict)],
    }
    if products := found.get("products"):
        answered["And of each product?"] = [
            f"{name}: {each['rejected']} of {each['good']} good rejected"
            + f", {each['caught']} of {each['defective']} defects caught" * bool(each["defective"])
            for name, each in products.items()
        ]
    if known["rates"]:
        answered["What does it cost to miss fewer?"] = [
            f"--miss-rate={each['miss_rate']:g} rejects about {rate_text(each['rate'])} of good."
            for each in known["rates"]
        ]
    if not verdict["calibration_images"]:
        answered = {"Is there a verdict?": ["No: there are too few distinct good pictures."]}
    if pixels := found["pixels"]:
        answered["Do the maps find the defects?"] = [
            f"A defective pixel is hotter than a good one {pixels['auroc']:.1%} of the time "
            f"(AUROC), over {counted(pixels['masks'], 'true mask[s]')}. Average precision "
            f"{pixels['average_precision']:.3f}, AUPRO {pixels['aupro']:.3f}."
        ]
    return answered


def rate_flag(rate: float) -> str:
    return f"--false-alarm-rate={float(rate_text(rate)[:-1]) / 100:g}"


def _command(metrics: Metrics, model: str) -> list[str]:
    """The setting to take, and the command that judges the pictures in a folder new/ with it."""
    start, proven = f"turing predict {shlex.quote(f'--model={model}')}", _proven(metrics)
    rate = metrics["verdict"]["false_alarm_rate"]
    if metrics["verdict"]["calibration_images"] and ("inspection" in metrics or rate != 0.05):
        start += f" {rate_flag(rate)}"
    if "inspection" in metrics:
        advice = "Keep this rate, unless a missed defect costs far more than a second look."
        return [f"{advice} A higher one catches more.", f"{start} --maps=maps/ new/"]
    broken = (each["promise"] for each in metrics["promises"] if each["status"] == "broken")
    if any(promise.startswith("wrong") for promise in broken):
        return ["Trust no error rate on such images yet, and look at the flagged.", f"{start} new/"]
    if not proven:
        return ["Look at the pictures that are flagged.", f"{start} new/"]
    worth_it = [rate for rate, (share, *_) in proven.items() if share >= _WORTH_TAKING]
    taken = worth_it[0] if worth_it else list(proven)[-1]
    advice = f"Take what it accepts at --error-rate={taken}, and have a person check the rest."
    return [advice, f"{start} --error-rate={taken} new/"]


def _against_the_last(found: Metrics) -> list[str]:
    opening = _OUTCOMES.get(found["outcome"], "The sample does not tell this model from")
    return [
        f"{opening} the model that it replaces: right on {found['accuracy']:.1%} against "
        f"{found['other_accuracy']:.1%}, {_points(found)}, of {found['images']:,} sampled images.",
        "An image of none of the classes counts as right where it is flagged.",
    ]


def answers(metrics: Metrics, model: str = "") -> dict[str, list[str]]:
    """`model` is the path that a command would give for it."""
    if "inspection" in metrics:
        found = _inspected(metrics)
    elif len(metrics["class_names"]) == 1:
        found = {"How much is flagged?": _flagged(metrics)}
    else:
        found = {
            "How often is it right?": _right(metrics),
            "Which classes are confused?": confusions(metrics, _MOST_PAIRS),
            "How much is flagged?": _flagged(metrics),
            "How much can be accepted without review?": _accepted(metrics),
        }
    if against := metrics.get("sample", {}).get("against"):
        found = {"Is it better than before?": _against_the_last(against)} | found
    if "promises" in metrics and metrics["verdict"]["calibration_images"]:
        found["Are the stated rates kept?"] = _promises(metrics)
    return found | ({"What next?": _command(metrics, model)} if model else {})


def caveats(metrics: Metrics) -> list[str]:
    lines = [
        f"{set_aside_text(count, where, reason)}."
        for where, reasons in metrics.get("set_aside", {}).items()
        for reason, count in reasons.items()
    ]
    lines = [" ".join([*lines, "set_aside.csv lists them."])] if lines else []
    verdict = metrics.get("verdict", {})
    if unfair := verdict.get("unfair_classes"):
        flattered = ", so its figures here may be too good" * ("train" in metrics)
        lines.append(
            f"{some(unfair)}: known only from added pictures, which may lack hard ones{flattered}."
        )
    if own := verdict.get("own_thresholds"):
        lines.append(
            f"{some(sorted(own, key=own.get, reverse=True))}: flagged by a higher threshold of "
            "their own, or they would be flagged too often. Strays that resemble them pass more."
        )
    if epoch := metrics.get("train", {}).get("scored_epoch"):
        lines.append(f"These figures are of the checkpoint at epoch {epoch:.4g}.")
    if fallback := metrics.get("heads", {}).get("fallback"):
        lines.append(f"In the score turing, {fallback}.")
    if metrics.get("left_out"):
        lines.append(
            "There is no test set, so these are left-out figures: each training image is judged as "
            "if it had not been learnt. The same images set the thresholds, so the shares flagged "
            "and accepted are no independent check."
        )
    return lines


def rate_table(found: Metrics) -> Table:
    """What each false-alarm rate that the model can keep would have done here."""
    rows = [
        [
            rate_flag(each["rate"]) + " (in force)" * (each["rate"] == found["rate"]),
            f"{each['rejected']} of {found['good']}",
            f"{each['caught']} of {found['defective']}",
            str(found["defective"] - each["caught"]),
        ]
        for each in found["rates"]
    ]
    table = [["setting", "good rejected", "defects caught", "missed"], *rows]
    return [row[: None if found["defective"] else 2] for row in table]


def kind_table(found: Metrics) -> Table:
    table = [["kind of defect", "caught", "share"]]
    for name, each in _by_catch(found):
        caught, images = each["caught"], each["images"]
        table.append([name, f"{caught} of {images}", with_interval(caught / images, images)])
    return table


def _points(found: Metrics) -> str:
    low, high = (100 * end for end in found["interval"])
    return f"{100 * found['difference']:+.1f} points ({low:+.1f} to {high:+.1f})"


def change_sentences(metrics: Metrics) -> list[str]:
    found = metrics["against"]
    openings = {outcome: f"{words} the other" for outcome, words in _OUTCOMES.items()}
    opening = openings.get(found["outcome"], "These images do not tell the two models apart")
    what = "verdicts" if found["by_verdict"] else "predictions"
    this, other = (found.get(f"{each}path") or "in memory" for each in ("", "other_"))
    lines = [
        f"{opening}: {found['accuracy']:.1%} of its {what} are right against "
        f"{found['other_accuracy']:.1%}, {_points(found)}, p = {found['p_value']:.2g}.",
        f"This model is {this} ({metrics['model']}). The other is {other} ({found['model']}).",
        f"Of {found['images']:,} images that neither has seen, {found['mended']:,} are mended and "
        f"{found['broken']:,} broken. It flags {found['flagged']:.1%} of them, and the other "
        f"{found['other_flagged']:.1%}.",
    ]
    if not found["by_verdict"] and (more := found["images"] - metrics["images"]["test"]):
        lines.append(
            f"That counts as wrong {counted(more, 'image[s]')} of classes that only the other has. "
            f"On its own classes alone, this model is right {metrics['accuracy']:.1%} of the time."
        )
    for outcome in _OUTCOMES:
        if names := [name for name, each in found["classes"].items() if each["outcome"] == outcome]:
            lines.append(f"It is {outcome} on {some(names, 10)}.")
    return lines


def change_table(found: Metrics) -> Table:
    """The largest changes first."""
    ordered = sorted(found["classes"].items(), key=lambda item: -abs(item[1]["difference"]))
    rows = [
        [
            name,
            f"{each['images']:,}",
            *(f"{each[key]:.1%}" for key in ("other_accuracy", "accuracy")),
            _points(each),
            each["outcome"],
            *(f"{each[key]:.1%}" for key in ("other_flagged", "flagged")),
        ]
        for name, each in ordered
    ]
    header = ["class", "images", "the other is right", "this is right", "difference", "this one is"]
    return [[*header, "the other flags", "this flags"], *rows]
