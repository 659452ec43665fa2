"""Fitting from Python, with no config file and no flags."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from flax import nnx

from turing_jax.config import SOLVED, Config, base_config, load_config, override, public
from turing_jax.data.arrays import array_source, as_pixels, for_each_frame
from turing_jax.data.dataset import load_dataset
from turing_jax.data.datasets import open_listing
from turing_jax.data.discovery import manifest
from turing_jax.data.readers import Vectors
from turing_jax.data.samples import Samples, Source
from turing_jax.deploy.model import Model, load
from turing_jax.errors import TuringError
from turing_jax.experiment.stages import WITHOUT_A_BACKBONE, run
from turing_jax.heads.scorer import Description
from turing_jax.kinds import build_scorer, check_config
from turing_jax.runtime.process import note

_LARGEST_SIDE_FROM_SCRATCH, _SURVEYED = 64, 20


def _from_scratch(height: int, width: int) -> Config:
    """A small network and a short schedule, which need no download."""
    shrink = max(height, width) > _LARGEST_SIDE_FROM_SCRATCH
    side = _LARGEST_SIDE_FROM_SCRATCH if shrink else min(height, width)
    config = base_config()
    config.model.backbone = "resnet14"
    config.gp.length_scale = 6.0
    config.data.update(holdout=0.2, crop=side // 16, cutout=0)
    config.data.image_size = side if shrink else 0
    config.train.update(epochs=20, batch_size=32, learning_rate=0.1, schedule="linear", warmup=0.15)
    return config


def _is_deep(images: Any) -> bool:
    """uint16 that stays below 256 has always been read as 8 bits."""
    arrays = [np.asanyarray(images)] if manifest.is_array(images) else images
    return any(getattr(each, "dtype", None) == np.uint16 and each.max() > 255 for each in arrays)


def _as_one_array(images: Any) -> np.ndarray | None:
    """Images of one size, in an array or a list; None for anything that needs decoding."""
    if not manifest.is_array(images):
        if manifest.is_path(images) or not all(
            manifest.is_array(each) or isinstance(each, list) for each in images
        ):
            return None
        if len({np.shape(each) for each in images}) != 1:
            return None
    return None if _is_deep(images) else as_pixels(images, "images")


def _entries(images: Any, labels: Any, groups: Any, deep: bool) -> list[manifest.Entry]:
    given = manifest.readable(manifest.as_inputs(images, deep=deep))
    if not given:
        raise TuringError("there are no images")
    paths, count = [each.name for each in given], len(given)
    columns = [
        [default] * count if values is None else for_each_frame(values, paths, count, name).tolist()
        for name, values, default in (("labels", labels, None), ("groups", groups, ""))
    ]
    return [
        entry._replace(label=label, group=group)
        for entry, label, group in zip(given, *columns, strict=True)
    ]


def _listed(images: Any) -> Any:
    """A generator would be used up by the first look at it."""
    return list(images) if isinstance(images, Iterator) else images


def _source(
    images: Any, labels: Any, test: Any, groups: Any, hints: manifest.Hints
) -> Source | manifest.Listing:
    if manifest.is_path(images) and labels is None:
        if test is not None or groups is not None:
            raise TuringError("a folder or a table brings its own test split and groups")
        listing = open_listing(os.fspath(images), hints, survey=True)
        note(listing.describe())
        return listing
    images, test = _listed(images), test and (_listed(test[0]), test[1])
    if (pixels := _as_one_array(images)) is not None and (
        test is None or _as_one_array(test[0]) is not None
    ):
        arrays = {"train_images": pixels, "train_labels": labels, "train_groups": groups}
        arrays |= dict(zip(("test_images", "test_labels"), test or (), strict=False))
        return array_source(arrays)
    deep = not manifest.is_path(images) and _is_deep(images)
    tested = {"test": _entries(*test, None, deep)} if test else {}  # type: ignore[call-arg]
    return manifest.Listing({"train": _entries(images, labels, groups, deep), **tested})


def _typical_size(source: Source | manifest.Listing) -> tuple[int, ...]:
    if isinstance(source, Source):
        return cast(Samples, source.read("train")).images.image_shape[:2]
    first = manifest.Listing({"train": next(iter(source.splits.values()))})
    sizes = cast(manifest.Survey, first.surveyed(most=_SURVEYED).survey).sizes
    if (sizes == sizes[0]).all() and sizes.max() <= _LARGEST_SIDE_FROM_SCRATCH:
        return tuple(sizes[0].tolist())
    return (min(_LARGEST_SIDE_FROM_SCRATCH, int(np.median(sizes))),) * 2


def fit(
    images: Any,
    labels: Any = None,
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | None = None,
    test: tuple[Any, Any] | None = None,
    groups: Any = None,
    backbone: nnx.Module | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> Model:
    """Train on class folders, a table of labels, or whatever `predict` takes with its `labels`.

    `config` names a shipped recipe, such as "photos" for a pretrained backbone, and `settings`
    changes it: `{"train.epochs": 5}`. `test` is images and labels to test on. Images with the same
    one of `groups` are never split. With a `workdir`, the run can be continued, and its metrics and
    report are kept.
    """
    hints = manifest.Hints.of(override(base_config(), settings or {}))
    source = _source(images, labels, test, groups, hints)
    recipe = load_config(config) if config else _from_scratch(*_typical_size(source))
    name = os.fspath(images) if manifest.is_path(images) else "arrays"
    recipe = override(recipe, {"data.name": name, "data.ood": ""})
    if backbone is not None:
        recipe = override(recipe, WITHOUT_A_BACKBONE)
    with contextlib.nullcontext(workdir) if workdir else tempfile.TemporaryDirectory() as folder:
        run(override(recipe, settings or {}), folder, source=source, backbone=backbone)
        return load(folder, backbone=backbone)


def fit_features(
    features: Any,
    labels: Any = None,
    settings: Mapping[str, Any] | None = None,
    *,
    groups: Any = None,
) -> Model:
    """Solve exits on your own embeddings: (N, D) floats, or a list of such from shallow to deep.

    Without `labels` all rows are one class, and the model only flags. Rows with the same one of
    `groups` are left out together in calibration, as copies are.
    """
    frozen = {"method": SOLVED, "model.freeze": True, "data.name": "features"} | WITHOUT_A_BACKBONE
    config = override(override(base_config(), frozen), settings or {})
    check_config(config)
    dataset = load_dataset(config, Vectors.source(features, labels, groups))
    description = Description(public(config), dataset.class_names, dataset.reader)
    scorer = build_scorer(description)
    fitted_on, _ = scorer.fit(dataset, config, scorer.encoder.for_samples(config.eval.batch_size))
    return Model(
        description,
        scorer,
        dataset.seen,
        public(config).to_dict(),
        nearest=scorer.banked(fitted_on, config).names.tolist(),
        set_aside=dataset.exclusions,
    )
