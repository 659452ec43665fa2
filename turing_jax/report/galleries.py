"""The pictures of a report."""

import base64
import io
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from turing_jax.data.images.preprocess import picture_of
from turing_jax.data.samples import ClassName, Samples

_SIZE, _NEIGHBOURS, _THUMBNAIL = 12, 3, 128
_QUALITY = {"quality": 85, "compress_level": 1}  # of JPEG; and of PNG, which is slow at more


class Doubtful(NamedTuple):
    """A training image that was set aside, or whose left-out prediction contradicts its label."""

    path: str
    label: ClassName
    prediction: ClassName
    margin: float | None  # of the prediction over the label, in logits
    reason: str
    picture: np.ndarray | None


def encoded(picture: Image.Image, kind: str, **options: Any) -> bytes:
    """As "png" or "jpeg". It is in sRGB already, so no profile goes with it."""
    picture.save(file := io.BytesIO(), kind, icc_profile=None, **_QUALITY | options)
    return file.getvalue()


def thumbnail(picture: Image.Image, side: int, **options: Any) -> tuple[bytes, str]:
    """Return it within that side, and its kind. JPEG would smear a tiny one."""
    kind = "png" if max(picture.size) < _THUMBNAIL else "jpeg"
    picture.thumbnail((side, side))
    return encoded(picture, kind, **options), kind


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64," + base64.b64encode(content).decode()


def card_of(name: str, pixels: np.ndarray | None) -> dict[str, Any]:
    url = "" if pixels is None else data_url(*thumbnail(picture_of(pixels), _THUMBNAIL))
    return {"name": name, "url": url}


def galleries(
    figures: dict[str, Any],
    scores: Mapping[str, np.ndarray],
    tested: Samples,
    nearest: Samples | None,
) -> dict[str, list[dict[str, Any]]]:
    names, reasons = figures["class_names"], list(figures["verdict"]["sets"]["test"]["reasons"])
    test = {key[5:]: values for key, values in scores.items() if key.startswith("test/")}

    def card(row: int) -> dict[str, Any]:
        return card_of(tested.names[row], tested.picture(row)) | {
            "label": names[test["label"][row]],
            "prediction": names[test["prediction"][row]],
            "confidence": test["confidence"][row],
            "p_value": test["p_value"][row],
        }

    def explained(row: int) -> dict[str, Any]:
        own = card(row) | {"reason": reasons[test["reason"][row]]}
        rows = test["nearest"][row] if nearest and "nearest" in test else ()
        others = [card_of(nearest.names[at], nearest.picture(at)) for at in rows if nearest]
        return own | {
            "nearest": [each for each in others if each["name"] != own["name"]][:_NEIGHBOURS]
        }

    familiar, confident = np.argsort(test["fused"]), np.argsort(-test["confidence"])
    flagged = round(figures["verdict"]["sets"]["test"]["flagged"] * len(familiar))
    wrong = confident[(test["prediction"] != test["label"])[confident]]
    return {
        "flagged": [explained(row) for row in familiar[::-1][: min(flagged, _SIZE)]],
        "Most confident mistakes": [card(row) for row in wrong[:_SIZE]],
        "Least confident predictions": [card(row) for row in confident[::-1][:_SIZE]],
        "Most familiar images": [card(row) for row in familiar[:_SIZE]],
    }


def doubtful_cards(doubtful: list[Doubtful]) -> list[dict[str, Any]]:
    return [card_of(each.path, each.picture) | each._asdict() for each in doubtful[: 2 * _SIZE]]
