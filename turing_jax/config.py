"""The base config, the shipped configs, and validation. docs/settings.md explains each setting."""

import csv
import io
import math
import re
import runpy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from turing_jax.errors import TuringError, suggestion

Config: TypeAlias = ConfigDict

SOLVED = "solved"  # the method whose exits are solved, not trained
PATCHES = "patches"  # the same on every patch, for inspection
PRETRAINED = "pretrained"  # a published classifier as it is
# The shipped config that holds the paper's recipe for each method.
RECIPES = {"turing": "cifar10", "dnn": "cifar10_dnn", "sngp": "cifar10_sngp", "duq": "cifar10_duq"}
# These change how the work is done, and not its result.
NEUTRAL = (
    "train.checkpoint_every",
    "train.steps_per_dispatch",
    "train.feed",
    "model.remat",
    "log.",
)
# Settings that matter only from a later stage on. All others decide the trained weights.
_EVALUATION = ("data.ood", "data.shifts", "data.test_limit", "eval.")
_FITTING = (
    "posthoc.",
    "solved.",
    "inspect.",
    "gp.ridge",
    "gp.mean_field",
    "exits.combine_last",
    "exits.vote",
    "exits.first_switch",
    "exits.regression",
    "duq.log_odds",
)
# Where the data lies, and in which columns, is neutral too: its content is checked by digest.
_COLUMNS = [f"data.{role}_column" for role in ("path", "label", "split", "group")]
# These answer questions about the data. A run keeps them, and a solved one may change them.
READING = ("data.groups", "data.classes", "data.layout", *_COLUMNS)
_NEUTRAL = (*NEUTRAL, "data.name", "data.add", "data.forget", *_COLUMNS)

_DEFAULTS: dict[str, Any] = {
    "method": "turing",
    "seed": 0,
    "model": {
        "backbone": "resnet50",
        "width": 0,
        "stem": "small",
        "stem_width": 0,
        "init": "uniform",
        "before_relu": False,
        "pretrained": "",
        "mean": "",
        "std": "",
        "freeze": False,
        "spectral_norm": "auto",
        "spectral_bound": 3.0,
        "dtype": "auto",
        "remat": False,
    },
    "exits": {
        "positions": "",
        "on_stem": False,
        "head": "gp",
        "last_head": "gp",
        "combine_last": False,
        "vote": False,
        "first_switch": True,
        "regression": "plain",
        "loss_weights": "",
        "grid": 4,
        "width": 128,
        "layer_norm": True,
    },
    "gp": {
        "projection": 64,
        "features": 512,
        "amplitude": 0.5,
        "length_scale": 1.0,
        "ridge": 1.0,
        "mean_field": 25.0,
    },
    "sngp": {"projection": 128, "features": 1024},
    "duq": {
        "centroid_size": 512,
        "length_scale": 0.1,
        "momentum": 0.999,
        "penalty": 0.5,
        "log_odds": True,
    },
    "solved": {"ridge": 0.03, "exact_up_to": 4000},
    "inspect": {"points": 2048, "tile": 448, "ignore": "", "region": "", "turns": "auto"},
    "ensemble": {"size": 5, "members": ""},
    "data": {
        "name": "cifar10",
        "add": "",
        "forget": "",
        "ood": "",
        "shifts": "",
        "classes": "",
        "layout": "auto",
        "path_column": "",
        "label_column": "",
        "split_column": "",
        "group_column": "",
        "groups": "",
        "holdout": 0.1,
        "split_seed": -1,
        "image_size": 0,
        "resize": "bilinear",
        "framing": "pad",
        "train_limit": 0,
        "test_limit": 0,
        "imbalance": 0.0,
        "removal": 0.0,
        "flip": False,
        "crop": 4,
        "cutout": 16,
    },
    "train": {
        "epochs": 400,
        "batch_size": 128,
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "backbone_rate": 1.0,
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "schedule": "steps",
        "milestones": "0.5,0.75",
        "decay": 0.2,
        "warmup": 0.0,
        "checkpoint_every": 0,
        "steps_per_dispatch": 0,
        "feed": "auto",
    },
    "log": {"holdout_images": -1, "test_every": 0, "keep_epochs": ""},
    "posthoc": {
        "detectors": "mahalanobis,knn",
        "temperature": False,
        "temperature_below": 10_000,
        "neighbours": 10,
        "bank_size": 5000,
    },
    "eval": {"batch_size": 64, "shift_images": 1000},
}

