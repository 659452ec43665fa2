"""The kinds of model. Each owns what it asks of its data, its split, its fit, and its figures.

`kind_of` is the only place that tells them apart.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from flax import nnx

from turing_jax.calibration.inspection import FEWEST_GROUPS
from turing_jax.config import (
    PATCHES,
    PRETRAINED,
    SOLVED,
    Config,
    fixed_size,
    numbers,
    override,
    validate,
)
from turing_jax.data.classes import (
    DEFECTIVE,
    class_indices,
    folded,
    is_good,
    natural_order,
    of_a_classifier,
    spelt_any_way,
)
from turing_jax.data.datasets import is_openood, openood
from turing_jax.data.discovery.manifest import Listing, Survey
from turing_jax.data.discovery.masks import with_true_masks
from turing_jax.data.groups import SUBFOLDERS, WHICH_SUBFOLDERS
from turing_jax.data.images.rules import Rules
from turing_jax.data.ood import OodPart
from turing_jax.data.readers import Pictures, Vectors, holds_features
from turing_jax.data.samples import ClassName, Samples
from turing_jax.data.splits import Dataset, Split, Splitter
from turing_jax.errors import TuringError, warn
from turing_jax.heads.defect_maps import Judged, inspected
from turing_jax.heads.encoders import FrozenBackbone, PatchTokens
from turing_jax.heads.kernel import Solved
from turing_jax.heads.network import Network
from turing_jax.heads.patches import Patches
from turing_jax.heads.scorer import Description, Encoder, Head, Scorer
from turing_jax.methods import method_class
from turing_jax.methods.base import Method
from turing_jax.models.backbones import backbone_of, check_backbone, load_weights, weights_name
from turing_jax.models.weights import load_head, published_classes, published_resizing
from turing_jax.posthoc import detectors
from turing_jax.runtime.storage import local_path

Splits = dict[str, Samples]
TrainNetwork = Callable[[], tuple[Method, Description]]

_MOST_CLASSES, _MOST_PRODUCTS = 10_000, 50
_MOST_SHRINKING = 3  # for inspection; a larger picture goes into tiles


class Kind:
    """What most kinds do. Each overrides what differs."""

    classes = range(1, _MOST_CLASSES + 1)
    largest_side, fewest_to_train_on, mirror = 1024, 2, False
    spec_sections: tuple[str, ...] = ()  # its own, in serialization/spec.py
    resumes = False  # whether it trains, and so goes on from checkpoints with its stored split
    reuses_its_model = False  # or else it is fitted anew, which gives its left-out values
    verdict_names = ("passed", "flagged")

    # Its settings and its data.

    def check(self, config: Config) -> None:
        most = self.largest_side
        if math.prod(fixed_size(config) or (config.data.image_size,) * 2) > most**2:
            raise TuringError(f"data.image_size must have at most {most}x{most} pixels")
        for name in ("inspect.ignore", "inspect.region"):
            if config[name] and "inspect" not in self.spec_sections:
                raise TuringError(f"{name} needs --config=inspect")

    def check_class_count(self, count: int, config: Config) -> None:
        if count not in self.classes:
            advice = "; --config=photos takes a single class" if count == 1 else ""
            raise TuringError(
                f"training needs {self.classes[0]} to {self.classes[-1]:,} classes, and "
                f"{config.data.name} gives {count}{advice}"
            )

    def check_labels(self, listing: Listing, config: Config) -> None:
        """Before the pictures are decoded."""
        if not config.data.add:
            self.check_class_count(len({entry.label for entry in listing.splits["train"]}), config)

    def side(self, config: Config, survey: Survey, patch: int) -> int:
        return config.data.image_size

    def reader(self, config: Config, survey: Survey, rules: Rules, listed: bool) -> Pictures:
        data, patch = config.data, backbone_of(config).patch
        shape = survey.model_shape(config, self.side(config, survey, patch), rules, patch, listed)
        height, width, _ = shape
        for name in ("data.crop", "data.cutout"):
            if config[name] >= min(height, width):
                raise TuringError(f"{name}={config[name]} is too large for {height}x{width} images")
        if height % patch or width % patch:
            raise TuringError(
                f"{height}x{width} images do not divide into patches of {patch}; "
                f"set data.image_size to a multiple of {patch}"
            )
        levels = survey.levels if rules.sized_decoding else None
        return Pictures(shape, data.resize, levels, rules, self.mirror, data.framing)

    def relabelled(self, splits: Splits, names: Any, config: Config) -> tuple[Splits, Any]:
        """A source's labels and class names, as this kind wants them."""
        return splits, names

    def match_labels(self, labels: set[str], classes: list[str]) -> dict[str, str]:
        """For each of some new labels, the saved model's class that it stands for."""
        return spelt_any_way(labels, classes)

    def products_in(self, train: Samples) -> tuple[str, ...]:
        """Those that the first source's labels name, if these are no classes."""
        return ()

    def defects_among(self, samples: Samples, good_class: Any) -> np.ndarray:
        """The samples that it learns as known defects."""
        return np.zeros(len(samples), bool)

    def split(self, splitter: Splitter) -> Split:
        raise NotImplementedError

    def check_sizes(self, dataset: Dataset, config: Config) -> None:
        if len(dataset.train) < self.fewest_to_train_on:
            raise TuringError(f"{config.data.name} has too few distinct images to train on")

    def with_truth(self, part: OodPart) -> OodPart:
        return part

    # Its fit.

    def dtype(self, config: Config) -> str:
        """Of the backbone's products in scoring."""
        return "float32"

    def parts(self, description: Description, backbone: nnx.Module | None) -> tuple[Encoder, Head]:
        raise NotImplementedError

    def ready_to_fit(
        self, description: Description, backbone: nnx.Module | None, train: TrainNetwork
    ) -> tuple[Scorer, Description]:
        """A scorer with its weights, and the description that goes with them."""
        raise NotImplementedError

    # Its answers and its figures.

    def task(self, class_names: list[ClassName]) -> str:
        return "classification" if len(class_names) > 1 else "one_class"

    def answers(self, class_names: list[ClassName]) -> list[ClassName]:
        """What a `prediction` can be."""
        return class_names

    def predictions(self, model: Any, classes: np.ndarray, flagged: np.ndarray) -> np.ndarray:
        return np.array(model.description.class_names)[classes]

    def metrics(self, model: Any, test: Judged, strays: dict[str, Judged]) -> dict[str, Any]:
        """Its own part of metrics.json, and so of the report."""
        return {}


