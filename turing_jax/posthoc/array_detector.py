"""A detector on the arrays of any framework's classifier, with no images and no model."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy

from turing_jax.data.arrays import as_labels, check_no_wild_row
from turing_jax.errors import TuringError, suggestion
from turing_jax.grouping import limit
from turing_jax.posthoc import scores
from turing_jax.posthoc.detectors import DETECTORS
from turing_jax.posthoc.detectors.base import Batch, Detector, Sampling, Scores, Setup, State
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import private_cache

_AT_ONCE = 1024
_AXES = {
    "features": "(N, D)",
    "logits": "(N, classes)",
    "weights": "(D, classes)",
    "bias": "(classes)",
    "exit_logits": "(N, heads, classes)",
    "exit_variances": "(N, heads)",
}
_OF_SOFTMAX = ("msp", "entropy", "gen", "kl_matching")
_FEWEST_TO_TELL, _ROUNDING = 3, 0.01  # rows that sum to 1; and how nearly, in 16 bits
_OF_THE_LAYER = ("weights", "bias")
_MADE_OF = {"last_layer": ("features", *_OF_THE_LAYER), "head": _OF_THE_LAYER}


def _of_logits(formula: Any) -> type[Detector]:
    class OfLogits(Detector):
        needs = ("logits",)

        def score(self, state: State, batch: Batch) -> Scores:
            return formula(batch["logits"])

    return OfLogits


_PLAIN = {each.__name__: _of_logits(each) for each in (scores.msp, scores.entropy, scores.energy)}


def _kind(name: str) -> type[Detector]:
    if name not in (kinds := _PLAIN | DETECTORS):
        hint = suggestion(str(name), list(kinds)) or f"; there are {', '.join(kinds)}"
        raise TuringError(f"there is no detector {name}{hint}")
    return kinds[name]


def _numbers(name: str, given: Any) -> np.ndarray:
    if name not in _AXES:
        raise TuringError(f"a detector takes no {name}; it takes labels, {', '.join(_AXES)}")
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(given, np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TuringError(f"{name} must be one array of numbers: {error}") from error
    if array.ndim != 1 + _AXES[name].count(",") or 0 in array.shape[1:]:
        raise TuringError(f"{name} has shape {array.shape}, not {_AXES[name]}")
    if not np.isfinite(array).all():
        raise TuringError(
            f"{name} holds NaN or infinity, first in row {np.argwhere(~np.isfinite(array))[0, 0]}"
        )
    binary = _AXES[name].endswith("classes)") and array.shape[-1] == 1
    return np.concatenate([-array / 2, array / 2], axis=-1) if binary else array


def _check_logits(name: str, logits: np.ndarray | None) -> None:
    """Normalising takes away the level of the logits, which most detectors go by."""
    if logits is None or len(logits) < _FEWEST_TO_TELL or "logits" not in _kind(name).needs:
        return
    if logits.min() >= 0 and abs(logits.sum(1) - 1).max() < _ROUNDING:
        raise TuringError(f"the logits are probabilities; {name} needs them before the softmax")
    if name not in _OF_SOFTMAX and abs(scipy.special.logsumexp(logits, 1)).max() < _ROUNDING:
        raise TuringError(f"the logits are log-probabilities; {name} needs them before the softmax")


def _checked(given: Mapping[str, Any], sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """`sizes` remembers each axis but N, so that all arrays and batches must agree on it."""
    arrays = {k: _numbers(k, v) for k, v in given.items() if v is not None and k != "labels"}
    sizes.pop("N", None)
    for name, array in arrays.items():
        for axis, size in zip(_AXES[name][1:-1].split(", "), array.shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                raise TuringError(
                    f"{name} has shape {array.shape}, but must be {_AXES[name]} with {axis} = "
                    f"{sizes[axis]}" + "; PyTorch's need a .T" * (name == "weights")
                )
    if given.get("labels") is not None and "N" in sizes:
        arrays["labels"] = as_labels(np.asarray(given["labels"]), sizes["N"], "labels")
    return arrays


class _Given(dict[str, Any]):
    """A detector's batch, which makes what it can from the user's arrays, and names the rest."""

    def __init__(self, detector: str, arrays: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self.detector = detector

    def __missing__(self, key: str) -> Any:
        if key == "logits" and self.keys() >= {*_MADE_OF["last_layer"]}:
            return self["head"](self["features"])
        if lacking := [name for name in _MADE_OF.get(key, [key]) if name not in self]:
            raise TuringError(f"{self.detector} needs {' and '.join(lacking)}")
        if key == "head":
            return lambda features: features @ self["weights"] + self["bias"][None]
        return {"inputs": self["features"], "weights": self["weights"], "bias": self["bias"]}


def _pieces(arrays: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    for start in range(0, max(map(len, arrays.values()), default=0), _AT_ONCE):
        yield {name: array[start : start + _AT_ONCE] for name, array in arrays.items()}


@dataclass(frozen=True)
class ArrayDetector:
    name: str
    setup: Setup
    state: dict[str, np.ndarray]
    layer: dict[str, np.ndarray]  # the weights and the bias, if they were given
    sizes: dict[str, int]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> Any:
        detector = _kind(self.name)(self.setup)
        return jax.jit(lambda state, arrays: detector.score(state, _Given(self.name, arrays)))

    def score(self, **arrays: Any) -> np.ndarray:
        """Return a score for each row of `features`, `logits` or both. Higher is more uncertain."""
        given = _checked(arrays, dict(self.sizes))
        layer = self.layer | {name: given.pop(name) for name in _OF_THE_LAYER if name in given}
        given.pop("labels", None)
        _check_logits(self.name, given.get("logits"))
        if not given:
            raise TuringError(f"{self.name} needs features or logits to score")
        state, layer = jax.device_put((self.state, layer))
        with jax.default_matmul_precision("highest"):
            found = [self._compiled(state, piece | layer) for piece in _pieces(given)]
        return np.concatenate([np.empty(0, np.float32), *found])


def _classes_of(labels: np.ndarray, sizes: dict[str, int]) -> tuple[np.ndarray, int]:
    """Beside logits or weights, labels are their columns. Alone, they may be anything."""
    if "classes" not in sizes:
        names, indices = np.unique(labels, return_inverse=True)
        return indices, len(names)
    if labels.dtype.kind == "U" or ((labels < 0) | (labels >= sizes["classes"])).any():
        raise TuringError(f"labels must be the logits' columns, from 0 to {sizes['classes'] - 1}")
    return labels, sizes["classes"]


def fit_detector(
    name: str,
    batches: Iterable[Mapping[str, Any]] | None = None,
    *,
    weights: Any = None,
    bias: Any = None,
    neighbours: int = 10,
    bank_size: int = 5000,
    **arrays: Any,
) -> ArrayDetector:
    """Fit one detector on a classifier's `features`, `logits` and `labels` of training images.

    `batches` gives those as one dict after another instead. `weights` (D, classes) and `bias` are
    of the last layer. Only what the detector needs must be given.
    """
    kind, sizes = _kind(name), dict[str, int]()
    if batches is not None and arrays or min(neighbours, bank_size) < 1:
        raise TuringError("give batches or whole arrays, and neighbours and bank_size from 1 up")
    layer, labelled, lengths = {"weights": weights, "bias": bias}, [], []
    largest: dict[str, list[float]] = {"features": [], "logits": []}
    # The bank is drawn from all rows, as in a run. So they wait on disk until they are counted.
    with tempfile.TemporaryFile(dir=private_cache()) as file:
        for batch in [arrays] if batches is None else batches:
            if not isinstance(batch, Mapping):
                raise TuringError("a batch is a dict of features, logits and labels; name each")
            given = _checked(batch, sizes)
            labelled += [given.pop("labels")] if "labels" in given else []
            _check_logits(name, given.get("logits"))
            for key in given.keys() & largest.keys():
                largest[key] += abs(given[key]).max(1).tolist()
            for piece in _pieces(given):
                pickle.dump(piece, file)
                lengths.append(len(next(iter(piece.values()))))
        for key in sorted(filter(largest.get, largest)):
            check_no_wild_row(np.array(largest[key]), key)
        layer, count = _checked(layer, sizes), sum(lengths)
        labels, classes = _classes_of(np.concatenate([np.empty(0, int), *labelled]), sizes)
        whole = {"sampled": np.isin(np.arange(count), limit(count, bank_size))}
        whole |= {"labels": labels} if len(labels) == count else {}
        detector, start = kind(Setup(classes, neighbours)), 0
        if not count and kind.add is not Detector.add:
            raise TuringError(f"{name} needs the features or logits of some training images")
        file.seek(0)
        for length in lengths:
            own = {key: column[start : start + length] for key, column in whole.items()}
            detector.add(_Given(name, pickle.load(file) | own | layer))
            start += length
    for need in sorted(_MADE_OF.keys() & set(kind.needs)):
        _Given(name, layer | {"features": None})[need]  # named now, and not when scoring
    if isinstance(detector, Sampling) and count > bank_size:
        note(f"{name} keeps {bank_size:,} of the {count:,} rows; bank_size changes that")
    state = {key: np.asarray(value, np.float32) for key, value in detector.fitted().items()}
    return ArrayDetector(name, detector.setup, state, layer, sizes)
