"""A run's headline figures."""

from typing import Any

from turing_jax.report.tables import Table, as_text

_ORDER = ("fused", "turing", "sngp", "duq", "ensemble", "confidence", "energy", "msp")


def in_order(names: Any) -> list[str]:
    """The default verdict first, then the method's own score; single exits last."""

    def rank(name: str) -> tuple[int, bool, int, str]:
        single_exit = name.startswith("exit")
        place = _ORDER.index(name) if name in _ORDER else len(_ORDER)
        return place, single_exit, len(name) * single_exit, name

    return sorted(names, key=rank)


def auroc_table(figures: dict[str, Any]) -> Table:
    columns = [*figures["ood"].items(), ("own errors", figures["misclassification"])]

    def cell(scores: dict[str, Any], name: str) -> str:
        return f"{scores[name]['auroc']:.3f}" if "auroc" in scores.get(name, ()) else "-"

    names = in_order(figures["misclassification"])
    body = [[name, *(cell(scores, name) for _, scores in columns)] for name in names]
    return [["AUROC", *(title for title, _ in columns)], *body]


def summary(figures: dict[str, Any]) -> str:
    verdict = figures["verdict"]
    headline = "  ".join(f"{key} {figures[key]:.4f}" for key in ("accuracy", "nll", "brier", "ece"))
    flagged = ", ".join(f"{name} {each['flagged']:.1%}" for name, each in verdict["sets"].items())
    return (
        f"{headline}\n\n{as_text(auroc_table(figures))}\n\n"
        f"Flagged at a false-alarm rate of {verdict['false_alarm_rate']:.0%}: {flagged}"
    )