class FrozenFeatures(Kind):
    """Gaussian processes in closed form, on a frozen backbone or on a user's embeddings."""

    def check(self, config: Config) -> None:
        super().check(config)
        if not config.model.freeze:
            raise TuringError(
                f"method={config.method} needs model.freeze; start from --config=photos or inspect"
            )

    def split(self, splitter: Splitter) -> Split:
        return splitter.without_holdout()

    def dtype(self, config: Config) -> str:
        return config.model.dtype if backbone_of(config).build else "float32"

    def parts(self, description: Description, backbone: nnx.Module | None) -> tuple[Encoder, Head]:
        if isinstance(reader := description.reader, Vectors):
            names = tuple(f"exit{number + 1}" for number in range(len(reader.sizes)))
            shapes = tuple((1, size) for size in reader.sizes)
            return Encoder(), Solved(description, shapes, names, normed=False)
        encoder = FrozenBackbone(description, backbone)
        return encoder, Solved(description, encoder.shapes, encoder.stage_names, normed=True)

    def ready_to_fit(
        self, description: Description, backbone: nnx.Module | None, train: TrainNetwork
    ) -> tuple[Scorer, Description]:
        scorer = build_scorer(description, backbone)
        scorer.encoder.load_weights(description.config)
        return scorer, description


