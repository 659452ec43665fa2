"""report.html: one page with everything inside it."""

import io
import warnings
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from turing_jax.config import flatten
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.report import answers, pictures, plots, summary
from turing_jax.report.tables import Table
from turing_jax.runtime.process import printable

_MOST_CLASSES_IN_A_MATRIX, _MOST_CLASS_ROWS, _MOST_PAIRS = 12, 100, 30


def _plot(figure: Figure) -> dict[str, str]:
    """Text stays text, so that the browser's fonts draw names in any script."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return {
        "url": pictures.data_url(file.getvalue(), "svg+xml"),
        "title": figure.axes[0].get_title(),
    }


def _as_text(value: Any) -> Any:
    """What the template itself has made HTML stays as it is."""
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _class_table(metrics: dict[str, Any]) -> Table:
    present = [item for item in metrics["classes"].items() if item[1]["images"]]
    rows = [
        [
            name,
            f"{each['images']:,}",
            answers.recall_of(each),
            *("-" if each[key] is None else f"{each[key]:.1%}" for key in ("precision", "flagged")),
        ]
        for name, each in sorted(present, key=lambda item: item[1]["recall"])[:_MOST_CLASS_ROWS]
    ]
    return [["class", "images", "recall", "precision", "flagged"], *rows]


def _matrix(metrics: dict[str, Any]) -> list[tuple[str, list[int]]]:
    """Its columns are numbered, so that it fits a phone whatever the names."""
    if len(names := metrics["class_names"]) > _MOST_CLASSES_IN_A_MATRIX:
        return []
    own = [(f"{at + 1} {names[at]}", row) for at, row in enumerate(metrics["confusion"])]
    unknown = list(metrics.get("unseen_confusion", {}).items())[:_MOST_CLASS_ROWS]
    return [*own, *((f"{name} (unknown)", row) for name, row in unknown)]


def _for_researchers(
    metrics: dict[str, Any], scores: plots.Scores, progress: Any
) -> dict[str, Any]:
    several, foreign = metrics["class_names"][1:], plots.histograms(scores, metrics)
    sections = {
        "Is the image foreign?": foreign + plots.roc_curves(scores, metrics),
        "Is the prediction wrong?": plots.calibration(scores, metrics) if several else [],
        "Learning curves": plots.learning_curves(progress or [], metrics),
        "Heads": plots.heads(metrics) + plots.early_exit(metrics),
    }
    return {title: list(map(_plot, each)) for title, each in sections.items() if each}


def render_page(
    evaluated: pictures.Evaluated,
    config: dict[str, Any],
    reader: Reader,
    model: str,
    nearest: Samples | None = None,
    progress: list[dict[str, Any]] | None = None,
    doubtful: list[pictures.Doubtful] | None = None,
    changed: list[pictures.Change] | None = None,
) -> str:
    """`model` is its path, for the command that the page gives."""
    metrics, scores = evaluated.metrics, evaluated.scores
    several, inspected = metrics["class_names"][1:], metrics.get("inspection")
    if inspected:
        galleries = pictures.inspection_cases(evaluated, reader)
    else:
        galleries = pictures.galleries(evaluated, nearest)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("turing_jax.report", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        config=config,
        settings=flatten(config),
        metrics=metrics,
        answers=answers.answers(metrics, model),
        caveats=answers.caveats(metrics),
        promises=answers.promise_table(metrics),
        classes=_class_table(metrics) if several else [],
        matrix=_matrix(metrics) if several else [],
        confusions=answers.confusions(metrics, _MOST_PAIRS) if several else [],
        research=summary.is_research(metrics),
        score_tables=[summary.auroc_table(metrics), summary.openood_table(metrics)],
        sections={} if inspected else _for_researchers(metrics, scores, progress),
        galleries=[*galleries, pictures.doubtful_gallery(doubtful or [])],
        inspection=inspected
        and {
            "tables": [answers.rate_table(inspected), answers.kind_table(inspected)],
            "plots": [_plot(plots.histogram(scores, metrics, "fused", "How odd each picture is"))],
        },
        against="against" in metrics
        and {
            "sentences": answers.change_sentences(metrics),
            "table": answers.change_table(metrics["against"]),
            "galleries": pictures.change_galleries(changed or []),
        },
    )
