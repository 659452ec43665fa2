"""An ONNX graph under construction, whose one free dimension is the batch; 8-bit products."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

# Tracing uses this batch size, and any multiple of it stands for a size that follows the batch.
# It is a prime that no layer's size has. A symbolic size would turn every slice into a gather.
TRACED_BATCH = 100_003

# Without VNNI, x86 adds two products in 16 bits and saturates. 2 * 255 * 64 just fits, so every
# processor gives the same sums.
_LARGEST_WEIGHT = 64


def follows_batch(size: int) -> bool:
    return size > 0 and size % TRACED_BATCH == 0


class Graph:
    def __init__(self, batched_input: str, in_int8: bool = False) -> None:
        self.nodes: list[Any] = []
        self.initializers: dict[str, Any] = {}
        self._numbers = itertools.count()
        self.in_int8 = in_int8  # whether the products of rows and a kernel are
        self.rounded: dict[str, str] = {}  # each such kernel's steps
        self.prefix = batched_input  # a graph within another may share no name with it
        self.batch = self.op("Shape", batched_input, end=1)

    def op(self, kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        names = [f"{self.prefix}_{kind}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = f"{self.prefix}_constant_{next(self._numbers)}"
        self.initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def take(self, constant: str) -> np.ndarray:
        """Remove a constant, and return its value."""
        return numpy_helper.to_array(self.initializers.pop(constant))

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(list(values), np.int64)

    def shape(self, dimensions: Sequence[int]) -> str:
        """Return these dimensions at the real batch size."""
        fixed = self.integers([0 if follows_batch(size) else size for size in dimensions])
        each = [size // TRACED_BATCH if follows_batch(size) else 0 for size in dimensions]
        return self.op("Add", fixed, self.op("Mul", self.integers(each), self.batch))

    def reshape(self, x: str, dimensions: Sequence[int]) -> str:
        sizes = [-1 if follows_batch(size) else size for size in dimensions]
        return self.op("Reshape", x, self.integers(sizes))

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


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


def int8_product(graph: Graph, x: str, kernel: str) -> str:
    """x @ kernel, where the rows of x are the tokens of one picture."""
    given, found = graph.initializers[kernel].dims
    if given <= found:
        return _with_one_step(graph, x, kernel)
    # In an MLP's hidden layer a few tokens are far larger than the rest, and would set the step.
    sizes = graph.op("ReduceMax", graph.op("Abs", x), graph.integers([1]))
    sizes = graph.op("Max", sizes, graph.constant(1e-20, np.float32))
    return graph.op("Mul", _with_one_step(graph, graph.op("Div", x, sizes), kernel), sizes)
