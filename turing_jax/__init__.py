"""Image classifiers that say, in one forward pass, when they should not be trusted."""

import importlib
from typing import TYPE_CHECKING, Any

from turing_jax.errors import TuringError

if TYPE_CHECKING:
    from turing_jax.deploy.model import Model, load
    from turing_jax.deploy.prediction import Prediction
    from turing_jax.experiment.api import fit, fit_features
    from turing_jax.posthoc.array_detector import fit_detector

__all__ = ["Model", "Prediction", "TuringError", "fit", "fit_detector", "fit_features", "load"]

# Imported on first use, so that prediction does not pay for the training libraries.
_HOMES = {
    "fit": "experiment.api",
    "fit_features": "experiment.api",
    "fit_detector": "posthoc.array_detector",
    "load": "deploy.model",
    "Prediction": "deploy.prediction",
    "Model": "deploy.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
