"""From a function of one batched array to an ONNX model, by a rule for each of JAX's primitives.

It is our own, since jax2onnx does not run on every JAX version that we support.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper

from turing_jax.errors import TuringError
from turing_jax.export.graph import TRACED_BATCH, Graph, follows_batch, int8_product

Equation = Any  # of a jaxpr
Rule = Callable[..., Any]  # (graph, equation, *input names) -> an output's name, or a list

_END = np.iinfo(np.int64).max

_OPSET, _IR_VERSION = 18, 9


def _direct(kind: str) -> Rule:
    return lambda graph, _, *inputs: graph.op(kind, *inputs)


def _add(graph: Graph, eq: Equation, x: str, bias: str) -> str:
    """OpenCV joins a product with its bias, and then takes none that has leading axes of 1."""
    full, shape = (variable.aval.shape for variable in eq.invars)
    if len(full) == len(shape) > 1 and set(shape[:-1]) == {1}:
        bias = graph.reshape(bias, shape[-1:])
    return graph.op("Add", x, bias)


def _reduce(kind: str) -> Rule:
    return lambda graph, eq, x: graph.op(kind, x, graph.integers(eq.params["axes"]), keepdims=0)


def _reshape(graph: Graph, eq: Equation, x: str) -> str:
    return graph.reshape(x, eq.outvars[0].aval.shape)


def _broadcast(graph: Graph, eq: Equation, x: str) -> str:
    shape, aligned = eq.params["shape"], [1] * len(eq.params["shape"])
    for axis, size in zip(eq.params["broadcast_dimensions"], eq.invars[0].aval.shape, strict=True):
        aligned[axis] = size
    x = graph.reshape(x, aligned)
    return x if tuple(aligned) == tuple(shape) else graph.op("Expand", x, graph.shape(shape))


def _slice(graph: Graph, eq: Equation, x: str) -> str:
    starts = eq.params["start_indices"]
    ends = [_END if follows_batch(end) else end for end in eq.params["limit_indices"]]
    steps = eq.params["strides"] or [1] * len(starts)
    return graph.op("Slice", x, *map(graph.integers, (starts, ends, range(len(starts)), steps)))


def _pad(graph: Graph, eq: Equation, x: str, value: str) -> str:
    before, after, between = zip(*eq.params["padding_config"], strict=True)
    if any(between):
        raise TuringError("cannot export interior padding to ONNX")
    return graph.op("Pad", x, graph.integers([*before, *after]), value)


def _dot(graph: Graph, eq: Equation, a: str, b: str) -> str:
    (summed_a, summed_b), (batch_a, batch_b) = eq.params["dimension_numbers"]
    rank_a, rank_b = (variable.aval.ndim for variable in eq.invars)
    if (tuple(summed_a), tuple(summed_b), rank_b) == ((rank_a - 1,), (0,), 2) and not batch_a:
        if graph.in_int8 and rank_a == 2 and b in graph.initializers:
            return int8_product(graph, a, b)
        return graph.op("MatMul", a, b)
    left = list(string.ascii_lowercase[:rank_a])
    right = list(string.ascii_lowercase[rank_a : rank_a + rank_b])
    for i, j in zip((*summed_a, *batch_a), (*summed_b, *batch_b), strict=True):
        right[j] = left[i]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    result = "".join([left[i] for i in batch_a] + free)
    return graph.op("Einsum", a, b, equation=f"{''.join(left)},{''.join(right)}->{result}")


def _convolution(graph: Graph, eq: Equation, x: str, kernel: str) -> str:
    if set(eq.params["lhs_dilation"]) != {1}:
        raise TuringError("cannot export a transposed convolution to ONNX")
    x_order, kernel_order, result_order = eq.params["dimension_numbers"]
    before, after = zip(*eq.params["padding"], strict=True)
    result = graph.op(
        "Conv",
        graph.op("Transpose", x, perm=x_order),
        graph.op("Transpose", kernel, perm=kernel_order),
        strides=eq.params["window_strides"],
        pads=[*before, *after],
        dilations=eq.params["rhs_dilation"],
        group=eq.params["feature_group_count"],
    )
    return graph.op("Transpose", result, perm=np.argsort(result_order).tolist())


def _window(kind: str) -> Rule:
    """Pooling over the height and width of an NHWC map, as users' backbones do it."""

    def rule(graph: Graph, eq: Equation, x: str) -> str:
        window, strides = eq.params["window_dimensions"], eq.params["window_strides"]
        if len(window) != 4 or window[0] != 1 or window[3] != 1:
            raise TuringError("cannot export pooling that is not over height and width to ONNX")
        before, after = zip(*eq.params["padding"][1:3], strict=True)
        pooled = graph.op(
            kind,
            graph.op("Transpose", x, perm=[0, 3, 1, 2]),
            kernel_shape=window[1:3],
            strides=strides[1:3],
            pads=[*before, *after],
            **({"count_include_pad": 1} if kind == "AveragePool" else {}),
        )
        if kind == "AveragePool":
            pooled = graph.op("Mul", pooled, graph.constant(np.prod(window), np.float32))
        return graph.op("Transpose", pooled, perm=[0, 2, 3, 1])

    return rule


