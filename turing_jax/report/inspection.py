"""What a report says and shows of a model that inspects."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from turing_jax.calibration import conformal
from turing_jax.data.discovery.masks import read_mask
from turing_jax.data.images.preprocess import picture_of
from turing_jax.data.ood import OodPart
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Samples
from turing_jax.heads.defect_maps import enlarged
from turing_jax.report.answers import with_interval
from turing_jax.report.galleries import data_url, encoded
from turing_jax.report.overlay import overlaid
from turing_jax.report.tables import Table

_MOST_CARDS, _CARD_SIDE = 12, 320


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


def _card(
    reader: Any, samples: Samples, row: int, grid: np.ndarray, p_value: float
) -> dict[str, Any]:
    size = samples.own_size(row)
    picture = picture_of(samples.images[row]).crop(reader.box(*size))
    small = [max(1, round(side * _CARD_SIDE / max(size))) for side in size[::-1]]
    picture = picture.resize(small)
    heat = np.asarray(Image.fromarray(enlarged(grid, size, reader)).resize(small))
    views = {"picture": picture, "map": overlaid(picture, heat, ())}
    if samples.masks is not None and samples.masks[row]:
        truth = Image.fromarray(np.uint8(255) * read_mask(samples.masks[row]))
        views["true mask"] = truth.resize(small, Image.Resampling.BOX).point(
            lambda v: 255 * (v > 0)
        )
    urls = {title: data_url(encoded(view, "jpeg"), "jpeg") for title, view in views.items()}
    return {"name": samples.completed().names[row], "p_value": p_value, "views": urls}


def cases(
    reader: Reader,
    figures: dict[str, Any],
    scores: Mapping[str, np.ndarray],
    tested: Samples,
    ood: Mapping[str, list[OodPart]],
) -> dict[str, list[dict[str, Any]]]:
    """The worst misses and false alarms, and defects that were caught, each under its heading."""
    held, rate = (figures["verdict"][key] for key in ("calibration_images", "false_alarm_rate"))
    defective = {name: parts[0].samples for name, parts in ood.items() if len(parts) == 1}

    def rising(sets: dict[str, Samples], flagged: bool) -> Iterator[tuple[float, str, Any]]:
        for name in sets:
            chosen = conformal.flagged(scores[f"{name}/p_value"], held, rate) == flagged
            yield from ((scores[f"{name}/fused"][row], name, row) for row in np.flatnonzero(chosen))

    def cards(sets: dict[str, Samples], flagged: bool, most: int) -> list[dict[str, Any]]:
        return [
            _card(
                reader, sets[name], row, scores[f"{name}/map"][row], scores[f"{name}/p_value"][row]
            )
            for _, name, row in sorted(rising(sets, flagged), reverse=flagged)[:most]
        ]

    return {
        "Defects that were missed": cards(defective, False, _MOST_CARDS),
        "Good pictures that were rejected": cards({"test": tested}, True, _MOST_CARDS),
        "The clearest defects": cards(defective, True, _MOST_CARDS // 2),
    }
