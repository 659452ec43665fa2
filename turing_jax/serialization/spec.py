"""The specification of inference in model.json: every value that a model's answers depend on.

In each table, the code's name is on the left, and the stored key on the right. A key never changes.
A row may be renamed or deleted freely. A new one needs a value for the files that lack it.
"""

from collections.abc import Iterable
from typing import Any

from turing_jax.calibration.verdict import Constants
from turing_jax.config import config_from
from turing_jax.data.images.rules import Rules
from turing_jax.data.readers import Pictures, Reader, Vectors
from turing_jax.heads.scorer import Description
from turing_jax.kinds import kind_of
from turing_jax.models.state import stored_as


def _same(prefix: str, names: str) -> dict[str, str]:
    """Settings whose keys are their names. After a rename, write `{"new.name": "its.key"}`."""
    return {prefix + name: prefix + name for name in names.split()}


# By section. Every model has the first, and its kind names the others that it reads.
_SETTINGS = {
    "all": _same("", "method seed data.groups exits.positions")
    | _same("model.", "backbone width stem stem_width init before_relu freeze dtype")
    | _same("model.", "spectral_norm spectral_bound")
    | _same("posthoc.", "neighbours temperature"),
    "inspect": _same("inspect.", "tile"),
    "network": _same("gp.", "projection features amplitude length_scale ridge mean_field")
    | _same("exits.", "on_stem head last_head combine_last first_switch regression")
    | _same("exits.", "loss_weights grid width layer_norm vote")
    | _same("duq.", "centroid_size length_scale momentum penalty log_odds")
    | _same("", "sngp.projection sngp.features ensemble.size"),
}
# These change no answer, and are no part of a model's id.
_PREFERENCES = _same("", "eval.batch_size model.remat")
_PREFERENCES |= _same("data.", "path_column label_column split_column group_column")
_DESCRIPTION = stored_as("mean", "std", "dtype", "probe", "products")
_CONSTANTS = stored_as(
    *"false_alarm_rate gate slope depths channels pixel_scales exit_gates dims_for_unit".split(),
    *"logits_per_mean least_variance neighbours peak_patches background_share picture_gate".split(),
    *"picture_cells worst_cells defect_patches defect_weight".split(),
)
_PICTURES = stored_as(
    "shape", "resize", "levels", "mirror", "framing", "short_side", "in_full", "region"
)
_RULES = stored_as("true_colours", "sized_decoding", "proportions", "as_shown")


def _written(value: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(value, name) for name, key in keys.items()}


def _read(stored: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    values = {name: stored[key] for name, key in keys.items()}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}


def reader_spec(reader: Any) -> dict[str, Any]:
    if isinstance(reader, Vectors):
        return {"kind": "features", "sizes": reader.sizes}
    return {
        "kind": "pixels",
        **_written(reader, _PICTURES),
        "rules": _written(reader.rules, _RULES),
    }


def reader_from(spec: dict[str, Any]) -> Reader:
    if spec["kind"] == "features":
        return Vectors(tuple(spec["sizes"]))
    return Pictures(**_read(spec, _PICTURES), rules=Rules(**_read(spec["rules"], _RULES)))


def _settings_of(sections: Iterable[str]) -> dict[str, str]:
    return {name: key for section in sections for name, key in _SETTINGS[section].items()}


def spec_of(description: Description) -> dict[str, Any]:
    config = description.config
    settings = _settings_of(("all", *kind_of(config).spec_sections))
    return {
        "class_names": description.class_names,
        "reader": reader_spec(description.reader),
        **_written(description, _DESCRIPTION),
        "settings": {key: config[name] for name, key in settings.items()},
        "preferences": {key: config[name] for name, key in _PREFERENCES.items()},
        "constants": _written(description.constants, _CONSTANTS),
    }


def description_from(spec: dict[str, Any]) -> Description:
    """Its config has the stored values. All its other settings are defaults, and are never read."""
    stored, keys = spec["settings"] | spec["preferences"], _settings_of(_SETTINGS) | _PREFERENCES
    settings = {name: stored[key] for name, key in keys.items() if key in stored}
    return Description(
        config_from(settings),
        spec["class_names"],
        reader_from(spec["reader"]),
        **_read(spec, _DESCRIPTION),
        constants=Constants(**_read(spec["constants"], _CONSTANTS)),
        stored=True,
    )
