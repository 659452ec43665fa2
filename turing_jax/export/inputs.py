"""A graph's input, and a picture's way to the model's size. It is Pillow's but for rounding.

Runtimes disagree on `Resize`: OpenVINO ignores its `antialias`. So each axis is multiplied by a
matrix of the filter's weights, which the graph works out from the picture's size.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from turing_jax.data.images.colour import NEARLY_WHITE
from turing_jax.data.images.preprocess import MARGIN_GREY, MOST_STRETCH, Preprocessing
from turing_jax.data.readers import Pictures, Reader

_LUMA = (19595 / 65536, 38470 / 65536, 7471 / 65536)  # Pillow's own weights
# For each number of channels: where red, green, blue and the opacity are, and if there is one.
_PLACES = [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 2, 0], [0, 1, 2, 3]]
_HAS_OPACITY = [0, 0, 1, 0, 1]


class _Value:
    """A float32 value of the graph, so that formulas read as such."""

    def __init__(self, graph: Any, name: str) -> None:
        self.graph, self.name = graph, name

    def op(self, kind: str, *others: Any, **attributes: Any) -> "_Value":
        """Another input is a value, a name, or numbers."""
        names = [getattr(each, "name", each) for each in others]
        names = [n if isinstance(n, str) else self.graph.constant(n, np.float32) for n in names]
        return _Value(self.graph, self.graph.op(kind, self.name, *names, **attributes))

    def __add__(self, other: Any) -> "_Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "_Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "_Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "_Value":
        return self.op("Div", other)

    def __lt__(self, other: Any) -> "_Value":
        """1 or 0."""
        return self.op("Less", other).as_float()

    def as_float(self) -> "_Value":
        return _Value(self.graph, self.graph.cast(self.name, np.float32))

    def nearest(self) -> "_Value":
        return (self + 0.5).op("Floor")

    def levels(self) -> "_Value":
        return self.nearest().op("Clip", 0, 255)

    def over(self, reduction: str, *axes: int) -> "_Value":
        return self.op(reduction, self.graph.integers(axes))

    def side(self, axis: int) -> "_Value":
        """Its length there, as one integer in a list."""
        return self.op("Shape").op("Gather", self.graph.integers([axis]))


def _opaque(x: _Value, rule: Preprocessing, deep: bool) -> _Value:
    """From (N, C, H, W), with one to four channels, to three of 8 bits."""
    graph, count = x.graph, x.side(1).name
    places = graph.reshape(graph.op("Gather", graph.constant(_PLACES, np.int64), count), [4])
    colour, opacity = (
        x.op("Gather", graph.op("Gather", places, graph.integers(which)), axis=1)
        for which in ([0, 1, 2], [3])
    )
    if deep and rule.levels:
        black, white = rule.levels
        colour, opacity = ((colour - black) * 255 / (white - black)).levels(), opacity / 257
    counts = graph.op("Gather", graph.constant(_HAS_OPACITY, np.float32), count)
    clear = (opacity * -1 + 255) * counts
    on_black = colour - colour * clear / 255
    on_white = (on_black + clear).levels()
    if not rule.rules.as_shown:
        return on_white
    on_black = on_black.levels()
    blank = on_white.over("ReduceMin", 1, 2, 3) * -1 < 0.5 - NEARLY_WHITE
    drawn = on_black.over("ReduceMax", 1, 2, 3) * -1 < 0
    return on_white + (on_black - on_white) * (blank * drawn)


def _box(height: _Value, width: _Value, rule: Preprocessing) -> list[_Value]:
    """The height and width of the whole picture, once it is resized."""
    if rule.region:
        left, top, right, bottom = rule.box(1, 1)
        return [height * 0 + (bottom - top), width * 0 + (right - left)]
    if rule.framing == "crop":
        shorter = height.op("Min", width)
        return [(side * rule.short_side / shorter).op("Floor") for side in (height, width)]
    full_height, full_width = rule.shape[:2]
    by_height, by_width = width * full_height, height * full_width  # the two factors, times H W
    most = 10 * MOST_STRETCH if rule.pads else 1e12
    sides = []
    for full, own, other, across in (
        (full_height, by_height, by_width, width),
        (full_width, by_width, by_height, height),
    ):
        kept = (other / across).nearest().op("Max", 1)
        sides.append((kept - full) * (other * most < own * 10) + full)
    return sides


def _filter(distance: _Value, name: str) -> _Value:
    near = distance.op("Clip", 0, 1)
    if name == "bilinear":
        return near * -1 + 1
    far = distance.op("Clip", 1, 2)
    return (near * 1.5 - 2.5) * near * near + 1 - (((far - 5) * far + 8) * far - 4) * 0.5


def _centres(count: _Value) -> _Value:
    """Of that many pixels, as a column."""
    graph = count.graph
    ends = (graph.constant(0, np.int64), graph.reshape(count.name, []), graph.constant(1, np.int64))
    return _Value(graph, graph.reshape(graph.op("Range", *ends), [-1, 1])).as_float() + 0.5


def _margin(size: _Value, axis: int, rule: Preprocessing) -> _Value:
    """Where the picture starts in the model's, down (0) or across (1)."""
    if rule.region:
        return size * 0 + rule.box(1, 1)[1 - axis]
    return ((size * -1 + rule.shape[axis]) / 2).op("Round" if rule.framing == "crop" else "Floor")