class Inspection(FrozenFeatures):
    """A Gaussian process at every patch of good pictures."""

    classes, largest_side, fewest_to_train_on, mirror = range(1, 2), 2048, 1, True
    spec_sections = ("inspect",)
    verdict_names = ("ok", "defective")

    def check(self, config: Config) -> None:
        super().check(config)
        if config.data.framing != "pad":
            raise TuringError("inspection keeps the proportions, so data.framing must be pad")
        if backbone_of(config).patch == 1:
            raise TuringError(
                f"method={config.method} needs a ViT as its backbone, not {config.model.backbone}"
            )

    def check_labels(self, listing: Listing, config: Config) -> None:
        self._check_products({str(entry.label) for entry in listing.splits["train"]})

    def _check_products(self, labels: set[str]) -> None:
        if len(labels) > 1 and any(is_good(name) or folded(name) == DEFECTIVE for name in labels):
            raise TuringError(
                f"inspection learns from good pictures alone, and this source has {len(labels)} "
                "classes; give the good ones' folder, and the defects with --add or in test/"
            )
        if len(labels) > _MOST_PRODUCTS:
            raise TuringError(f"a model takes at most {_MOST_PRODUCTS} products, not {len(labels)}")

    def products_in(self, train: Samples) -> tuple[str, ...]:
        self._check_products(labels := set(map(str, train.labels.tolist())))
        return tuple(sorted(labels, key=natural_order)) if len(labels) > 1 else ()

    def defects_among(self, samples: Samples, good_class: Any) -> np.ndarray:
        return samples.labels != good_class

    def check_sizes(self, dataset: Dataset, config: Config) -> None:
        super().check_sizes(dataset, config)
        good = dataset.train + dataset.holdout
        for name in dataset.products:
            if len(set(good.groups[(good.products == name) & ~good.train_only])) < FEWEST_GROUPS:
                raise TuringError(
                    f"the product {name} needs {FEWEST_GROUPS} distinct good pictures"
                )

    def side(self, config: Config, survey: Survey, patch: int) -> int:
        shrunk = np.median(survey.sizes.prod(1)) ** 0.5 / _MOST_SHRINKING
        patches = int(np.clip(shrunk, config.inspect.tile, self.largest_side) // patch)
        return config.data.image_size or patch * patches

    def reader(self, config: Config, survey: Survey, rules: Rules, listed: bool) -> Pictures:
        if not (region := numbers(config, "inspect.region", int)):
            reader = super().reader(config, survey, rules, listed)
            # Products share one size. With margins, an oblong one would be seen too small.
            return replace(reader, framing="stretch") if survey.labels > 1 else reader
        height, width = np.median(survey.sizes, axis=0).astype(int).tolist()
        left, top, right, bottom = region if len(region) == 4 else (0, 0, 0, 0)
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            raise TuringError(
                f"inspect.region must be left,top,right,bottom in pictures of {width}x{height}"
            )
        # By default at the scale of the whole picture, so that the time falls with the area.
        shares, patch = np.divide(region, (width, height) * 2), backbone_of(config).patch
        scaled = self.side(config, survey, patch) * np.prod(shares[2:] - shares[:2]) ** 0.5
        side = config.data.image_size or patch * max(2, round(scaled / patch))
        survey = survey._replace(sizes=np.array([[bottom - top, right - left]]))
        reader = super().reader(override(config, {"data.image_size": side}), survey, rules, listed)
        return replace(reader, region=tuple(shares.tolist()))

    def with_truth(self, part: OodPart) -> OodPart:
        return part if part.change else replace(part, samples=with_true_masks(part.samples))

    def parts(self, description: Description, backbone: nnx.Module | None) -> tuple[Encoder, Head]:
        encoder = PatchTokens(description)
        return encoder, Patches(description, encoder.grid, encoder.token_shape)

    def task(self, class_names: list[ClassName]) -> str:
        return "inspection"

    def answers(self, class_names: list[ClassName]) -> list[ClassName]:
        return list(self.verdict_names)

    def predictions(self, model: Any, classes: np.ndarray, flagged: np.ndarray) -> np.ndarray:
        """Empty where too few pictures gave no verdict."""
        names = self.verdict_names if model.scorer.verdict.calibration_size else ("", "")
        return np.array(names)[flagged.astype(int)]

    def metrics(self, model: Any, test: Judged, strays: dict[str, Judged]) -> dict[str, Any]:
        return {"inspection": inspected(model.scorer.verdict, model.description, test, strays)}


class TrainedNetwork(Kind):
    """One of `METHODS`. Only images that it has not trained on can calibrate it."""

    classes, resumes, reuses_its_model = range(2, _MOST_CLASSES + 1), True, True
    spec_sections = ("network",)

    def check(self, config: Config) -> None:
        super().check(config)
        method_class(config.method)
        if holds_features(config.data.name):
            raise TuringError(f"{config.data.name} holds embeddings, which need --config=photos")

    def split(self, splitter: Splitter) -> Split:
        if splitter.parts.guessed_groups == SUBFOLDERS:
            raise TuringError(f"the classes have many subfolders. {WHICH_SUBFOLDERS}")
        return splitter.with_holdout()

    def check_sizes(self, dataset: Dataset, config: Config) -> None:
        super().check_sizes(dataset, config)
        if not dataset.test:
            raise TuringError(
                f"{config.data.name} has too few distinct images or groups to train, calibrate "
                "and test on"
            )

    def parts(self, description: Description, backbone: nnx.Module | None) -> tuple[Encoder, Head]:
        return Encoder(), Network(description.build_method(backbone), description)

    def ready_to_fit(
        self, description: Description, backbone: nnx.Module | None, train: TrainNetwork
    ) -> tuple[Scorer, Description]:
        method, description = train()
        return network_scorer(method, description), description


class EnsembleOfRuns(TrainedNetwork):
    """Its members are trained already."""

    resumes = False


class PublishedClassifier(TrainedNetwork):
    """It brings its own weights, classes and resizing."""

    resumes = False

    def check(self, config: Config) -> None:
        super().check(config)
        if config.data.classes or not config.model.pretrained:
            raise TuringError(f"method={config.method} needs model.pretrained, and no data.classes")

    def _columns(self, labels: Iterable[Any], config: Config) -> tuple[dict[Any, int], list[Any]]:
        """Each label's column in the classifier, and the names of all its columns."""
        given, names = list(set(labels)), published_classes(weights_name(config))
        places = class_indices(given, names, self.match_labels)
        if odd := sorted(str(label) for label, at in zip(given, places, strict=True) if at < 0):
            raise TuringError(
                f"{weights_name(config)} has no class {odd[0]!r}; label the images with its names, "
                f"as {str(names[0])!r}, or 0 to {len(names) - 1}. --config=photos learns classes "
                "of your own"
            )
        columns = dict(zip(given, places.tolist(), strict=True))
        if str(names[0]) == "0" and len(given) == len(names):  # it has no names, so it takes these
            names = sorted(given, key=columns.__getitem__)
        return columns, names

    def check_labels(self, listing: Listing, config: Config) -> None:
        labels = {entry.label for entry in chain(*listing.splits.values())} - {None}
        if is_openood(config.data.name):
            columns = len(published_classes(weights_name(config)))
            openood.check_columns(local_path(config.data.name), labels, columns)
        self._columns(labels, config)
        super().check_labels(listing, config)

    def reader(self, config: Config, survey: Survey, rules: Rules, listed: bool) -> Pictures:
        if config.data.image_size:
            return super().reader(config, survey, rules, listed)
        return Pictures(**published_resizing(weights_name(config)), levels=survey.levels)

    def relabelled(self, splits: Splits, names: Any, config: Config) -> tuple[Splits, Any]:
        given = {
            role: (np.array(names)[part.labels] if names else part.labels).tolist()
            for role, part in splits.items()
        }
        columns, names = self._columns(chain(*given.values()), config)
        labels = {role: np.array([columns[label] for label in given[role]]) for role in given}
        return {role: part.replace(labels=labels[role]) for role, part in splits.items()}, names

    def match_labels(self, labels: set[str], classes: list[str]) -> dict[str, str]:
        return of_a_classifier(labels, classes)

    def ready_to_fit(
        self, description: Description, backbone: nnx.Module | None, train: TrainNetwork
    ) -> tuple[Scorer, Description]:
        method: Any = description.build_method()
        load_weights(description.config, [method.backbone])
        load_head(method.head.output, weights_name(description.config))
        return network_scorer(method, description), description

    def metrics(self, model: Any, test: Judged, strays: dict[str, Judged]) -> dict[str, Any]:
        labels = test.samples.labels
        if (test.outputs["prediction"] == labels).mean() < 1 / len(set(labels)):
            warn(
                "the classifier is right less often than a guess would be, so the labels are "
                "probably not its own classes' numbers, and the figures mean little"
            )
        return {}


def kind_of(config: Config) -> Kind:
    by_method = {SOLVED: FrozenFeatures, PATCHES: Inspection, PRETRAINED: PublishedClassifier}
    network = EnsembleOfRuns if config.ensemble.members else TrainedNetwork
    return by_method.get(config.method, network)()


def check_config(config: Config) -> None:
    """Refuse all settings that are impossible whatever the data."""
    validate(config)
    kind_of(config).check(config)
    check_backbone(config)
    detectors.named(config.posthoc.detectors)


def build_scorer(
    description: Description,
    backbone: nnx.Module | None = None,
    detectors: Iterable[str] | None = None,
) -> Scorer:
    """Its arrays are yet to be filled."""
    encoder, head = kind_of(description.config).parts(description, backbone)
    return Scorer.of(description, encoder, head, detectors)


def network_scorer(method: Method, description: Description) -> Scorer:
    return Scorer.of(description, Encoder(), Network(method, description))
