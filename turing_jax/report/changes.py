"""What changed between two models: in a sentence, by class, and picture by picture."""

from typing import Any, NamedTuple

from turing_jax.data.samples import Samples
from turing_jax.errors import some
from turing_jax.report.galleries import card_of
from turing_jax.report.tables import Table

_MOST_CARDS = 24
_HEADINGS = {"broken": "Right before, and wrong now", "mended": "Wrong before, and right now"}


class Change(NamedTuple):
    """An image on which just one of the models is right."""

    path: str
    label: str
    other: str
    this: str
    change: str
    samples: Samples
    row: int


def _points(found: dict[str, Any]) -> str:
    low, high = (100 * end for end in found["interval"])
    return f"{100 * found['difference']:+.1f} points ({low:+.1f} to {high:+.1f})"


def sentences(found: dict[str, Any]) -> list[str]:
    opening = {
        "better": "This model is better than the other",
        "worse": "This model is worse than the other",
    }.get(found["outcome"], "These images do not tell the two models apart")
    what = "verdicts" if found["by_verdict"] else "predictions"
    lines = [
        f"{opening}: {found['accuracy']:.1%} of its {what} are right against "
        f"{found['other_accuracy']:.1%}, {_points(found)}, p = {found['p_value']:.2g}.",
        f"Of {found['images']:,} images that neither has seen, {found['mended']:,} are mended and "
        f"{found['broken']:,} broken. It flags {found['flagged']:.1%} of them, and the other "
        f"{found['other_flagged']:.1%}.",
    ]
    for outcome in ("better", "worse"):
        if names := [name for name, each in found["classes"].items() if each["outcome"] == outcome]:
            lines.append(f"It is {outcome} on {some(names, 10)}.")
    return lines


def class_table(found: dict[str, Any]) -> Table:
    """The largest changes first."""
    ordered = sorted(found["classes"].items(), key=lambda item: -abs(item[1]["difference"]))
    rows = [
        [
            name,
            f"{each['images']:,}",
            *(f"{each[key]:.1%}" for key in ("other_accuracy", "accuracy")),
            _points(each),
            f"{each['p_value']:.2g}",
            each["outcome"],
            *(f"{each[key]:.1%}" for key in ("other_flagged", "flagged")),
        ]
        for name, each in ordered
    ]
    header = ["class", "images", "right before", "right now", "difference", "p", "this one is"]
    return [[*header, "flagged before", "flagged now"], *rows]


def table(changed: list[Change]) -> Table:
    return [list(map(str, row[:-2])) for row in (Change._fields, *changed)]


def cards(changed: list[Change]) -> dict[str, list[dict[str, Any]]]:
    found = {}
    for change, heading in _HEADINGS.items():
        own = [each for each in changed if each.change == change]
        # Evenly spread, so that one class does not fill the gallery.
        shown = own[:: -(-len(own) // _MOST_CARDS) or 1]
        count = f"{len(shown)} of the {len(own):,} in changed.csv"
        found[f"{heading}: {count}"] = [
            card_of(each.path, each.samples.picture(each.row)) | each._asdict() for each in shown
        ]
    return found
