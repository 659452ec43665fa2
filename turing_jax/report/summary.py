"""What a command prints of a run's metrics: plain answers, and then the researchers' tables."""

from typing import Any

from turing_jax.data.ood import UNSEEN
from turing_jax.posthoc.detectors import DETECTORS, OF_METHODS
from turing_jax.report.answers import answers, caveats, change_sentences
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
        part = f" ({count} of {count + lacking} sets)" if lacking else ""
        found[f"{group}-OOD{part}"] = each["scores"]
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


def is_research(metrics: dict[str, Any]) -> bool:
    """Whether its scores are worth comparing: a network's, or any against OOD sets of its own."""
    has_own_sets = bool(metrics["ood"].keys() - {UNSEEN})
    return "inspection" not in metrics and ("last_head" in metrics or has_own_sets)


def summary(metrics: dict[str, Any], model: str = "") -> str:
    """With the path of the `model`, it also gives the command to go on with."""
    answered = answers(metrics, model) if "classes" in metrics else {}
    plain = [line for key, lines in answered.items() for line in (key, *(f"  {x}" for x in lines))]
    blocks = [change_sentences(metrics) if "against" in metrics else [], plain, caveats(metrics)]
    texts = ["\n".join(map(printable, lines)) for lines in blocks]
    if is_research(metrics) or not answered:
        figures = (f"{key} {metrics[key]:.4f}" for key in ("accuracy", "nll", "brier", "ece"))
        texts += ["  ".join(figures)] if not answered or metrics["class_names"][1:] else []
        tables = auroc_table(metrics), openood_table(metrics)
        texts += [as_text(each) for each in tables if each[1:]]
    return "\n\n".join(filter(None, texts))
