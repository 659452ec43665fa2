"""A product with 8-bit factors. Each column of the kernel, and each row of x, has its own steps."""

import numpy as np
from onnx import numpy_helper

from turing_jax.deploy.onnx_graph.graph import Graph

# Without VNNI, x86 adds two products in 16 bits and saturates. 2 * 255 * 64 just fits, so every
# processor gives the same sums.
_LARGEST_WEIGHT, _LARGEST_INPUT = 64, 255


def _rounded(graph: Graph, kernel: str) -> tuple[str, str]:
    """Replace the initializer by its integers. Return each column's step, and its sum."""
    if kernel not in graph.rounded:
        weights = numpy_helper.to_array(graph.initializers[kernel])
        steps = abs(weights).max(0) / _LARGEST_WEIGHT + 1e-30
        integers = (weights / steps).round().astype(np.int8)
        graph.initializers[kernel] = numpy_helper.from_array(integers, kernel)
        graph.rounded[kernel] = graph.constant(steps), graph.constant(-integers.sum(0)[None], "f4")
    return graph.rounded[kernel]


def product(graph: Graph, x: str, kernel: str) -> str:
    """x @ kernel, for x of two axes."""
    (steps, sums), last = _rounded(graph, kernel), graph.integers([1])
    tiny, most = (graph.constant(value, np.float32) for value in (1e-20, _LARGEST_INPUT))
    below = graph.op("Relu", graph.op("Neg", graph.op("ReduceMin", x, last)))
    above = graph.op("Max", graph.op("ReduceMax", x, last), tiny)
    step = graph.op("Div", graph.op("Add", below, above), most)
    zero = graph.op("Round", graph.op("Div", below, step))
    of_rows = graph.reshape(step, [-1]), graph.cast(graph.reshape(zero, [-1]), np.uint8)
    integers = graph.op("MatMulInteger", graph.op("QuantizeLinear", x, *of_rows, axis=0), kernel)
    # onnxruntime takes only one zero for all rows, so theirs are subtracted afterwards.
    centred = graph.op("Gemm", zero, sums, graph.cast(integers, np.float32))
    return graph.op("Mul", graph.op("Mul", centred, step), steps)
