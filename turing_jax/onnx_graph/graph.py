"""An ONNX graph under construction, whose one free dimension is the batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper


class Graph:
    def __init__(self, batched_input: str) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.batch = self.op("Shape", batched_input, end=1)

    def op(self, kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        names = [f"{kind}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(list(values), np.int64)

    def shape(self, dimensions: Sequence[Any]) -> str:
        """Return a shape in which a symbolic dimension is the batch size."""
        if all(isinstance(size, int) for size in dimensions):
            return self.integers(dimensions)
        sizes = [self.integers([n]) if isinstance(n, int) else self.batch for n in dimensions]
        return self.op("Concat", *sizes, axis=0)

    def reshape(self, x: str, dimensions: Sequence[Any]) -> str:
        sizes = [size if isinstance(size, int) else -1 for size in dimensions]
        return self.op("Reshape", x, self.integers(sizes))

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
