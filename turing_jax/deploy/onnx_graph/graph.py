"""An ONNX graph under construction, whose one free dimension is the batch."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

# Tracing uses this batch size, and any multiple of it stands for a size that follows the batch.
# It is a prime that no layer's size has. A symbolic size would turn every slice into a gather.
TRACED_BATCH = 100_003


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
