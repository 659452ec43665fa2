"""A module's modes, and its arrays under the keys that models and checkpoints store them by."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from turing_jax.errors import TuringError

Module = TypeVar("Module", bound=nnx.Module)


def stored_as(*same: str, **renamed: str) -> dict[str, str]:
    """A class's `array_keys`: the stored key of each attribute that holds arrays.

    A key never changes. After renaming the attribute `kernel`, write `stored_as(weights="kernel")`.
    An attribute of a user's own class is stored under its name.
    """
    return {name: name for name in same} | renamed


class Fixed(nnx.Variable):
    """An array that is drawn once, and that no gradient changes."""


class Fitted(nnx.Variable):
    """An array that is fitted after training, and so is no part of the training state."""


class Arrays(nnx.Module):
    """Fitted float32 arrays by key. Their keys and shapes are whatever was fitted or saved."""

    def __init__(self, **arrays: Any) -> None:
        self.put(**arrays)

    def put(self, **arrays: Any) -> None:
        for name, value in arrays.items():
            setattr(self, name, Fitted(np.asarray(value, np.float32)))

    def all(self) -> dict[str, Any]:
        return {name: v.get_value() for name, v in vars(self).items() if isinstance(v, Fitted)}

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name).get_value()


class Preparable(nnx.Module):
    """A module that predicts faster once its arrays are laid out otherwise than they are stored."""

    def prepare(self) -> None:
        raise NotImplementedError

    def compiler_options(self) -> dict[str, Any]:
        return {}


def preparables(module: nnx.Module) -> list[Preparable]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Preparable)]


def prepared(module: Module) -> Module:
    """Return a copy that predicts the same, sooner. It can be neither trained nor saved."""
    copy = nnx.clone(module)
    for node in preparables(copy):
        node.prepare()
    return copy


def _is_batch_norm(_: object, node: object) -> bool:
    """Other norms take an `axis_name` too, and would mix statistics across images with it."""
    return hasattr(node, "use_running_average")


def set_mode(module: nnx.Module, *, training: bool, axis_name: str | None = None) -> None:
    """Switch batch norm, power iteration and dropout, in our layers and in Flax's own."""
    (nnx.Module.train if training else nnx.Module.eval)(module)
    module.set_attributes(_is_batch_norm, axis_name=axis_name, raise_if_not_found=False)


@functools.cache
def declared_keys(kind: type) -> dict[str, str]:
    """The `array_keys` of a class and of its bases."""
    bases = reversed(kind.__mro__)
    return {name: key for base in bases for name, key in vars(base).get("array_keys", {}).items()}


def _by_key(module: nnx.Module) -> dict[str, Any]:
    """Everything in a module, under keys such as `backbone/stem/kernel`."""
    nodes = dict(nnx.iter_graph(module))

    def step(path: tuple[Any, ...]) -> str:
        kind: type = type(nodes.get(path[:-1]))
        attribute = str(path[-1])
        return declared_keys(kind).get(attribute, attribute)

    return {
        "/".join(step(path[: depth + 1]) for depth in range(len(path))): node
        for path, node in nodes.items()
        if isinstance(node, nnx.Variable | nnx.Module)
    }


def variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Return the variables by key. Dropout's random streams are no state: they are reseeded."""
    return {
        key: node
        for key, node in _by_key(module).items()
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }


def in_backbone(name: str) -> bool:
    return "backbone" in name.split("/")


def get_arrays(module: nnx.Module) -> dict[str, Any]:
    return {name: variable.get_value() for name, variable in variables(module).items()}


def arrays_digest(module: nnx.Module) -> str:
    total = hashlib.sha256()
    for _, array in sorted(get_arrays(module).items()):
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()


def set_arrays(module: nnx.Module, arrays: Mapping[str, Any]) -> None:
    """Replace every array of a module. Fitted ones may be left out."""
    found = variables(module).items()
    targets = {name: v for name, v in found if name in arrays or not isinstance(v, Fitted)}
    if odd := sorted(targets.keys() ^ arrays.keys()):
        raise TuringError(f"the weights do not match the network, at {odd[0]}")
    for name, variable in targets.items():
        if isinstance(variable, nnx.Param) and variable.shape != np.shape(arrays[name]):
            raise TuringError(f"the weights do not match the network, in the shape of {name}")
        variable.set_value(arrays[name])


def restore(module: nnx.Module, arrays: Mapping[str, Any]) -> None:
    """Set saved arrays, making room in each `Arrays` for those under its path."""
    holders = {key: node for key, node in _by_key(module).items() if isinstance(node, Arrays)}
    for name, value in arrays.items():
        path, _, key = name.rpartition("/")
        if path in holders:
            holders[path].put(**{key: value})
    set_arrays(module, arrays)


def with_arrays(module: Module, arrays: Mapping[str, Any]) -> Module:
    """Return a copy of `module` that holds `arrays`: the way into a traced function."""
    copy = nnx.clone(module)
    set_arrays(copy, arrays)
    return copy