def _log1p(graph: Graph, _: Equation, x: str) -> str:
    """ONNX has none, and log(1 + x) loses a small x."""
    plain = graph.op("Log", graph.op("Add", x, graph.constant(1, np.float32)))
    small = graph.op("Less", graph.op("Abs", x), graph.constant(3e-4, np.float32))
    return graph.op("Where", small, x, plain)


def _expm1(graph: Graph, _: Equation, x: str) -> str:
    """ONNX has none, and exp(x) - 1 loses a small x."""
    plain = graph.op("Sub", graph.op("Exp", x), graph.constant(1, np.float32))
    small = graph.op("Less", graph.op("Abs", x), graph.constant(3e-4, np.float32))
    return graph.op("Where", small, x, plain)


def _argmax(graph: Graph, eq: Equation, x: str) -> str:
    index = graph.op("ArgMax", x, axis=eq.params["axes"][0], keepdims=0)
    return graph.cast(index, eq.params["index_dtype"])


def _stack(graph: Graph, eq: Equation, *inputs: str) -> str:
    axis = eq.params["axis"]
    widened = [graph.op("Unsqueeze", x, graph.integers([axis])) for x in inputs]
    return graph.op("Concat", *widened, axis=axis)


def _power(graph: Graph, eq: Equation, x: str) -> str:
    return graph.op("Pow", x, graph.constant(eq.params["y"], np.float32))


def _erfc(graph: Graph, _: Equation, x: str) -> str:
    """For the exact GELU."""
    return graph.op("Sub", graph.constant(1, np.float32), graph.op("Erf", x))


def _top_k(graph: Graph, eq: Equation, x: str) -> list[str]:
    k, axis = graph.integers([eq.params["k"]]), eq.params.get("axis", -1)
    values = graph.op("TopK", x, k, outputs=2, axis=axis)
    return [values, graph.cast(graph.nodes[-1].output[1], np.int32)]


def _gather(graph: Graph, eq: Equation, x: str, indices: str) -> str:
    """Indexing of one axis by an array, as in `x[:, indices]`."""
    numbers, shape = eq.params["dimension_numbers"], eq.invars[0].aval.shape
    axis, index_shape = numbers.start_index_map[0], eq.invars[1].aval.shape[:-1]
    sizes = tuple(1 if at == axis else size for at, size in enumerate(shape))
    others = [*range(axis), *range(axis + len(index_shape), len(shape) - 1 + len(index_shape))]
    form = (numbers.start_index_map, numbers.collapsed_slice_dims, numbers.offset_dims)
    if list(map(list, form)) != [[axis], [axis], others] or eq.params["slice_sizes"] != sizes:
        raise TuringError("cannot export indexing of several axes at once to ONNX")
    return graph.op("Gather", x, graph.reshape(indices, index_shape), axis=axis)


def _iota(graph: Graph, eq: Equation) -> str:
    shape, axis = eq.params["shape"], eq.params["dimension"]
    if follows_batch(shape[axis]):
        raise TuringError("cannot export the numbering of a batch to ONNX")
    line = np.arange(shape[axis]).reshape([-1 if at == axis else 1 for at in range(len(shape))])
    return graph.op("Expand", graph.constant(line, eq.params["dtype"]), graph.shape(shape))


def _layer_norm(graph: Graph, _: Equation, x: str, gain: str, bias: str, epsilon: str) -> str:
    return graph.op("LayerNormalization", x, gain, bias, epsilon=float(graph.take(epsilon)))


def _attention(graph: Graph, eq: Equation, *inputs: str) -> str:
    shape = eq.outvars[0].aval.shape
    # Left with four axes, onnxruntime would transpose the keys itself, which is slow.
    query, key, value = (graph.reshape(x, [math.prod(shape[:-2]), *shape[-2:]]) for x in inputs)
    query = graph.op("Mul", query, graph.constant(shape[-1] ** -0.5, np.float32))
    logits = graph.op("MatMul", query, graph.op("Transpose", key, perm=[0, 2, 1]))
    return graph.reshape(graph.op("MatMul", graph.op("Softmax", logits, axis=-1), value), shape)


# Jitted functions, by name. Their primitives would give the same result, more slowly.
FUNCTIONS: dict[str, Rule] = {"_vit_norm": _layer_norm, "_vit_attention": _attention}

_SAME_NAME = "sub mul div max min neg abs exp log sqrt cos sin tanh erf pow sign and or not"
_RENAMED = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "logistic": "Sigmoid",
    "add_any": "Add",
    "stop_gradient": "Identity",
    "copy": "Identity",
    "optimization_barrier": "Identity",
}