_CHOICES = {
    "data.resize": ("bilinear", "bicubic"),
    "data.framing": ("pad", "stretch"),
    "model.stem": ("small", "imagenet"),
    "model.init": ("uniform", "kaiming"),
    "exits.regression": ("plain", "cv"),
    "model.spectral_norm": ("auto", "none", "first", "all"),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "exits.head": ("gp", "linear"),
    "exits.last_head": ("gp", "linear"),
    "train.optimizer": ("sgd", "adam"),
    "train.schedule": ("steps", "linear", "cosine"),
    "inspect.turns": ("auto", "yes", "no"),
    "train.feed": ("auto", "device", "stream"),
}

# A number that is not named here must be zero or more.
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    (
        "above 0",
        lambda value: value > 0,
        "model.spectral_bound exits.width gp.projection gp.features gp.amplitude gp.length_scale "
        "gp.ridge sngp.projection sngp.features duq.centroid_size duq.length_scale train.epochs "
        "train.learning_rate train.decay posthoc.neighbours posthoc.bank_size eval.batch_size "
        "eval.shift_images solved.ridge",
    ),
    (
        "at least 2",
        lambda value: value >= 2,
        "train.batch_size ensemble.size solved.exact_up_to",
    ),
    ("above 0 and below 1", lambda value: 0 < value < 1, "data.holdout"),
    (
        "at least 0 and below 1",
        lambda value: 0 <= value < 1,
        "data.removal train.momentum train.warmup duq.momentum",
    ),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "data.imbalance"),
    ("from 2 to 4096", lambda value: 2 <= value <= 4096, "inspect.points"),
    ("from 28 to 1024", lambda value: 28 <= value <= 1024, "inspect.tile"),
    ("from 0 to 2^31 - 1", lambda value: 0 <= value < 2**31, "seed"),
    ("at least -1", lambda value: value >= -1, "data.split_seed log.holdout_images"),
]

_OBLONG = re.compile("([1-9][0-9]*)x([1-9][0-9]*)")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def base_config() -> Config:
    """Return the paper's recipe for TUrING on CIFAR-10, without flips, locked against typos."""
    return ConfigDict(_DEFAULTS).lock()


def fixed_size(config: Config) -> tuple[int, int] | None:
    """The height and width, if `data.image_size` is written WIDTHxHEIGHT."""
    oblong = _OBLONG.fullmatch(str(config.data.image_size))
    return (int(oblong[2]), int(oblong[1])) if oblong else None


