"""Models of earlier formats, in the present one. Their classes and verdicts stay the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from turing_jax.config import Config, base_config, override

_RENAMED_IN_3 = {
    "last_density/origin": "detectors/mahalanobis/origin",
    "last_density/whitener": "detectors/mahalanobis/whitener",
    "last_density/centres": "detectors/mahalanobis/centres",
    "bank": "detectors/knn/bank",
    "standardisation": "verdict/state/standardisation",
    "calibration": "verdict/state/calibration",
}
_CONSTANTS_OF_3 = {
    **{"false_alarm_rate": 0.05, "gate": 2.5, "slope": 3.0, "depths": [0, 1 / 3, 2 / 3]},
    **{"channels": 128, "pixel_scales": 2, "exit_gates": [3.25, 4.5], "dims_for_unit": 32},
    **{"logits_per_mean": 10.0, "least_variance": 1e-4, "neighbours": 5},
}


def stored_config(settings: Mapping[str, Any], format_version: int) -> Config:
    """Return the config that a stored run or model was made with."""
    config = override(base_config(), settings)
    if format_version < 2 and config.method == "duq":
        # Its thresholds were fitted to the energy of the kernels themselves.
        config.duq.log_odds = False
    return config


def _to_version_3(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """From 1 or 2, in place. What else parts those two is a setting; see `stored_config`."""
    for old, new in _RENAMED_IN_3.items():
        arrays[new] = arrays.pop(old)
    of_logits, of_belief = arrays.pop("temperatures").reshape(2, 1)
    if record["settings"]["posthoc"]["temperature"]:
        arrays["scaling/temperature"] = of_logits
    arrays["verdict/state/temperature"] = of_belief
    # Its `confidence` let another class be more probable than the predicted one.
    arrays["verdict/state/ceiling"] = np.array([1e30], np.float32)
    record["preprocessing"] |= {"levels": None, "shrink_jpeg": False}
    record |= {
        "dtype": record["settings"]["model"]["dtype"],
        "detectors": ["mahalanobis", "knn"],
        "feature_sizes": [],
        "probe": [],
        "remembered": [],
    }


def _to_version_4(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    for name in list(arrays):
        if name.startswith("embedder/"):
            arrays["encoder/" + name.removeprefix("embedder/")] = arrays.pop(name)
        elif not name.startswith(("verdict/", "detectors/")):
            arrays["head/" + name] = arrays.pop(name)
    if "verdict/labelled/truth" in arrays:  # as one class, they keep their one bound for coverage
        arrays["verdict/labelled/label"] = 0 * arrays["verdict/labelled/truth"]
    old = record["preprocessing"]
    reader = {"kind": "pixels", "shape": old["image_shape"], "levels": old["levels"]}
    reader |= {"version": 3 if old["shrink_jpeg"] else 2}
    reader |= {"resize": record["settings"]["data"].get("resize", "bilinear")}
    sizes = record["feature_sizes"]
    record |= {
        "reader": {"kind": "features", "sizes": sizes} if sizes else reader,
        "mean": old["mean"],
        "std": old["std"],
        "constants": _CONSTANTS_OF_3,
        "nearest": record["remembered"],
        "fingerprinted": False,
    }


def migrate(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Bring a model's record and arrays to the present format, in place."""
    for version, step in {3: _to_version_3, 4: _to_version_4}.items():
        if record["format_version"] < version:
            step(record, arrays)
