"""report.html: one page with everything inside it."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from turing_jax.config import Config, flatten
from turing_jax.data.dataset import Part
from turing_jax.data.images import ClassName, Images
from turing_jax.data.pictures import picture_of
from turing_jax.report import plots
from turing_jax.report.summary import auroc_table

_GALLERY_SIZE = 12
_THUMBNAIL = (128, 128)


def _data_url(file: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _plot(figure: Figure) -> dict[str, str]:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return {"url": _data_url(file), "title": figure.axes[0].get_title()}


def _card(row: int, scores: plots.Scores, test: Part, names: list[ClassName]) -> dict[str, Any]:
    picture, file = picture_of(Images(test.images.pixels)[test.images.rows[row]]), io.BytesIO()
    picture.thumbnail(_THUMBNAIL)
    picture.save(file, "PNG")
    return {
        "url": _data_url(file),
        "name": f"test image {row}" if test.paths is None else test.paths[row],
        "label": names[scores["test/label"][row]],
        "prediction": names[scores["test/prediction"][row]],
        "confidence": scores["test/confidence"][row],
        "p_value": scores["test/p_value"][row],
    }


def render_page(
    config: Config,
    figures: dict[str, Any],
    scores: plots.Scores,
    history: np.ndarray,
    test: Part,
    class_names: list[ClassName],
) -> str:
    sections = {
        "Is the image foreign?": plots.histograms(scores, figures)
        + plots.roc_curves(scores, figures),
        "Is the prediction wrong?": plots.calibration(scores, figures),
        "Training and heads": plots.training_curves(history, figures) + plots.heads(figures),
    }
    by_uncertainty = np.argsort(scores["test/fused"], kind="stable")
    galleries = {
        "Most certain test images": by_uncertainty,
        "Least certain test images": by_uncertainty[::-1],
        "Least confident predictions": np.argsort(scores["test/confidence"], kind="stable"),
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("turing_jax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        config=config,
        settings=flatten(config),
        figures=figures,
        aurocs=auroc_table(figures),
        sections={title: [_plot(figure) for figure in each] for title, each in sections.items()},
        galleries={
            title: [_card(row, scores, test, class_names) for row in rows[:_GALLERY_SIZE]]
            for title, rows in galleries.items()
        },
    )