def flatten(settings: Config | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def override(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with `settings`, which may be dotted, nested or typed as text."""
    config = ConfigDict(config.to_dict()).lock()
    known = flatten(config) | {"data.image_size": 0}
    converted = {}
    for name, value in flatten(settings).items():
        if name not in known:
            raise TuringError(f"there is no setting {name}{suggestion(name, list(known))}")
        oblong = name == "data.image_size" and _OBLONG.fullmatch(str(value))
        converted[name] = _convert(name, value, str if oblong else type(known[name]))
    with config.ignore_type():
        config.update_from_flattened_dict(converted)
    return config


def config_from(settings: Mapping[str, Any]) -> Config:
    """Of stored settings. One that no longer exists is passed over."""
    config = base_config()
    known = flatten(config)
    return override(config, {k: v for k, v in flatten(settings).items() if k in known})


def _convert(name: str, value: Any, kind: type) -> Any:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise TuringError(f"{name} must be {wanted}, not {text!r}") from None


def items(text: str) -> list[str]:
    """Split a comma-separated setting."""
    return [item.strip() for item in text.split(",") if item.strip()]


def sources(text: str) -> list[str]:
    """Split `data.add` or `data.forget`. They are rows of CSV, since a path may hold a comma."""
    return next(csv.reader([text], skipinitialspace=True))


def joined_sources(names: Iterable[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(names)
    return line.getvalue()


def numbers(config: Config, name: str, kind: type = float) -> list[Any]:
    """Read a comma-separated setting as numbers."""
    return [_convert(name, item, kind) for item in items(config[name])]


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    # A wheel carries the folder inside the package; a checkout has it beside the package.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(name: str) -> Config:
    """Return a shipped config by name, or what `get_config()` in a Python file returns."""
    path = Path(name).expanduser() if name.endswith(".py") else shipped_configs().get(name)
    if path is None or not path.is_file():
        raise TuringError(f"no config {name}; give a .py file or: {', '.join(shipped_configs())}")
    try:
        return override(base_config(), runpy.run_path(str(path))["get_config"]())
    except (AttributeError, KeyError, TypeError, SyntaxError, NameError) as error:
        raise TuringError(f"{path}: get_config() failed: {error}") from error


def validate(config: Config) -> None:
    """Refuse settings that are impossible whatever the data and the kind of model."""
    rules = {name: (words, test) for words, test, names in _RANGES for name in names.split()}
    for name, value in flatten(config).items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise TuringError(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
        if type(value) in (int, float):
            words, test = rules.get(name, ("at least 0", lambda value: value >= 0))
            if not (math.isfinite(value) and test(value)):
                raise TuringError(f"{name} must be {words}, not {value}")
    if not all(0 < milestone < 1 for milestone in numbers(config, "train.milestones")):
        raise TuringError("train.milestones are fractions of the run, each above 0 and below 1")
    weights = numbers(config, "exits.loss_weights")
    if weights and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise TuringError("exits.loss_weights must be at least 0, and not all 0")
    numbers(config, "exits.positions", int)
    if not all(0 < n <= config.train.epochs for n in numbers(config, "log.keep_epochs", int)):
        raise TuringError(
            f"log.keep_epochs must be from 1 to {config.train.epochs}, the last epoch"
        )
    mean, std = numbers(config, "model.mean"), numbers(config, "model.std")
    if mean or std:
        in_range = all(0 <= value <= 1 for value in mean + std) and 0 not in std
        if not (config.model.pretrained and len(mean) == len(std) == 3 and in_range):
            raise TuringError(
                "model.mean and model.std go together, with model.pretrained, and are each three "
                "numbers from 0 to 1"
            )
    if not config.data.name:
        raise TuringError("data.name is empty; give your images with --config.data.name=FOLDER")
    try:
        re.compile(config.data.groups)
    except re.error as error:
        raise TuringError(f"data.groups is no regular expression: {error}") from error
    if config.model.freeze and not (config.model.pretrained or config.model.backbone == "custom"):
        raise TuringError("model.freeze needs model.pretrained, or the backbone would stay random")
    if config.ensemble.members and config.method != "ensemble":
        raise TuringError("ensemble.members needs method=ensemble")


def _settings_but(config: Config, left_out: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in flatten(config).items() if not name.startswith(left_out)}


def training_settings(config: Config) -> dict[str, Any]:
    return _settings_but(config, _EVALUATION + _FITTING + _NEUTRAL)


def fitting_settings(config: Config) -> dict[str, Any]:
    """The settings that decide `model/`."""
    return _settings_but(config, _EVALUATION + _NEUTRAL)


def evaluation_settings(config: Config) -> dict[str, Any]:
    return _settings_but(config, _NEUTRAL)


def public(config: Config) -> Config:
    """Without the paths of the machine that it was trained on, for a model that may leave it."""
    weights = config.model.pretrained
    local = weights.endswith(".safetensors") or weights[:1] in "./~" or Path(weights).exists()
    private = "data.name data.add data.forget data.ood data.layout ensemble.members"
    paths = dict.fromkeys(private.split(), "")
    paths["inspect.ignore"] = config.inspect.ignore and "a file"
    paths["model.pretrained"] = "a file" if weights and local else weights
    return override(config, paths)
