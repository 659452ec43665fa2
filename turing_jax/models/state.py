"""A module's modes, and its arrays under flat names."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from turing_jax.errors import TuringError
from turing_jax.models.layers import ConvNorm

Module = TypeVar("Module", bound=nnx.Module)


class Fixed(nnx.Variable):
    """An array that no gradient changes: drawn once, or fitted after training."""


def set_mode(module: nnx.Module, *, training: bool, axis_name: str | None = None) -> None:
    """Switch batch norm, power iteration and dropout, in our layers and in Flax's own."""
    switches = {
        "use_running_average": not training,
        "deterministic": not training,
        "axis_name": axis_name,
    }
    for _, node in nnx.iter_graph(module):
        for name, value in switches.items():
            if isinstance(node, nnx.Module) and hasattr(node, name):
                setattr(node, name, value)


def fold(module: nnx.Module) -> None:
    """Make a module ready to predict, and no longer to train."""
    set_mode(module, training=False)
    for layer in [node for _, node in nnx.iter_graph(module) if isinstance(node, ConvNorm)]:
        layer.fold()


def variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Return the variables by path. Dropout's random streams are no state: they are reseeded."""
    return {
        "/".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def in_backbone(name: str) -> bool:
    return "backbone" in name.split("/")


def get_arrays(module: nnx.Module) -> dict[str, Any]:
    return {name: variable.get_value() for name, variable in variables(module).items()}


def set_arrays(module: nnx.Module, arrays: Mapping[str, Any]) -> None:
    """Replace every array of a module."""
    targets = variables(module)
    if odd := sorted(targets.keys() ^ arrays.keys()):
        raise TuringError(f"the weights do not match the network, at {odd[0]}")
    for name, variable in targets.items():
        if isinstance(variable, nnx.Param) and variable.shape != np.shape(arrays[name]):
            raise TuringError(f"the weights do not match the network, in the shape of {name}")
        variable.set_value(arrays[name])


def with_arrays(module: Module, arrays: Mapping[str, Any]) -> Module:
    """Return a copy of `module` that holds `arrays`: the way into a traced function."""
    copy = nnx.clone(module)
    set_arrays(copy, arrays)
    return copy
