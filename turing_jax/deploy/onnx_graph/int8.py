"""A product with 8-bit factors. Each column of the kernel has its own steps."""

import numpy as np
from onnx import numpy_helper

from turing_jax.deploy.onnx_graph.graph import Graph

# Without VNNI, x86 adds two products in 16 bits and saturates. 2 * 255 * 64 just fits, so every
# processor gives the same sums.
_LARGEST_WEIGHT = 64


def _rounded(graph: Graph, kernel: str) -> str:
    """Replace the initializer by its integers, and return each column's step."""
    if kernel not in graph.rounded:
        weights = graph.take(kernel)
        steps = abs(weights).max(0) / _LARGEST_WEIGHT + 1e-30
        integers = (weights / steps).round().astype(np.int8)
        graph.initializers[kernel] = numpy_helper.from_array(integers, kernel)
        graph.rounded[kernel] = graph.constant(steps)
    return graph.rounded[kernel]


def _with_one_step(graph: Graph, x: str, kernel: str) -> str:
    """onnxruntime joins exactly this pattern into one node, which is twice as fast."""
    steps = _rounded(graph, kernel)
    integers = graph.op("DynamicQuantizeLinear", x, outputs=3)
    step, zero = graph.nodes[-1].output[1:]
    sums = graph.cast(graph.op("MatMulInteger", integers, kernel, zero), np.float32)
    return graph.op("Mul", sums, graph.op("Mul", step, steps))


def product(graph: Graph, x: str, kernel: str) -> str:
    """x @ kernel, where the rows of x are the tokens of one picture."""
    given, found = graph.initializers[kernel].dims
    if given <= found:
        return _with_one_step(graph, x, kernel)
    # In an MLP's hidden layer a few tokens are far larger than the rest, and would set the step.
    sizes = graph.op("ReduceMax", graph.op("Abs", x), graph.integers([1]))
    sizes = graph.op("Max", sizes, graph.constant(1e-20, np.float32))
    return graph.op("Mul", _with_one_step(graph, graph.op("Div", x, sizes), kernel), sizes)