RULES: dict[str, Rule] = {
    **{name: _direct(name.capitalize()) for name in _SAME_NAME.split()},
    **{name: _direct(kind) for name, kind in _RENAMED.items()},
    **{f"reduce_{name}": _reduce(f"Reduce{name.capitalize()}") for name in ("sum", "max", "min")},
    "add": _add,
    "argmax": _argmax,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda graph, eq, *xs: graph.op("Concat", *xs, axis=eq.params["dimension"]),
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda graph, eq, x: graph.cast(x, eq.params["new_dtype"]),
    "dot_general": _dot,
    "erfc": _erfc,
    "expm1": _expm1,
    "gather": _gather,
    "iota": _iota,
    "integer_pow": _power,
    "log1p": _log1p,
    "ne": lambda graph, _, a, b: graph.op("Not", graph.op("Equal", a, b)),
    "pad": _pad,
    "reduce_window_max": _window("MaxPool"),
    "reduce_window_sum": _window("AveragePool"),
    "reshape": _reshape,
    "rsqrt": lambda graph, _, x: graph.op("Reciprocal", graph.op("Sqrt", x)),
    "select_n": lambda graph, _, which, no, yes: graph.op("Where", which, yes, no),
    "slice": _slice,
    "square": lambda graph, _, x: graph.op("Mul", x, x),
    "squeeze": _reshape,
    "stack": _stack,
    "top_k": _top_k,
    "transpose": lambda graph, eq, x: graph.op("Transpose", x, perm=eq.params["permutation"]),
}


def _needed(jaxpr: Any) -> list[Any]:
    """Return the equations that the results depend on."""
    live = {id(variable) for variable in jaxpr.outvars}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in live for variable in equation.outvars):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def _emit(graph: Graph, traced: Any, inputs: Sequence[str]) -> list[str]:
    jaxpr = getattr(traced, "jaxpr", traced)
    constants = dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))
    names = dict(zip(jaxpr.invars, inputs, strict=True))

    def name_of(variable: Any) -> str:
        dtype = variable.aval.dtype
        if isinstance(variable, Literal):
            return graph.constant(variable.val, dtype)
        if variable not in names:
            names[variable] = graph.constant(constants[variable], dtype)
        return names[variable]

    for equation in _needed(jaxpr):
        primitive, arguments = equation.primitive.name, list(map(name_of, equation.invars))
        inner = equation.params.get("call_jaxpr") or equation.params.get("jaxpr")
        if rule := RULES.get(primitive) or FUNCTIONS.get(equation.params.get("name")):
            results = rule(graph, equation, *arguments)
            results = [results] if isinstance(results, str) else results
        elif inner is not None and primitive != "scan":
            results = _emit(graph, inner, arguments)
        else:
            raise TuringError(f"cannot export the operation {primitive} to ONNX")
        names.update(zip(equation.outvars, results, strict=True))
    return list(map(name_of, jaxpr.outvars))


def emit(
    graph: Graph, function: Callable[[jax.Array], Any], x: str, like: jax.ShapeDtypeStruct
) -> list[tuple[str, Any]]:
    """Add `function` of the value `x`, whose rows are each `like`, to the graph.

    Return the name and the shape and type of each result.
    """
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((TRACED_BATCH, *like.shape), like.dtype))
    return list(zip(_emit(graph, traced, [x]), traced.out_avals, strict=True))


def emit_in_int8(
    graph: Graph, function: Callable[[jax.Array], Any], x: str, like: jax.ShapeDtypeStruct
) -> tuple[str, Any]:
    """The same for a function with one result. Rows go through it one at a time: the order of a
    float sum can depend on the batch, and rounding to 8 bits would blow that up."""
    body = Graph("row", in_int8=True)
    ((result, form),) = emit(body, function, "row", like)
    given = declare("row", like.dtype, like.shape, 1)
    found = declare(result, form.dtype, form.shape[1:], 1)
    inner = helper.make_graph(body.nodes, "row", [given], [found], list(body.initializers.values()))
    batches_of_one = graph.op("Unsqueeze", x, graph.integers([1]))
    rows = graph.op("Scan", batches_of_one, body=inner, num_scan_inputs=1)
    return graph.reshape(rows, form.shape), form


def declare(
    name: str, dtype: Any, row_shape: Sequence[int | str], rows: int | str = "batch"
) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, [rows, *row_shape])


def finish(graph: Graph, given: Any, outputs: dict[str, tuple[str, Any]]) -> onnx.ModelProto:
    """`given` is the declared input, and `outputs` names results as `emit` returns them."""
    declared = []
    for name, (result, like) in outputs.items():
        graph.nodes.append(helper.make_node("Identity", [result], [name]))
        declared.append(declare(name, like.dtype, like.shape[1:]))
    return helper.make_model(
        helper.make_graph(
            graph.nodes, "turing_jax", [given], declared, list(graph.initializers.values())
        ),
        producer_name="turing_jax",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
