"""A run's source as labelled samples, with the reader and the classes that it calls for."""

import re
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from turing_jax.config import Config, fixed_size, items, needs_of
from turing_jax.data import identity
from turing_jax.data.additions import with_additions
from turing_jax.data.images import ClassName, Images
from turing_jax.data.ledger import Ledger
from turing_jax.data.listing import Hints, Listing, Survey
from turing_jax.data.pictures import Preprocessing
from turing_jax.data.readers import Pictures, Reader
from turing_jax.data.roles import role_of
from turing_jax.data.rules import RULES
from turing_jax.data.samples import Samples, Source
from turing_jax.data.sources import is_listed, is_published, open_listing, open_source
from turing_jax.data.spellings import GOOD, composed, good_among, of_a_classifier
from turing_jax.data.vectors import Vectors, holds_features
from turing_jax.errors import TuringError
from turing_jax.models import classifiers
from turing_jax.models.backbones import backbone_of, weights_name
from turing_jax.runtime.process import note


def natural_order(name: ClassName) -> list[ClassName]:
    pieces = re.split("([0-9]+)", name) if isinstance(name, str) else [name]
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


class _Classes:
    """Turns each split's own labels into indices of the training classes."""

    def __init__(
        self, train_labels: np.ndarray, names: list[ClassName] | None, config: Config
    ) -> None:
        values = sorted(np.unique(train_labels).tolist(), key=natural_order)
        known: dict[ClassName, ClassName] = (
            dict(enumerate(names)) if names else {v: v for v in values}
        )
        wanted = set(map(composed, items(config.data.classes)))
        if odd := wanted - {composed(str(name)) for name in known.values()}:
            raise TuringError(f"data.classes: {config.data.name} has no class {min(odd)!r}")
        kept = [v for v, name in known.items() if not wanted or composed(str(name)) in wanted]
        _check_class_count(len(kept), config)
        self.names = [known[value] for value in kept]
        self.index = dict.fromkeys(known, -1) | {value: i for i, value in enumerate(kept)}

    def indices(self, samples: Samples, role: str) -> np.ndarray:
        labels = samples.labels.tolist()
        if len(self.index) == 1 and isinstance(only := next(iter(self.index)), str):
            good = good_among(map(str, labels), only)
            labels = [good.get(label, label) for label in labels]
        # Beside one class of good examples, any other class is a kind of defect.
        if (odd := set(labels) - self.index.keys()) and len(self.index) > 1:
            raise TuringError(f"the {role} images have a class {min(odd)!r} that training lacks")
        return np.array([self.index.get(label, -1) for label in labels], np.int64)


def _published_classes(labels: Iterable[Any], config: Config) -> tuple[dict[Any, int], list[Any]]:
    """Each label's column in a published classifier, and the names of all its columns."""
    names, given = classifiers.class_names(weights_name(config)), set(labels)
    texts = list(map(str, names))
    found, places = of_a_classifier(map(str, given), texts), {n: at for at, n in enumerate(texts)}
    if odd := sorted(str(label) for label in given if str(label) not in found):
        raise TuringError(
            f"{weights_name(config)} has no class {odd[0]!r}; label the images with its names, as "
            f"{texts[0]!r}, or 0 to {len(names) - 1}. --config=photos learns classes of your own"
        )
    columns = {label: places[found[str(label)]] for label in given}
    if texts[0] == "0" and len(given) == len(names):
        names = sorted(given, key=columns.__getitem__)
    return columns, names


def _check_class_count(count: int, config: Config) -> None:
    allowed = needs_of(config).classes
    if count not in allowed and len(allowed) == 1:
        raise TuringError(
            f"inspection learns from good pictures alone, and {config.data.name} has {count} "
            "classes; give the good ones' folder, or put them in train/good/ and others in test/"
        )
    if count not in allowed:
        raise TuringError(
            f"training needs {allowed[0]} to {allowed[-1]:,} classes, and {config.data.name} gives "
            f"{count}" + "; --config=photos takes a single class" * (count == 1)
        )


def _reader(config: Config, survey: Survey, version: int, listed: bool) -> Pictures:
    if needs_of(config).published and not config.data.image_size:
        resizing = classifiers.resizing(weights_name(config))
        return Pictures(**resizing, levels=survey.levels, version=version)
    rules, patch = RULES[version], backbone_of(config).patch
    height, width, _ = shape = survey.model_shape(config, rules, patch, listed)
    for name in ("data.crop", "data.cutout"):
        if config[name] >= min(height, width):
            raise TuringError(f"{name}={config[name]} is too large for {height}x{width} images")
    if height % patch or width % patch:
        raise TuringError(
            f"{height}x{width} images do not divide into patches of {patch}; "
            f"set data.image_size to a multiple of {patch}"
        )
    levels = survey.levels if rules.sized_decoding else None
    return Pictures(
        shape, config.data.resize, levels, version, needs_of(config).patchwise, config.data.framing
    )


