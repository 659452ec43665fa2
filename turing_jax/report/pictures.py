"""The pictures that are shown: in a report's galleries, and under their heat maps."""

import base64
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from turing_jax.calibration.drift import plain_reason
from turing_jax.data.discovery.masks import read_mask
from turing_jax.data.images.preprocess import picture_of
from turing_jax.data.ood import UNSEEN, OodPart
from turing_jax.data.readers import Reader
from turing_jax.data.samples import ClassName, Samples
from turing_jax.errors import TuringError
from turing_jax.heads.defect_maps import enlarged
from turing_jax.report.verdicts import map_columns
from turing_jax.runtime.outputs import may_replace
from turing_jax.runtime.storage import local_path, replacing

# From a map's value, in standard deviations of good pictures' peaks, to red, green, blue, opacity.
_VALUES = (0.5, 2.0, 6.0)
_COLOURS = ((255, 230, 0, 0), (255, 190, 0, 110), (230, 0, 0, 170))
_PIXELS_A_LINE = 300

_MOST_CARDS, _MOST_MAPS, _NEIGHBOURS = 60, 24, 3
_SMALL, _LARGE, _MAP_SIDE = 128, 256, 480  # in pixels
_QUALITY = {"quality": 85, "compress_level": 1}  # of JPEG; and of PNG, which is slow at more
_HEADINGS = {"broken": "Only the other is right", "mended": "Only this model is right"}
_MARK = "Software", "turing_jax"


def overlaid(picture: Image.Image, heat: np.ndarray, boxes: Iterable[Sequence[int]]) -> Image.Image:
    """The picture under its heat map. The colours mean the same on every picture."""
    steps = np.linspace(_VALUES[0], _VALUES[-1], 256)
    bands = [np.interp(steps, _VALUES, band) for band in np.transpose(_COLOURS)]
    palette = np.array(bands, np.uint8).T
    levels = ((heat - steps[0]) / (steps[1] - steps[0])).clip(0, 255).astype(np.uint8)
    colours, result = Image.fromarray(palette[levels]), picture.convert("RGB")
    result.paste(colours, mask=colours)
    width = 1 + max(result.size) // _PIXELS_A_LINE
    for left, top, right, bottom in boxes:
        ImageDraw.Draw(result).rectangle((left, top, right - 1, bottom - 1), None, "red", width)
    return result


class Doubtful(NamedTuple):
    """A training image that is odd, or whose left-out prediction contradicts its label."""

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
    kind = "png" if max(picture.size) < _SMALL else "jpeg"
    picture.thumbnail((side, side))
    return encoded(picture, kind, **options), kind


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64," + base64.b64encode(content).decode()


class Evaluated(NamedTuple):
    """The contents of metrics.json and of scores.npz, and the images that they are of."""

    metrics: dict[str, Any]
    scores: dict[str, np.ndarray]
    tested: Samples
    ood: dict[str, list[OodPart]]


class Gallery(NamedTuple):
    heading: str
    total: int  # of which the first are the cards
    cards: list[dict[str, Any]]
    remark: str = ""


def _card(name: str, pixels: np.ndarray | None, *lines: str, side: int = _LARGE) -> dict[str, Any]:
    url = "" if pixels is None else data_url(*thumbnail(picture_of(pixels), side))
    return {"name": name, "url": url, "lines": list(filter(None, lines)), "nearest": []}


def galleries(evaluated: Evaluated, bank: Samples | None) -> list[Gallery]:
    metrics, scores, tested, ood = evaluated
    names, reasons = metrics["class_names"], list(metrics["verdict"]["sets"]["test"]["reasons"])
    below = metrics["verdict"]["p_value_below"]

    def card(samples: Samples, of: str, row: int, label: object) -> dict[str, Any]:
        said, flagged = names[scores[f"{of}/prediction"][row]], scores[f"{of}/p_value"][row] < below
        lines = [
            f"labelled {label}",
            f"taken for {said}, {scores[f'{of}/confidence'][row]:.0%} sure",
        ]
        reason = f"flagged: {plain_reason(reasons[scores[f'{of}/reason'][row]])}" * bool(flagged)
        return _card(samples.names[row], samples.picture(row), *lines * bool(names[1:]), reason)

    def own(row: int) -> dict[str, Any]:
        return card(tested, "test", row, names[tested.labels[row]])

    def explained(row: int) -> dict[str, Any]:
        rows = scores["test/nearest"][row] if bank and "test/nearest" in scores else ()
        nearest = [
            _card(bank.names[at], bank.picture(at), str(names[bank.labels[at]]), side=_SMALL)
            for at in rows
            if bank and bank.names[at] != tested.names[row]
        ]
        return own(row) | {"nearest": nearest[:_NEIGHBOURS]}

    def gallery(heading: str, rows: np.ndarray, make: Any, remark: str = "") -> Gallery:
        return Gallery(heading, len(rows), list(map(make, rows[:_MOST_CARDS])), remark)

    strange, sure = np.argsort(-scores["test/fused"]), np.argsort(-scores["test/confidence"])
    wrong = sure[(scores["test/prediction"] != tested.labels)[sure]]
    found = [gallery("Mistakes, the most confident first", wrong, own)]
    for unseen in (part.samples.completed() for part in ood.get(UNSEEN, ())):
        rows, labels = np.argsort(scores[f"{UNSEEN}/fused"]), unseen.given_labels
        heading = "Of classes that the model lacks, the least noticed first"
        found.append(
            gallery(heading, rows, lambda row, s=unseen, y=labels: card(s, UNSEEN, row, y[row]))
        )
    flagged = strange[scores["test/p_value"][strange] < below]
    has_nearest = "test/nearest" in scores and bank
    remark = "Each has its nearest training images beside it." if has_nearest else ""
    return [*found, gallery("Flagged images", flagged, explained, remark)]


