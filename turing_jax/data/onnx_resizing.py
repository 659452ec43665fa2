"""The resize rule as ONNX nodes. It differs from Pillow's only in rounding."""

from typing import Any

import numpy as np

from turing_jax.data.pictures import MARGIN_GREY, MOST_STRETCH, Preprocessing

_LUMA = (19595 / 65536, 38470 / 65536, 7471 / 65536)  # Pillow's own weights


def _box_size(graph: Any, own: str, full: tuple[int, ...]) -> str:
    """The height and width of `Preprocessing.box`."""
    frame, own = graph.constant(full, np.float64), graph.cast(own, np.float64)
    factors = graph.op("Div", frame, own)
    least = graph.op("ReduceMin", factors)
    nearly = graph.op("Mul", least, graph.constant(MOST_STRETCH, np.float64))
    kept = graph.op("Round", graph.op("Mul", own, least))
    size = graph.op("Where", graph.op("LessOrEqual", factors, nearly), frame, kept)
    return graph.op("Max", graph.cast(size, np.int64), graph.integers([1]))


def fit_pixels(graph: Any, pixels: str, preprocessing: Preprocessing) -> str:
    """From grey, RGB or RGBA pictures of any one size, (N, H, W, C), to the model's uint8 input."""

    def number(value: float) -> str:
        return graph.constant(value, np.float32)

    def rounded(x: str) -> str:
        nearest = graph.op("Floor", graph.op("Add", x, number(0.5)))
        return graph.op("Clip", nearest, number(0), number(255))

    x = graph.op("Transpose", graph.cast(pixels, np.float32), perm=[0, 3, 1, 2])
    if preprocessing.levels:
        black, white = preprocessing.levels
        x = rounded(
            graph.op("Mul", graph.op("Sub", x, number(black)), number(255 / (white - black)))
        )
    given = graph.op("Shape", x, start=1, end=2)
    last = graph.op("Sub", given, graph.integers([1]))
    # Grey repeats its one channel, and only a second or fourth channel is an opacity.
    coloured = graph.op("Greater", given, graph.integers([2]))
    order = graph.op("Where", coloured, graph.integers([0, 1, 2]), graph.integers([0, 0, 0]))
    has_alpha = graph.op("Equal", graph.op("Mod", given, graph.integers([2])), graph.integers([0]))
    alpha = graph.op("Where", has_alpha, graph.op("Gather", x, last, axis=1), number(255))
    darkness = graph.op("Sub", number(255), graph.op("Gather", x, order, axis=1))
    covered = graph.op("Div", graph.op("Mul", darkness, alpha), number(255))
    x = rounded(graph.op("Sub", number(255), covered))
    height, width, channels = preprocessing.shape
    if channels == 1:
        weighted = graph.op("Mul", x, graph.constant(np.reshape(_LUMA, (1, 3, 1, 1)), np.float32))
        x = rounded(graph.op("ReduceSum", weighted, graph.integers([1])))
    size = full = graph.integers([height, width])
    if preprocessing.rules.proportions:
        size = _box_size(graph, graph.op("Shape", x, start=2), preprocessing.shape[:2])
    across = graph.op("Gather", size, graph.integers([1]))
    for rest in ([graph.op("Shape", x, start=2, end=3), across], [size]):
        resized = graph.op(
            "Resize",
            *(x, "", "", graph.op("Concat", graph.op("Shape", x, end=2), *rest, axis=0)),
            mode={"bilinear": "linear", "bicubic": "cubic"}[preprocessing.resize],
            antialias=1,
            cubic_coeff_a=-0.5,
            exclude_outside=1,
        )
        x = rounded(resized)
    spare = graph.op("Sub", full, size)
    before = graph.op("Div", spare, graph.integers([2]))
    none, after = graph.integers([0, 0]), graph.op("Sub", spare, before)
    x = graph.op(
        "Pad", x, graph.op("Concat", none, before, none, after, axis=0), number(MARGIN_GREY)
    )
    return graph.cast(graph.op("Transpose", x, perm=[0, 2, 3, 1]), np.uint8)
