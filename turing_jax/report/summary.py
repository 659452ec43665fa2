"""A run's headline figures."""

from typing import Any

from turing_jax.posthoc.detectors import DETECTORS, OF_METHODS
from turing_jax.report import changes
from turing_jax.report.answers import answers, caveats
from turing_jax.report.tables import Table, as_text
from turing_jax.runtime.process import printable


def in_order(names: Any) -> list[str]:
    """The default verdict and the method's own scores, the detectors, and single exits last."""
    order = [OF_METHODS[0], "confidence", *OF_METHODS[1:], *DETECTORS]

    def rank(name: str) -> tuple[int, bool, int, str]:
        single_exit = name.startswith("exit")
        place = order.index(name) if name in order else len(order)
        return place, single_exit, len(name) * single_exit, name

    return sorted(names, key=rank)


def auroc_table(figures: dict[str, Any]) -> Table:
    """It leaves out a column, and a score, for which nothing is defined."""
    columns = [*figures["ood"].items(), ("own errors", figures["misclassification"])]
    columns = [(title, scores) for title, scores in columns if "auroc" in scores["fused"]]

    def cell(scores: dict[str, Any], name: str) -> str:
        return f"{scores[name]['auroc']:.3f}" if "auroc" in scores.get(name, ()) else "-"

    names = in_order({name for _, scores in columns for name in scores})
    body = [[name, *(cell(scores, name) for _, scores in columns)] for name in names]
    return [["AUROC", *(title for title, _ in columns)], *body]


def openood_means(figures: dict[str, Any]) -> dict[str, Any]:
    """By a title, which says so if a mean lacks some of the benchmark's sets."""
    found = {}
    for group, each in figures.get("openood", {}).items():
        count, lacking = len(each["sets"]), len(each["missing"])
        found[f"{group}-OOD" + f" ({count} of {count + lacking} sets)" * bool(lacking)] = each[
            "scores"
        ]
    return found


def openood_table(figures: dict[str, Any]) -> Table:
    """In per cent, and with OOD as the positive class, as its leaderboard has them."""
    keys = {"AUROC": "auroc", "FPR95": "id_flagged_at_95_ood_caught"}
    means = openood_means(figures)
    body = [
        [
            name,
            *(f"{100 * each[name][key]:.2f}" for each in means.values() for key in keys.values()),
        ]
        for name in in_order({name for each in means.values() for name in each})
    ]
    return [["OpenOOD", *(f"{title} {figure}" for title in means for figure in keys)], *body]


def summary(figures: dict[str, Any]) -> str:
    verdict, table = figures["verdict"], auroc_table(figures)
    headline = "  ".join(f"{key} {figures[key]:.4f}" for key in ("accuracy", "nll", "brier", "ece"))
    flagged = ", ".join(f"{name} {each['flagged']:.1%}" for name, each in verdict["sets"].items())
    answered = answers(figures) if "classes" in figures else {}
    plain = [
        printable(line)
        for question, lines in answered.items()
        if "flagged" not in question
        for line in (question, *(f"  {line}" for line in lines))
    ]
    blocks = [
        *map(printable, caveats(figures)),
        "" if answered and not figures["class_names"][1:] else headline,
        *(as_text(each) for each in (table, openood_table(figures)) if each[1:]),
        "\n".join(plain),
        f"Flagged at a false-alarm rate of {100 * verdict['false_alarm_rate']:.3g}%: {flagged}",
    ]
    if "inspection" in figures:  # whose answers say it all, and in its own words
        blocks = [*map(printable, caveats(figures)), "\n".join(plain)]
    if against := figures.get("against"):
        blocks += ["\n".join(map(printable, changes.sentences(against)))]
    return "\n\n".join(filter(None, blocks))
