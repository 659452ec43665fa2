"""What a run's metrics say: an engineer's first questions in plain words, and the tables."""

from typing import Any

import numpy as np
import scipy

from turing_jax.data.samples import MEANINGS
from turing_jax.errors import some
from turing_jax.metrics import interval
from turing_jax.posthoc.detectors import DETECTORS, OF_METHODS
from turing_jax.report.tables import Table, as_text
from turing_jax.runtime.process import printable

_MOST_PAIRS, _MOST_BROKEN = 3, 8
_FAULTS = {
    "flagged": "ordinary images flagged",
    "uncovered": "true class not among the candidates",
    "wrong": "wrong among the accepted",
    "wrong or unseen": "wrong or of an unknown class, among the accepted",
}


def with_interval(share: float | None, count: int) -> str:
    if share is None:
        return "-"
    low, high = interval(share, count)
    digits = 0 if high - low > 0.04 else 1
    return f"{share:.1%} ({100 * low:.{digits}f} to {high:.{digits}%})"


def _independent(metrics: dict[str, Any], name: str) -> int:
    """Intervals go by the number of groups."""
    return metrics["groups"] if name == "test" and "groups" in metrics else metrics["images"][name]


def _right(metrics: dict[str, Any]) -> list[str]:
    count, groups = metrics["images"]["test"], _independent(metrics, "test")
    in_groups = f" in {groups:,} groups" * (groups < count)
    lines = [f"{with_interval(metrics['accuracy'], groups)} of {count:,} images{in_groups}."]
    present = {name: each for name, each in metrics["classes"].items() if each["images"]}
    name, worst = min(present.items(), key=lambda item: item[1]["recall"])
    if worst["recall"] < metrics["accuracy"]:
        found = with_interval(worst["recall"], -(-worst["images"] * groups // count))
        lines.append(f"The weakest class is {name}: {found} of {worst['images']:,}.")
    return lines


def _confused(metrics: dict[str, Any]) -> list[str]:
    if metrics["confusion"] is None:
        return ["There are too many classes to list pairs."]
    counts, names = np.array(metrics["confusion"]), metrics["class_names"]
    errors = counts - np.diag(np.diag(counts))
    worst = np.argsort(-errors, axis=None, kind="stable")[:_MOST_PAIRS]
    return [
        f"{names[true]} is taken for {names[given]}: {errors[true, given]} of {counts[true].sum()}."
        for true, given in zip(*np.unravel_index(worst, errors.shape), strict=True)
        if errors[true, given]
    ] or ["None."]


def _flagged(metrics: dict[str, Any]) -> list[str]:
    verdict, lines = metrics["verdict"], []
    for name, each in verdict["sets"].items():
        found = with_interval(each["flagged"], _independent(metrics, name))
        expected = f"ordinary images, where {verdict['false_alarm_rate']:.1%} is expected"
        lines.append(f"{found} of {expected if name == 'test' else name}.")
    return lines


def _accepted(metrics: dict[str, Any]) -> list[str]:
    lines = []
    for rate, each in metrics["accepted"].items():
        found = f"{each['share']:.0%}, of which {each['errors']} in {each['images']:,} were wrong."
        unproven = "none, since the calibration images cannot prove that rate."
        lines.append(f"At {float(rate):.0%} error: {unproven if each['shortfall'] else found}")
        if unseen := each.get("unseen"):
            share = (each["errors"] + unseen) / (each["images"] + unseen)
            lines.append(
                f"  {unseen} images of unknown classes were accepted too. "
                f"With them, {share:.1%} are wrong."
            )
    return lines


def promise_table(metrics: dict[str, Any]) -> list[list[str]]:
    rows = [
        [
            _FAULTS[p["promise"]],
            "all" if p["class"] is None else str(p["class"]),
            f"{p['allowed']:.1%}",
            f"{p['measured']:.1%}",
            f"{p['count']:,}",
            p["status"],
        ]
        for p in sorted(metrics["promises"], key=lambda p: p["class"] is not None)
    ]
    return [["rate", "class", "at most", "measured", "of", ""], *rows]


def _promises(metrics: dict[str, Any]) -> list[str]:
    lines = []
    for what, name, allowed, measured, count, status in promise_table(metrics)[1:]:
        where = "" if name == "all" else f" in the class {name}"
        found = f"{what}{where}: {measured} of {count}, where at most {allowed} is stated."
        if status == "broken":
            lines.append(f"BROKEN: {found}")
        elif status != "kept" and what.startswith("wrong"):
            lines.append(f"Above its rate, though within chance: {found}")
    if not any(line.startswith("BROKEN") for line in lines):
        lines.insert(0, "None is broken, overall or in any class.")
    return lines[:_MOST_BROKEN] + ["There are more in the report."] * (len(lines) > _MOST_BROKEN)


def _sureness(verdict: dict[str, Any]) -> list[str]:
    """The true rate at a threshold from n ranks has a beta distribution."""
    rate, count = verdict["false_alarm_rate"], max(1, verdict["calibration_images"])
    low, high = scipy.special.betaincinv(rate * (count + 1), (1 - rate) * (count + 1), [0.05, 0.95])
    return [
        f"The threshold comes from {count:,} good pictures or groups. Nine in ten such reject "
        f"between {low:.1%} and {high:.1%} in the long run; more pictures narrow that."
    ]


def _inspected(metrics: dict[str, Any]) -> dict[str, list[str]]:
    found, verdict = metrics["inspection"], metrics["verdict"]
    caught, known = [], found.get("known", {"defective": 0, "rates": []})
    if count := found["defective"]:
        share = with_interval(found["caught"] / count, count)
        caught = [f"{found['caught']} of {count:,}: {share}. The AUROC is {found['auroc']:.3f}."]
        kinds = sorted(
            found["kinds"].items(), key=lambda item: item[1]["caught"] / item[1]["images"]
        )
        listed = some([f"{name} {each['caught']} of {each['images']}" for name, each in kinds], 8)
        caught += [f"By kind: {listed}."] if kinds[1:] else []
    if count := known["defective"]:
        share = with_interval(known["caught"] / count, count)
        caught += [f"{known['caught']} of {count:,} known ones, each as if it were new: {share}."]
    share = with_interval(found["rejected"] / found["good"], _independent(metrics, "test"))
    expected = f"where {verdict['false_alarm_rate']:.1%} is expected"
    rejected = [f"{found['rejected']} of {found['good']:,}: {share}, {expected}."]
    answered = {
        "How many defects are caught?": caught
        or ["That is not known. A few defective pictures, with --add, would tell, and teach it."],
        "How many good parts are rejected?": rejected + _sureness(verdict),
    }
    if products := found.get("products"):
        answered["And of each product?"] = [
            f"{name}: {each['rejected']} of {each['good']} good rejected"
            + f", {each['caught']} of {each['defective']} defects caught" * bool(each["defective"])
            for name, each in products.items()
        ]
    if known["rates"]:
        answered["What does it cost to miss fewer?"] = [
            f"--miss-rate={each['miss_rate']:g} rejects about {100 * each['rate']:.2g}% of good."
            for each in known["rates"]
        ]
    if not verdict["calibration_images"]:
        answered = {"Is there a verdict?": ["No: there are too few distinct good pictures."]}
    if pixels := found["pixels"]:
        answered["Do the maps find the defects?"] = [
            f"Over pixels, with {pixels['masks']} true masks: AUROC {pixels['auroc']:.3f}, "
            f"average precision {pixels['average_precision']:.3f}, AUPRO {pixels['aupro']:.3f}."
        ]
    return answered


def answers(metrics: dict[str, Any]) -> dict[str, list[str]]:
    flagged = {"How much is flagged?": _flagged(metrics)}
    kept = {"Are the stated rates kept?": _promises(metrics)} if "promises" in metrics else {}
    if "inspection" in metrics:
        return _inspected(metrics) | (kept if metrics["verdict"]["calibration_images"] else {})
    if len(metrics["class_names"]) == 1:
        return flagged | kept
    return {
        "How often is it right?": _right(metrics),
        "Which classes are confused?": _confused(metrics),
        **flagged,
        "How much can be accepted without review?": _accepted(metrics),
        **kept,
    }


def caveats(metrics: dict[str, Any]) -> list[str]:
    lines = [
        f"{count:,} {where} images {MEANINGS[reason]}."
        for where, reasons in metrics.get("set_aside", {}).items()
        for reason, count in reasons.items()
    ]
    lines = [" ".join([*lines, "set_aside.csv lists them."])] if lines else []
    left_out = (
        "No new test image is of a known class, so these are left-out figures: each training image "
        "is judged as if it and its group had not been trained on. The same values set the "
        "thresholds, so the shares flagged and accepted are not independent checks."
    )
    if unfair := metrics.get("verdict", {}).get("unfair_classes"):
        flattered = ", so its figures here may be too good" * ("train" in metrics)
        lines.append(
            f"{some(unfair)}: known only from added pictures, which may lack the hardest"
            f"{flattered}. --error-rate accepts nothing until `turing calibrate` has had ordinary "
            "labelled pictures."
        )
    if own := metrics.get("verdict", {}).get("own_thresholds"):
        lines.append(
            f"{some(sorted(own, key=own.get, reverse=True))}: flagged by a higher threshold of "
            "their own, or they would be flagged too often. Strays that resemble them pass more."
        )
    if epoch := metrics.get("train", {}).get("scored_epoch"):
        lines.append(f"These figures are of the checkpoint at epoch {epoch:.4g}.")
    if fallback := metrics.get("heads", {}).get("fallback"):
        lines.append(f"In the score turing, {fallback}.")
    return lines + [left_out] * bool(metrics.get("left_out"))


def rate_table(found: dict[str, Any]) -> Table:
    """What each false-alarm rate that the model can keep would have done here."""
    rows = [
        [
            f"{100 * each['rate']:.2g}%",
            f"{each['rejected']} of {found['good']}",
            f"{each['caught']} of {found['defective']}",
            str(found["defective"] - each["caught"]),
        ]
        for each in found["rates"]
    ]
    table = [["false-alarm rate", "good rejected", "defects caught", "missed"], *rows]
    return [row[: None if found["defective"] else 2] for row in table]


def kind_table(found: dict[str, Any]) -> Table:
    kinds = sorted(found["kinds"].items(), key=lambda item: item[1]["caught"] / item[1]["images"])
    rows = [
        [
            name,
            f"{e['caught']} of {e['images']}",
            with_interval(e["caught"] / e["images"], e["images"]),
        ]
        for name, e in kinds
    ]
    return [["kind of defect", "caught", ""], *rows]


def _points(found: dict[str, Any]) -> str:
    low, high = (100 * end for end in found["interval"])
    return f"{100 * found['difference']:+.1f} points ({low:+.1f} to {high:+.1f})"


def change_sentences(found: dict[str, Any]) -> list[str]:
    opening = {
        "better": "This model is better than the other",
        "worse": "This model is worse than the other",
    }.get(found["outcome"], "These images do not tell the two models apart")
    what = "verdicts" if found["by_verdict"] else "predictions"
    lines = [
        f"{opening}: {found['accuracy']:.1%} of its {what} are right against "
        f"{found['other_accuracy']:.1%}, {_points(found)}, p = {found['p_value']:.2g}.",
        f"Of {found['images']:,} images that neither has seen, {found['mended']:,} are mended and "
        f"{found['broken']:,} broken. It flags {found['flagged']:.1%} of them, and the other "
        f"{found['other_flagged']:.1%}.",
    ]
    for outcome in ("better", "worse"):
        if names := [name for name, each in found["classes"].items() if each["outcome"] == outcome]:
            lines.append(f"It is {outcome} on {some(names, 10)}.")
    return lines


def change_table(found: dict[str, Any]) -> Table:
    """The largest changes first."""
    ordered = sorted(found["classes"].items(), key=lambda item: -abs(item[1]["difference"]))
    rows = [
        [
            name,
            f"{each['images']:,}",
            *(f"{each[key]:.1%}" for key in ("other_accuracy", "accuracy")),
            _points(each),
            f"{each['p_value']:.2g}",
            each["outcome"],
            *(f"{each[key]:.1%}" for key in ("other_flagged", "flagged")),
        ]
        for name, each in ordered
    ]
    header = ["class", "images", "right before", "right now", "difference", "p", "this one is"]
    return [[*header, "flagged before", "flagged now"], *rows]


def in_order(names: Any) -> list[str]:
    """The default verdict and the method's own scores, the detectors, and single exits last."""
    order = [OF_METHODS[0], "confidence", *OF_METHODS[1:], *DETECTORS]

    def rank(name: str) -> tuple[int, bool, int, str]:
        single_exit = name.startswith("exit")
        place = order.index(name) if name in order else len(order)
        return place, single_exit, len(name) * single_exit, name

    return sorted(names, key=rank)


def auroc_table(metrics: dict[str, Any]) -> Table:
    """It leaves out a column, and a score, for which nothing is defined."""
    columns = [*metrics["ood"].items(), ("own errors", metrics["misclassification"])]
    columns = [(title, scores) for title, scores in columns if "auroc" in scores["fused"]]

    def cell(scores: dict[str, Any], name: str) -> str:
        return f"{scores[name]['auroc']:.3f}" if "auroc" in scores.get(name, ()) else "-"

    names = in_order({name for _, scores in columns for name in scores})
    body = [[name, *(cell(scores, name) for _, scores in columns)] for name in names]
    return [["AUROC", *(title for title, _ in columns)], *body]


def openood_means(metrics: dict[str, Any]) -> dict[str, Any]:
    """By a title, which says so if a mean lacks some of the benchmark's sets."""
    found = {}
    for group, each in metrics.get("openood", {}).items():
        count, lacking = len(each["sets"]), len(each["missing"])
        found[f"{group}-OOD" + f" ({count} of {count + lacking} sets)" * bool(lacking)] = each[
            "scores"
        ]
    return found


def openood_table(metrics: dict[str, Any]) -> Table:
    """In per cent, and with OOD as the positive class, as its leaderboard has them."""
    keys = {"AUROC": "auroc", "FPR95": "id_flagged_at_95_ood_caught"}
    means = openood_means(metrics)
    body = [
        [
            name,
            *(f"{100 * each[name][key]:.2f}" for each in means.values() for key in keys.values()),
        ]
        for name in in_order({name for each in means.values() for name in each})
    ]
    return [["OpenOOD", *(f"{title} {figure}" for title in means for figure in keys)], *body]


def summary(metrics: dict[str, Any]) -> str:
    verdict, table = metrics["verdict"], auroc_table(metrics)
    headline = "  ".join(f"{key} {metrics[key]:.4f}" for key in ("accuracy", "nll", "brier", "ece"))
    flagged = ", ".join(f"{name} {each['flagged']:.1%}" for name, each in verdict["sets"].items())
    answered = answers(metrics) if "classes" in metrics else {}
    plain = [
        printable(line)
        for question, lines in answered.items()
        if "flagged" not in question
        for line in (question, *(f"  {line}" for line in lines))
    ]
    blocks = [
        *map(printable, caveats(metrics)),
        "" if answered and not metrics["class_names"][1:] else headline,
        *(as_text(each) for each in (table, openood_table(metrics)) if each[1:]),
        "\n".join(plain),
        f"Flagged at a false-alarm rate of {100 * verdict['false_alarm_rate']:.3g}%: {flagged}",
    ]
    if "inspection" in metrics:  # whose answers say it all, and in its own words
        blocks = [*map(printable, caveats(metrics)), "\n".join(plain)]
    if against := metrics.get("against"):
        blocks += ["\n".join(map(printable, change_sentences(against)))]
    return "\n\n".join(filter(None, blocks))