def doubtful_gallery(doubtful: list[Doubtful]) -> Gallery:
    cards = [
        _card(path, picture, f"labelled {label}", f"looks like {other}" if other != "" else reason)
        for path, label, other, _, reason, picture in doubtful[:_MOST_CARDS]
    ]
    remark = "Training images to check. `turing review --model=RUN` shows them all."
    return Gallery("Doubtful labels", len(doubtful), cards, remark)


class Change(NamedTuple):
    """An image on which just one of the models is right."""

    path: str
    label: str
    other: str
    this: str
    change: str
    samples: Samples
    row: int


def change_galleries(changed: list[Change]) -> Iterator[Gallery]:
    for change, heading in _HEADINGS.items():
        own = [each for each in changed if each.change == change]
        # Evenly spread, so that one class does not fill the gallery.
        step, cards = -(-len(own) // _MOST_CARDS) or 1, []
        for path, label, other, this, _, samples, row in own[::step]:
            lines = f"labelled {label}", f"other: {other}", f"this: {this}"
            cards.append(_card(path, samples.picture(row), *lines))
        yield Gallery(heading, len(own), cards, "changed.csv lists them all.")


def _map_card(reader: Any, samples: Samples, row: int, grid: np.ndarray) -> dict[str, Any]:
    size = samples.own_size(row)
    picture = picture_of(samples.images[row]).crop(reader.box(*size))
    small = [max(1, round(side * _MAP_SIDE / max(size))) for side in size[::-1]]
    picture = picture.resize(small)
    heat = np.asarray(Image.fromarray(enlarged(grid, size, reader)).resize(small))
    views = {"picture": picture, "map": overlaid(picture, heat, ())}
    if samples.masks is not None and samples.masks[row]:
        truth = Image.fromarray(np.uint8(255) * read_mask(samples.masks[row]))
        truth = truth.resize(small, Image.Resampling.BOX)
        views["true mask"] = truth.point(lambda value: 255 * (value > 0))
    urls = {title: data_url(encoded(view, "jpeg"), "jpeg") for title, view in views.items()}
    return {"name": samples.completed().names[row], "views": urls}


def inspection_cases(evaluated: Evaluated, reader: Reader) -> list[Gallery]:
    """The worst misses and false alarms, and defects that were caught, each under its heading."""
    metrics, scores, tested, ood = evaluated
    defective = {name: parts[0].samples for name, parts in ood.items() if len(parts) == 1}

    def rising(sets: dict[str, Samples], flagged: bool) -> Iterator[tuple[float, str, Any]]:
        for name in sets:
            chosen = (scores[f"{name}/p_value"] < metrics["verdict"]["p_value_below"]) == flagged
            yield from ((scores[f"{name}/fused"][row], name, row) for row in np.flatnonzero(chosen))

    def gallery(heading: str, sets: dict[str, Samples], flagged: bool) -> Gallery:
        found = sorted(rising(sets, flagged), reverse=flagged)
        cards = [
            _map_card(reader, sets[name], row, scores[f"{name}/map"][row])
            for _, name, row in found[:_MOST_MAPS]
        ]
        return Gallery(heading, len(found), cards)

    return [
        gallery("Defects that were missed", defective, False),
        gallery("Good pictures that were rejected", {"test": tested}, True),
        gallery("Defects that were caught, the clearest first", defective, True),
    ]


class MapFiles:
    """The pictures of `predict --maps`. It replaces only maps of an earlier call."""

    def __init__(self, folder: Path, paths: list[str], inputs: Any, reader: Any) -> None:
        """`inputs` are what is to be drawn, of all that lies at these `paths`."""
        given = [Path(os.path.abspath(local_path(each))) for each in paths]
        for each in given:
            if each.is_dir() and folder.resolve().is_relative_to(each.resolve()):
                raise TuringError(f"{folder} is in {each}, so its maps would be taken for pictures")
        if folder.is_file():
            raise TuringError(f"{folder} is a file; --maps takes a folder")
        homes = [each if each.is_dir() else each.parent for each in given]
        self.folder, self.base, self.written = folder, os.path.commonpath(homes), set[str]()
        self.reader = reader
        # The model reads one copy. The other gives each picture again, at its own size.
        self.inputs, self._drawn = tee(reader.inputs(inputs))

    def _names(self, source: str) -> Iterator[Path]:
        path = self.folder / os.path.relpath(source, self.base)
        # A frame's or a row's number follows the ending, and must stay.
        if path.suffix[1:].isalnum():
            yield path.with_suffix(".png")
        yield Path(f"{path}.png")
        yield from (Path(f"{path}.{number}.png") for number in count(2))

    def keep(self, maps: list[str | None]) -> None:
        """No later picture takes the name of one of these."""
        self.written.update(path.casefold() for path in maps if path)

    def _save(self, source: str, picture: Image.Image) -> str:
        path = next(
            path
            for path in self._names(source)
            if str(path).casefold() not in self.written and may_replace(path, "\0".join(_MARK))
        )
        self.keep([str(path)])
        (mark := PngImagePlugin.PngInfo()).add_text(*_MARK)
        with replacing(path) as scratch:
            scratch.write_bytes(encoded(picture, "png", pnginfo=mark))
        return str(path)

    def write(self, chunk: Any) -> dict[str, list[Any]]:
        """Draw the next `Prediction` of `inputs`, and return its columns `map` and `boxes`."""
        paths = []
        for heat, boxes, given in zip(chunk.maps, chunk.boxes, self._drawn, strict=False):
            picture = None if heat is None else overlaid(self.reader.whole(given.item), heat, boxes)
            paths.append(picture and self._save(given.name, picture))
        return map_columns(chunk, paths)
