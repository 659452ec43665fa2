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
        as_text(table) if table[1:] else "",
        "\n".join(plain),
        f"Flagged at a false-alarm rate of {100 * verdict['false_alarm_rate']:.3g}%: {flagged}",
    ]
    if "inspection" in figures:  # whose answers say it all, and in its own words
        blocks = [*map(printable, caveats(figures)), "\n".join(plain)]
    if against := figures.get("against"):
        blocks += ["\n".join(map(printable, changes.sentences(against)))]
    return "\n\n".join(filter(None, blocks))
