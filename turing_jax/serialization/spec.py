"""The specification of inference in model.json: every value that a model's answers depend on.

In each table, the code's name is on the left, and the stored key on the right. A key never changes.
A row may be renamed or deleted freely. A new one needs a value for the files that lack it.
"""

from typing import Any

from turing_jax.calibration.verdict import Constants
from turing_jax.config import Config, config_from
from turing_jax.data.images.rules import Rules
from turing_jax.data.readers import Pictures, Reader, Vectors
from turing_jax.heads.scorer import Description
from turing_jax.kinds import kind_of
from turing_jax.models.state import stored_as


def _under(prefix: str, keys: str) -> dict[str, str]:
    """Settings that are stored under the last part of their names."""
    return {prefix + key: key for key in keys.split()}


# By section. Each kind of model names the sections that it reads.
_SETTINGS = {
    "backbone": {"model.backbone": "name"}
    | _under("model.", "width stem stem_width init before_relu freeze dtype")
    | _under("model.", "spectral_norm spectral_bound"),
    "exits": _under("exits.", "positions"),
    "scores": _under("posthoc.", "neighbours temperature"),
    "inspect": _under("inspect.", "tile"),
    "network": _under("gp.", "projection features amplitude length_scale ridge mean_field")
    | _under("exits.", "on_stem head last_head combine_last first_switch regression")
    | _under("exits.", "loss_weights grid width layer_norm")
    | _under("duq.", "centroid_size momentum penalty log_odds")
    | {"duq.length_scale": "duq_length_scale", "ensemble.size": "members"}
    | {"sngp.projection": "sngp_projection", "sngp.features": "sngp_features"},
    # Every model has these two. The second changes no answer, and is no part of the model's id.
    "model": {"method": "method", "seed": "seed", "data.groups": "groups"},
    "preferences": {"eval.batch_size": "batch_size", "model.remat": "remat"}
    | _under("data.", "path_column label_column split_column group_column"),
}
_DESCRIPTION = stored_as("mean", "std", "dtype", "probe")
_CONSTANTS = stored_as(
    *"false_alarm_rate gate slope depths channels pixel_scales exit_gates dims_for_unit".split(),
    *"logits_per_mean least_variance neighbours peak_patches background_share picture_gate".split(),
)
_PICTURES = stored_as("shape", "resize", "levels", "mirror", "framing", "short_side", "in_full")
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


def settings_spec(config: Config) -> dict[str, dict[str, Any]]:
    sections = ("model", *kind_of(config).spec_sections, "preferences")
    return {each: {key: config[name] for name, key in _SETTINGS[each].items()} for each in sections}


def spec_of(description: Description) -> dict[str, Any]:
    return {
        "class_names": description.class_names,
        "reader": reader_spec(description.reader),
        **_written(description, _DESCRIPTION),
        **settings_spec(description.config),
        "constants": _written(description.constants, _CONSTANTS),
    }


def description_from(spec: dict[str, Any]) -> Description:
    """Its config has the stored values. All its other settings are defaults, and are never read."""
    settings: dict[str, Any] = {}
    for section in _SETTINGS.keys() & spec.keys():
        settings |= _read(spec[section], _SETTINGS[section])
    return Description(
        config_from(settings),
        spec["class_names"],
        reader_from(spec["reader"]),
        **_read(spec, _DESCRIPTION),
        constants=Constants(**_read(spec["constants"], _CONSTANTS)),
    )
