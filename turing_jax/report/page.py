"""report.html: one page with everything inside it."""

import io
import warnings
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from turing_jax.config import flatten
from turing_jax.data.ood import OodPart
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.report import pictures, plots, summary
from turing_jax.report.plots import learning_curves
from turing_jax.runtime.process import printable

_MOST_CLASSES_IN_A_MATRIX, _MOST_CLASS_ROWS = 30, 100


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


def render_page(
    config: dict[str, Any],
    reader: Reader,
    metrics: dict[str, Any],
    scores: plots.Scores,
    tested: Samples,
    ood: dict[str, list[OodPart]],
    nearest: Samples | None = None,
    progress: list[dict[str, Any]] | None = None,
    doubtful: list[pictures.Doubtful] | None = None,
    changed: list[pictures.Change] | None = None,
) -> str:
    classes, inspected = len(metrics["class_names"]), metrics.get("inspection")
    sections = {
        "Is the image foreign?": plots.histograms(scores, metrics)
        + plots.roc_curves(scores, metrics),
        "Is the prediction wrong?": plots.calibration(scores, metrics) if classes > 1 else [],
        "Learning curves": learning_curves(progress or [], metrics),
        "Heads": plots.heads(metrics) + plots.early_exit(metrics),
    }
    present = [item for item in metrics["classes"].items() if item[1]["images"]]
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
        answers=summary.answers(metrics),
        caveats=summary.caveats(metrics),
        promises=summary.promise_table(metrics),
        with_interval=summary.with_interval,
        weakest=sorted(present, key=lambda item: item[1]["recall"])[:_MOST_CLASS_ROWS],
        matrix=metrics["confusion"] if 1 < classes <= _MOST_CLASSES_IN_A_MATRIX else None,
        score_tables=[summary.auroc_table(metrics), summary.openood_table(metrics)],
        sections={title: list(map(_plot, each)) for title, each in sections.items() if each},
        galleries={} if inspected else pictures.galleries(metrics, scores, tested, nearest),
        inspection=inspected
        and {
            "tables": [summary.kind_table(inspected), summary.rate_table(inspected)],
            "cases": pictures.inspection_cases(reader, metrics, scores, tested, ood),
        },
        against="against" in metrics
        and {
            "sentences": summary.change_sentences(metrics["against"]),
            "table": summary.change_table(metrics["against"]),
            "cards": pictures.change_cards(changed or []),
        },
        doubtful=pictures.doubtful_cards(doubtful or []),
    )
