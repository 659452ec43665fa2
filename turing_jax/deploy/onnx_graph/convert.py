"""From a function of one batched array to an ONNX model.

It is our own, since jax2onnx does not run on every JAX version that we support.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper

from turing_jax.deploy.onnx_graph.graph import TRACED_BATCH, Graph
from turing_jax.deploy.onnx_graph.rules import FUNCTIONS, RULES
from turing_jax.errors import TuringError

_OPSET, _IR_VERSION = 18, 9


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
    given, found = (
        declare("row", like.dtype, like.shape, 1),
        declare(result, form.dtype, form.shape[1:], 1),
    )
    inner = helper.make_graph(body.nodes, "row", [given], [found], list(body.initializers.values()))
    rows = graph.op(
        "Scan", graph.op("Unsqueeze", x, graph.integers([1])), body=inner, num_scan_inputs=1
    )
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
