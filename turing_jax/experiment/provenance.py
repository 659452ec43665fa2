"""Which code made a run: this package's version, commit and files, and the user's own classes."""

import contextlib
import functools
import inspect
import secrets
import subprocess
import sys
import sysconfig
import types
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from turing_jax.config import Config
from turing_jax.methods import METHODS
from turing_jax.posthoc import detectors
from turing_jax.runtime.storage import digest, sha256

_PACKAGE = Path(__file__).resolve().parent.parent
_PLAIN = (type(None), bool, int, float, complex, str, bytes, Path)


@functools.cache
def _package() -> dict[str, str]:
    commit = ""
    if (_PACKAGE.parent / ".git").exists():
        with contextlib.suppress(OSError):
            line = ["git", "-C", str(_PACKAGE), "rev-parse", "HEAD"]
            commit = subprocess.run(line, capture_output=True, text=True).stdout.strip()
    files = digest([sha256(path) for path in sorted(_PACKAGE.rglob("*.py"))])
    return {"version": metadata.version("turing-jax"), "commit": commit, "package_sha256": files}


def _is_library(module: str | None) -> bool:
    """Whether it is of this package, of Python, or of an installed one. A notebook's is none."""
    if not (file := getattr(sys.modules.get(module or ""), "__file__", None)):
        return module in sys.builtin_module_names
    path, homes = Path(file).resolve(), (_PACKAGE, Path(sysconfig.get_path("stdlib")).resolve())
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(installed) or any(map(path.is_relative_to, homes))


def _source(code: Any) -> str:
    """Python keeps none for what was typed at its prompt, which then always counts as changed."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return secrets.token_hex()


def _essence(value: Any, seen: set[int]) -> Any:
    """Plain values that change when its source does, or anything of the user's that it names.

    A script's other lines have no part in them.
    """
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple):
        return [_essence(each, seen) for each in value]
    if isinstance(value, set | frozenset | dict):
        entries = value.items() if isinstance(value, dict) else value
        return sorted(ascii(_essence(each, seen)) for each in entries)
    if hasattr(value, "__array__") and not isinstance(value, type):
        return np.asarray(value).tolist()
    if isinstance(value, functools.partial):
        return _essence([value.func, value.args, value.keywords], seen)
    value = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", value)
    if inspect.ismodule(value):
        return value.__name__ if _is_library(value.__name__) else _source(value)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return type(value).__name__
    if id(value) in seen or _is_library(value.__module__):
        return value.__qualname__
    seen.add(id(value))
    return _class(value, seen) if inspect.isclass(value) else _function(value, seen)


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _function(function: types.FunctionType, seen: set[int]) -> Any:
    named = {word: function.__globals__.get(word) for word in _names_in(function.__code__)}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    return _essence([_source(function), named, cells, defaults], seen)


def _class(kind: type, seen: set[int]) -> Any:
    """Member by member, since Python cannot find the source of a class in a notebook."""
    members = {
        name: value
        for name, value in vars(kind).items()
        # Python's and Flax's own entries hold line numbers and addresses.
        if inspect.isfunction(value) or not name.startswith(("__", "_abc_", "_pytree__"))
    }
    return _essence([kind.__bases__, members], seen)


def code_record(config: Config) -> dict[str, Any]:
    """`outside_sha256` has the method and the detectors that are not this package's, by name."""
    names = detectors.named(config.posthoc.detectors)
    used: dict[str, type] = {name: detectors.DETECTORS[name] for name in names}
    used |= {config.method: METHODS[config.method]} if config.method in METHODS else {}
    outside = {
        name: digest(_class(kind, {id(kind)}))
        for name, kind in used.items()
        if not kind.__module__.startswith("turing_jax.")
    }
    return _package() | {"outside_sha256": outside}


def code_digest(record: dict[str, Any]) -> str:
    """Of all the code in a record. Empty for a run that is older than such records."""
    return digest((record["package_sha256"], record["outside_sha256"])) if record else ""
