"""Models of formats 1 to 7, in the present one. Their classes and verdicts stay the same."""

from typing import Any

import numpy as np

from turing_jax.config import config_from, flatten, public

OTHER_FILES = ("split.json",)  # in model/, up to format 3

# What a format meant by lacking a setting. These never follow today's defaults.
_ABSENT_SETTINGS = {
    "model": {"stem_width": 0, "init": "uniform", "before_relu": False, "mean": "", "std": ""},
    "exits": {"first_switch": True, "regression": "plain", "grid": 4, "layer_norm": True},
    "duq": {"log_odds": True},
    "solved": {"ridge": 0.03, "exact_up_to": 4000},
    "inspect": {"points": 2048, "tile": 448, "ignore": ""},
    "data": {"add": "", "layout": "auto", "groups": "", "resize": "bilinear", "framing": "pad"}
    | {f"{role}_column": "" for role in ("path", "label", "split", "group")},
    "log": {"holdout_images": -1, "test_every": 0, "keep_epochs": ""},
    "posthoc": {"detectors": "mahalanobis,knn", "temperature_below": 10_000},
}
_ABSENT_CONSTANTS = {
    **{"false_alarm_rate": 0.05, "gate": 2.5, "slope": 3.0, "depths": [0, 1 / 3, 2 / 3]},
    **{"channels": 128, "pixel_scales": 2, "exit_gates": [3.25, 4.5], "dims_for_unit": 32},
    **{"logits_per_mean": 10.0, "least_variance": 1e-4, "neighbours": 5},
    **{"peak_patches": 10, "background_share": 0.5, "picture_gate": 4.5},
    **{"picture_cells": 1, "worst_cells": 1, "defect_patches": 20, "defect_weight": 2.0},
}
_ABSENT_FRAMING = {
    "mirror": False,
    "framing": "pad",
    "short_side": 0,
    "in_full": False,
    "region": [],
}
_FIRST_FORMAT_OF_RULES = {"true_colours": 2, "sized_decoding": 3, "proportions": 4, "as_shown": 4}
_ORIGIN = [f"{name}_sha256" for name in ("data", "groups", "members", "backbone", "ignore", "code")]
_RENAMED_IN_3 = {
    "last_density/origin": "detectors/mahalanobis/origin",
    "last_density/whitener": "detectors/mahalanobis/whitener",
    "last_density/centres": "detectors/mahalanobis/centres",
    "bank": "detectors/knn/bank",
    "standardisation": "verdict/state/standardisation",
    "calibration": "verdict/state/calibration",
}


def rules_of(version: int) -> dict[str, bool]:
    return {rule: version >= first for rule, first in _FIRST_FORMAT_OF_RULES.items()}


def completed(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """With every setting of format 7."""
    settings = settings | {
        section: absent | settings.get(section, {}) for section, absent in _ABSENT_SETTINGS.items()
    }
    if version == 1 and settings["method"] == "duq":
        # Its thresholds were fitted to the energy of the kernels themselves.
        settings["duq"]["log_odds"] = False
    return settings


def _as_format_4(record: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """From 1, 2 or 3."""
    old, sizes = record["preprocessing"], record.get("feature_sizes")
    reader = {"kind": "pixels", "shape": old["image_shape"], "levels": old.get("levels")}
    reader |= {"version": 3 if old.get("shrink_jpeg") else 2, "resize": settings["data"]["resize"]}
    absent = {"dtype": settings["model"]["dtype"], "detectors": ["mahalanobis", "knn"], "probe": []}
    return (absent | record) | {
        "reader": {"kind": "features", "sizes": sizes} if sizes else reader,
        "mean": old["mean"],
        "std": old["std"],
        "constants": {},
        "nearest": record.get("remembered", []),
        "fingerprinted": False,
    }


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """model.json. These formats kept the whole config, whose names are today's stored keys."""
    settings = completed(record["settings"], record["format_version"])
    if record["format_version"] < 4:
        record = _as_format_4(record, settings)
    if (reader := record["reader"])["kind"] == "pixels":
        reader = _ABSENT_FRAMING | reader | {"rules": rules_of(reader["version"])}
    same = ("class_names", "mean", "std", "dtype", "probe", "detectors", "fingerprinted")
    inference = {key: record[key] for key in same} | {"settings": flatten(settings)}
    inference |= {"preferences": {}, "reader": reader, "products": []}
    inference |= {"constants": _ABSENT_CONSTANTS | record["constants"]}
    return {
        "id": record.get("id", ""),
        "inference": inference,
        "origin": {key: record[key] for key in _ORIGIN if key in record},
        "config": public(config_from(settings)).to_dict(),
        "nearest": record["nearest"],
    }


def upgraded_arrays(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`record` is as it was stored. From format 4 on, the keys are today's."""
    if record["format_version"] < 3:
        arrays = {_RENAMED_IN_3.get(key, key): array for key, array in arrays.items()}
        of_last_head, of_verdict = arrays.pop("temperatures").reshape(2, 1)
        if record["settings"]["posthoc"]["temperature"]:
            arrays["scaling/temperature"] = of_last_head
        arrays["verdict/state/temperature"] = of_verdict
        # Its `confidence` let another class be more probable than the predicted one.
        arrays["verdict/state/ceiling"] = np.array([1e30], np.float32)
    if record["format_version"] < 4:
        arrays = {_key_since_4(key): array for key, array in arrays.items()}
        if "verdict/labelled/truth" in arrays:  # as one class, they keep their one coverage bound
            arrays["verdict/labelled/label"] = 0 * arrays["verdict/labelled/truth"]
    return arrays


def _key_since_4(key: str) -> str:
    if key.startswith("embedder/"):
        return "encoder/" + key.removeprefix("embedder/")
    return key if key.startswith(("verdict/", "detectors/")) else "head/" + key