def _open(config: Config, source: Source | Listing | None, version: int) -> Source:
    """Whatever can be refused from a few pictures is, before the others are decoded."""
    data = config.data
    if source is None and is_listed(data.name):
        source = open_listing(data.name, Hints.of(config, version), survey=version > 3)
        note(source.describe())
    if isinstance(source, Listing) and is_published(data.name):
        # No copies are sought, so what is past the limits need not be decoded.
        source = source.limited(data.train_limit, data.test_limit)
    if source is None and holds_features(data.name):
        return Vectors.source(data.name)
    if not isinstance(source, Listing):
        size = fixed_size(config) or (data.image_size,) * 2
        resizing = (
            Preprocessing((*size, 3), version=version, framing=data.framing) if size[0] else None
        )
        return source or open_source(data.name, resizing)
    if not (entries := source.splits.get("train")):
        raise TuringError(f"{data.name} has no training images, only a val or test split")
    if needs_of(config).published:
        labels = (entry.label for entry in chain(*source.splits.values()))
        _published_classes((label for label in labels if label is not None), config)
    if not data.add:
        _check_class_count(len({entry.label for entry in entries}), config)
    source = source if source.survey else source.surveyed(RULES[version])
    reader = _reader(config, cast(Survey, source.survey), version, listed=True)
    return Source(partial(source.read, rule=reader, cached=True), reader=reader)


def _only_class(train: Samples) -> str:
    """The name of the pictures' folder, unless that is a split's."""
    name = train.root and composed((train.root / train.names[0]).parent.resolve().name)
    return name if name and not role_of(name)[0] else GOOD


def _in_published_classes(
    parts: dict[str, Samples], names: list[ClassName] | None, config: Config
) -> tuple[dict[str, Samples], list[ClassName]]:
    given = {
        role: (np.array(names)[part.labels] if names else part.labels).tolist()
        for role, part in parts.items()
        if part.labels is not None
    }
    columns, names = _published_classes(chain(*given.values()), config)
    labelled = {r: parts[r].but(labels=np.array([columns[n] for n in given[r]])) for r in given}
    return parts | labelled, names


def read_parts(
    config: Config, given: Source | Listing | None, version: int, ledger: Ledger
) -> tuple[dict[str, Samples], list[ClassName], Reader]:
    """Each split, with its labels as indices. A validation split without them is `ordinary`."""
    source = _open(config, given, version)
    data, reader = config.data, source.reader
    parts = {role: found for role in ("train", "val", "test") if (found := source.read(role))}
    if "train" in parts and parts["train"].labels is None and 1 in needs_of(config).classes:
        name = _only_class(parts["train"]) if RULES[version].exported_sets else GOOD
        parts["train"] = parts["train"].but(labels=np.full(len(parts["train"]), name))
    if "train" not in parts or parts["train"].labels is None:
        raise TuringError(f"{data.name} has no training images with labels")
    if data.add:
        parts = with_additions(parts, config, reader, ledger)
    if reader is None:
        *size, channels = parts["train"].images.image_shape
        reader = _reader(config, Survey(np.array([size]), channels), version, listed=False)
        parts = {role: p.but(images=Images(p.images.pixels, reader)) for role, p in parts.items()}
    names, found_parts = source.class_names(), {}
    if needs_of(config).published:
        parts, names = _in_published_classes(parts, names, config)
    classes = _Classes(parts["train"].labels, names, config)
    for role, part in parts.items():
        if data.groups:
            if part.names is None:
                raise TuringError("data.groups reads file names, and these images have none")
            part = part.but(groups=identity.matched(part.names, data.groups))
            if len(odd := part.names[(part.groups == "") & ~part.completed().vouched]):
                raise TuringError(f"data.groups does not match {odd[0]}")
        prefix = "" if role == "train" else f"{role} "
        if part.labels is not None:
            columns = {"labels": classes.indices(part, role), "kinds": part.labels}
            found_parts[role] = part.but(**columns).completed(prefix)
        elif role == "test":
            warnings.warn("the test split has no labels, and is not used", stacklevel=2)
        elif RULES[version].loose_layouts:
            found_parts["ordinary"] = part.completed(prefix)
    return found_parts, classes.names, reader