def _resized(x: _Value, size: _Value, axis: int, rule: Preprocessing) -> _Value:
    """Bring the last axis to `size`, framed as the model's `axis` is, and swap the last two."""
    count, source = x.side(3), _centres(x.side(3))
    wanted = _margin(size, axis, rule) * -1 + np.arange(rule.shape[axis])[None]
    if rule.mirror:
        within = wanted - ((wanted + 0.5) / (size * 2)).op("Floor") * size * 2
        wanted = within.op("Min", size * 2 - 1 - within)
    target, scale = wanted.op("Max", 0).op("Min", size - 1), count.as_float() / size
    weights = _filter((source - (target + 0.5) * scale).op("Abs") / scale.op("Max", 1), rule.resize)
    inside = (wanted - target).op("Abs") < 0.5
    x = x.op("MatMul", weights / weights.over("ReduceSum", 0)).levels()
    return ((x - MARGIN_GREY) * inside + MARGIN_GREY).op("Transpose", perm=[0, 1, 3, 2])


def fit_pixels(graph: Any, pixels: str, rule: Preprocessing, deep: bool) -> str:
    """From grey, RGB or RGBA pictures of any one size, (N, H, W, C), to the model's uint8 input."""
    x = _opaque(_Value(graph, pixels).as_float().op("Transpose", perm=[0, 3, 1, 2]), rule, deep)
    if rule.shape[2] == 1:
        x = (x * np.reshape(_LUMA, (1, 3, 1, 1))).over("ReduceSum", 1).levels()
    height, width = _box(x.side(2).as_float(), x.side(3).as_float(), rule)
    x = _resized(_resized(x, width, 1, rule), height, 0, rule)
    fitted = graph.reshape(x.op("Transpose", perm=[0, 2, 3, 1]).name, [-1, *rule.shape])
    return graph.cast(fitted, np.uint8)


def enlarge_map(graph: Any, grid: str, patches: Sequence[int], pixels: str, rule: Any) -> str:
    """The way back, as `defect_maps.enlarged` goes it: from (N, rows, columns) to (N, H, W)."""
    heat, counts = _Value(graph, grid), [_Value(graph, pixels).side(axis) for axis in (1, 2)]
    sizes = _box(counts[0].as_float(), counts[1].as_float(), rule)
    for axis in (1, 0):
        count, size, full, cells = counts[axis], sizes[axis], rule.shape[axis], patches[axis]
        start = _margin(size, axis, rule)
        places = (_centres(count) * size / count.as_float() + start) * (cells / full)
        apart = ((places - 0.5).op("Clip", 0, cells - 1) - np.arange(cells)[None]).op("Abs")
        seen = (places - cells / 2).op("Abs") < cells / 2
        weights = (_filter(apart, "bilinear") * seen).op("Transpose")
        heat = heat.op("MatMul", weights).op("Transpose", perm=[0, 2, 1])
    return heat.name


class GraphInput:
    """What an exported graph takes. This one is for embeddings, which go in as they are."""

    def __init__(self, reader: Any, deep: bool) -> None:
        self.reader, self.deep = reader, deep
        self.dtype, self.shape = reader.dtype, reader.shape  # of one sample

    def fitted(self, graph: Any) -> str:
        """Add what brings the input to the model's, and return that value."""
        return self.reader.input_name

    def probe(self) -> np.ndarray:
        """One made-up sample, which tells nothing of the training data."""
        return np.random.default_rng(0).standard_normal((1, *self.shape)).round(2).astype("f4")

    def facts(self) -> dict[str, Any]:
        """What a program that feeds the graph must know."""
        return {}


class PixelInput(GraphInput):
    def __init__(self, reader: Any, deep: bool) -> None:
        self.reader, self.deep = reader, deep
        self.dtype = np.uint16 if deep and reader.levels else np.uint8
        self.shape = ("height", "width", "channels")

    def fitted(self, graph: Any) -> str:
        return fit_pixels(graph, self.reader.input_name, self.reader, self.deep)

    def probe(self) -> np.ndarray:
        (height, width, _), levels = self.reader.shape, self.deep and self.reader.levels
        black, white = levels or (0, 255)
        # Enlarging by a power of two is exact, so the graph rounds as Pillow does.
        factor = math.gcd(height, width, 8 if min(height, width) >= 64 else 2)
        down, across = np.ogrid[: height // factor, : width // factor]
        waves = np.sin(down[..., None] / [2, 3, 5] + across[..., None] / [7, 4, 3])
        return np.round(black + (white - black) * (0.5 + 0.4 * waves[None])).astype(self.dtype)

    def facts(self) -> dict[str, Any]:
        reader = self.reader
        margin = "between its mirror images" if reader.mirror else "on grey 128"
        kept = f"keep the proportions, centre it {margin}"
        rule = kept if reader.pads else "stretch the whole picture"
        if reader.framing == "crop":
            rule = f"bring the shorter side to {reader.short_side}, keep the middle"
        if reader.region:
            rule = f"stretch the part at these shares of left, top, right, bottom: {reader.region}"
        resize = f"{rule}, {reader.resize} with antialiasing"
        return {"channels": "RGB", "shape": reader.shape, "resize": resize, "levels": reader.levels}


def graph_input(reader: Reader, deep: bool) -> GraphInput:
    """With `deep`, a model of 16-bit pictures takes uint16."""
    return (PixelInput if isinstance(reader, Pictures) else GraphInput)(reader, deep)
