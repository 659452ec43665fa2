"""The pictures of `predict --maps`: one for each input, at its relative path."""

import os
from collections.abc import Iterator
from itertools import count, tee
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from turing_jax.errors import TuringError
from turing_jax.report.galleries import encoded
from turing_jax.report.overlay import overlaid
from turing_jax.report.verdicts import map_columns
from turing_jax.runtime.outputs import may_replace
from turing_jax.runtime.storage import local_path, replacing

_MARK = "Software", "turing_jax"


class MapFiles:
    """It replaces only earlier maps, and never one that it has just written."""

    def __init__(self, folder: Path, inputs: list[str], reader: Any) -> None:
        given = [Path(os.path.abspath(local_path(each))) for each in inputs]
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

    def _save(self, source: str, picture: Image.Image) -> str:
        path = next(
            path
            for path in self._names(source)
            if str(path).casefold() not in self.written and may_replace(path, "\0".join(_MARK))
        )
        self.written.add(str(path).casefold())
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
