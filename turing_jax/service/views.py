"""The pictures that the review page shows. Each is decoded as the model does, and drawn anew."""

import hashlib

from PIL import Image
from starlette.responses import Response

from turing_jax.data.images.decode import FileBytes, file_and_frame, open_file
from turing_jax.data.images.preprocess import picture_of
from turing_jax.errors import TuringError
from turing_jax.heads import defect_maps
from turing_jax.report.pictures import overlaid, thumbnail
from turing_jax.service.pile import Card, Pile

_SMALL, _LARGE = 256, 1024


def _sent(picture: Image.Image, side: int) -> Response:
    content, kind = thumbnail(picture, side, quality=90)
    return Response(content, 200, {"cache-control": "private, max-age=3600"}, f"image/{kind}")


def _as_judged(card: Card) -> FileBytes:
    """Whatever has taken the file's place since is not shown."""
    path, frame = file_and_frame(card.path)
    try:
        with open_file(path) as file:
            content = file.read()
    except (OSError, ValueError) as error:
        raise TuringError(f"{path} is gone") from error
    if hashlib.sha256(content).hexdigest() != card.checksum:
        raise TuringError(f"{path} has changed since it was judged")
    return FileBytes(content, path, frame)


def small(pile: Pile, card: Card) -> Response:
    return _sent(picture_of(pile.reader(_as_judged(card))), _SMALL)


def large(pile: Pile, card: Card) -> Response:
    picture = pile.reader.whole(_as_judged(card))
    return _sent(picture.convert("L") if pile.reader.shape[2] == 1 else picture, _LARGE)


def mapped(pile: Pile, card: Card) -> Response:
    if card.grid is None:
        raise TuringError("this model has no maps")
    picture = pile.reader.whole(_as_judged(card))
    heat = defect_maps.enlarged(card.grid, (picture.height, picture.width), pile.reader)
    mask = defect_maps.marked(heat, card.row["flagged"], pile.limits.score_above)
    return _sent(overlaid(picture, heat, defect_maps.boxes(mask, heat)), _LARGE)


def of_training(pile: Pile, number: int) -> Response:
    if not (pile.root and 0 <= number < len(pile.model.nearest)):
        raise TuringError("there is no such training picture")
    return _sent(picture_of(pile.reader(pile.root / pile.model.nearest[number])), _SMALL)


VIEWS = {"small": small, "large": large, "map": mapped}
