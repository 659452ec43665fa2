"""The data of a run: its source read and split, and its OOD sets."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from turing_jax.config import Config, fixed_size, items
from turing_jax.data import classes
from turing_jax.data.additions import with_additions, without_strays
from turing_jax.data.datasets import (
    is_listed,
    is_openood,
    is_published,
    open_listing,
    open_source,
    openood,
)
from turing_jax.data.datasets.public import ORGAN_SETS
from turing_jax.data.discovery.files import SPLITS, role_of
from turing_jax.data.discovery.manifest import Hints, Listing, Survey
from turing_jax.data.discovery.masks import with_true_masks
from turing_jax.data.groups import SUBFOLDERS, Grouper, choose_grouper, matched
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.images.rules import NEW_RULES, Rules
from turing_jax.data.ood import (
    GENERATED,
    SHIFTS,
    UNSEEN,
    OodPart,
    fresh_parts,
    open_parts,
    report_name,
    shifted,
)
from turing_jax.data.readers import Pictures, Vectors, holds_features
from turing_jax.data.samples import ClassName, ExclusionLog, Images, Samples, Source
from turing_jax.data.splits import Dataset, Parts, Split, Splitter, divided
from turing_jax.errors import TuringError, counted, suggestion, warn
from turing_jax.grouping import limit
from turing_jax.kinds import kind_of
from turing_jax.runtime.process import note


def _open(
    config: Config, source: Source | Listing | None, make_reader: Callable[..., Any], rules: Rules
) -> Source:
    """Whatever can be refused from a few pictures is, before the others are decoded."""
    data = config.data
    if source is None and is_listed(data.name):
        source = open_listing(data.name, Hints.of(config), survey=True)
        note(source.describe())
    if source is None and holds_features(data.name):
        return Vectors.source(data.name)
    if not isinstance(source, Listing):
        size = fixed_size(config) or (data.image_size,) * 2
        resizing = Preprocessing((*size, 3), rules=rules, framing=data.framing) if size[0] else None
        return source or open_source(data.name, resizing)
    if is_published(data.name):  # No copies are sought, so what is past the limits is not decoded.
        source = source.limited(data.train_limit, data.test_limit)
    if not source.splits.get("train"):
        raise TuringError(f"{data.name} has no training images, only a val or test split")
    kind_of(config).check_labels(source, config)
    source = source if source.survey else source.surveyed(rules)
    reader = make_reader(source.survey, listed=True)
    return Source(partial(source.read, rule=reader, cached=True), reader=reader)


def _only_class(train: Samples) -> str:
    """The name of the pictures' folder, unless that is a split's."""
    name = train.root and classes.composed((train.root / train.names[0]).parent.resolve().name)
    return name if name and not role_of(name) else classes.GOOD


def _check_no_marker(names: list[str]) -> None:
    """Among numbered classes, -1 often marks strays. A binary task may be written -1 and 1."""
    others = [name for name in names if name != "-1"]
    if others and "-1" in names and others != ["1"] and all(map(str.isdigit, others)):
        raise TuringError(
            "is the label -1 a class, or does it mark strays? For strays, set "
            f"data.classes={','.join(others)}; for a class, put -1 in that list too"
        )


def _indexed(
    splits: dict[str, Samples], names: list[ClassName] | None, config: Config
) -> tuple[dict[str, Samples], list[ClassName]]:
    """Turn labels into indices of the classes that `data.classes` keeps, and -1 for the others.

    `names` are those of a source that labels by number.
    """
    known = sorted(np.unique(splits["train"].labels).tolist(), key=classes.natural_order)
    known, names = (list(range(len(names))), names) if names else (known, known)
    wanted = set(map(classes.composed, items(config.data.classes)))
    spelt = [classes.composed(str(name)) for name in names]
    if odd := wanted - set(spelt):
        raise TuringError(f"data.classes: {config.data.name} has no class {min(odd)!r}")
    kept = [at for at, name in enumerate(spelt) if not wanted or name in wanted]
    kind_of(config).check_class_count(len(kept), config)
    index, found = np.full(len(names), -1), {}
    index[kept] = range(len(kept))
    # Beside one class of good examples, any other label is a kind of defect.
    match = classes.spelt_exactly if len(known) > 1 else classes.spelt_any_way
    for role, part in splits.items():
        places = classes.class_indices(part.labels.tolist(), known, match)
        if len(known) > 1 and (odd := set(part.labels[places == classes.UNKNOWN].tolist())):
            raise TuringError(f"the {role} images have a class {min(odd)!r} that training lacks")
        labels = np.where(places == classes.UNKNOWN, -1, index[places.clip(0)])
        found[role] = part.replace(labels=labels, given_labels=part.labels)
    return found, [names[at] for at in kept]


def _with_named_groups(part: Samples, pattern: str) -> Samples:
    if part.names is None:
        raise TuringError("data.groups reads file names, and these images have none")
    part = part.replace(groups=matched(part.names, pattern))
    if len(odd := part.names[(part.groups == "") & ~part.completed().reviewed]):
        raise TuringError(f"data.groups does not match {odd[0]}")
    return part


def _new_classes(train: Samples) -> tuple[Samples, tuple[int, ...]]:
    """A class that was only added must calibrate on what it has, or it would often be flagged."""
    if unused := int(np.sum(train.train_only & (train.labels < 0))):
        warn(counted(unused, "added image[s] [is|are] not trained on, for data.classes"))
    fair = ~train.train_only | train.sampled
    new = np.setdiff1d(train.labels[~fair], np.r_[train.labels[fair], -1])
    train_only = train.train_only & ~np.isin(train.labels, new)
    return train.replace(train_only=train_only), tuple(new.tolist())


def read_parts(
    config: Config,
    given: Source | Listing | None = None,
    reader: Any = None,
    rules: Rules | None = None,
) -> Parts:
    """Read `data.name`, or what is `given`. Without a `reader`, one is made.

    `rules` are those of an earlier format.
    """
    data, kind, exclusions = config.data, kind_of(config), ExclusionLog()

    def make_reader(survey: Survey, listed: bool) -> Pictures:
        made = reader or kind.reader(config, survey, rules or NEW_RULES, listed)
        is_new = not (reader or rules) and is_openood(data.name)
        return openood.framed(made, Path(data.name).expanduser()) if is_new else made

    source = _open(config, given, make_reader, rules or NEW_RULES)
    splits = {role: found for role in SPLITS if (found := source.read(role))}
    if (train := splits.get("train")) and train.labels is None and 1 in kind.classes:
        splits["train"] = train = train.replace(labels=np.full(len(train), _only_class(train)))
    if not train or train.labels is None:
        raise TuringError(f"{data.name} has no training images with labels")
    products = kind.products_in(train)
    splits = {r: classes.by_product(p, products, lots=r != "test") for r, p in splits.items()}
    good = classes.GOOD if products else train.labels[0]
    if data.add:
        splits = with_additions(splits, config, source.reader, products)
    splits, strays = without_strays(splits, exclusions)
    if (own := source.reader) is None:  # arrays, which are resized as they are used
        *size, channels = train.images.image_shape
        own = make_reader(Survey(np.array([size]), channels), listed=False)
        splits = {
            role: p.replace(images=Images(p.images.pixels, own)) for role, p in splits.items()
        }
    if data.groups not in ("", SUBFOLDERS):
        splits = {role: _with_named_groups(part, data.groups) for role, part in splits.items()}
    if (defective := kind.defects_among(train := splits["train"], good)).all():
        raise TuringError("no good picture is left to train on")
    splits["train"], defects = train.select(~defective), train.select(defective).completed()
    if "test" in splits and splits["test"].labels is None:
        warn("the test split has no labels, and is not used")
    labelled = {role: part for role, part in splits.items() if part.labels is not None}
    labelled, names = _indexed(*kind.relabelled(labelled, source.class_names(), config), config)
    if not (data.classes or rules):
        _check_no_marker(list(map(str, names)))
    splits = {
        role: labelled.get(role, part).completed("" if role == "train" else f"{role} ")
        for role, part in splits.items()
    }
    pool = splits["train"] + splits["val"] if "val" in labelled else splits["train"]
    published = given is None and is_published(data.name)
    grouper = Grouper() if published else choose_grouper(pool, data.groups)
    splits = {role: grouper(part) for role, part in splits.items()}
    train, new_classes = _new_classes(splits["train"])
    nothing = train.select(slice(0))
    val = splits.get("val", nothing)
    return Parts(
        config,
        names,
        own,
        train,
        val=val if "val" in labelled else nothing,
        test=splits["test"] if "test" in labelled else None,
        ordinary=nothing if "val" in labelled else val,
        defects=with_true_masks(defects, "learnt without masks"),
        strays=strays.replace(labels=np.full(len(strays), -1), given_labels=strays.labels),
        products=products,
        new_classes=new_classes,
        exclusions=exclusions,
        guessed_groups="" if data.groups else grouper.by,
        published=published,
        stratified=given is not None or is_listed(data.name),
    )


def dataset_of(parts: Parts, split: Split | None = None) -> Dataset:
    """Without a `split`, the kind of model chooses one."""
    kind = kind_of(parts.config)
    dataset = divided(parts, split or kind.split(Splitter(parts)))
    kind.check_sizes(dataset, parts.config)
    return dataset


def load_dataset(config: Config, source: Source | Listing | None = None) -> Dataset:
    """Read `data.name`, or `source` if given, and split it."""
    return dataset_of(read_parts(config, source))


def _generated(config: Config, dataset: Dataset) -> Iterator[OodPart]:
    if not len(dataset.test):
        raise TuringError("data.shifts changes test images, and there is no test split")
    test = dataset.test.select(limit(len(dataset.test), config.eval.shift_images))
    for name in SHIFTS if config.data.shifts == "all" else items(config.data.shifts):
        if name not in SHIFTS:
            raise TuringError(f"data.shifts: no shift {name}{suggestion(name, [*SHIFTS, 'all'])}")
        for severity in range(1, 6):
            change = partial(shifted, name=name, severity=severity)
            yield OodPart(f"{name}/{severity}", test, change)


def load_ood(config: Config, dataset: Dataset) -> dict[str, list[OodPart]]:
    """Open every OOD set, so that a missing one is found before training."""
    data, kind = config.data, kind_of(config)
    reader, exclusions = dataset.reader, dataset.exclusions
    sets = {GENERATED: list(_generated(config, dataset))} if data.shifts else {}
    lists = openood.ood_lists(Path(data.name).expanduser()) if is_openood(data.name) else {}
    for name, path in lists.items():
        listing = openood.read_ood_list(path).limited(0, data.test_limit)
        parts = [OodPart("", cast(Samples, listing.read("test", cast(Pictures, reader))))]
        sets[name] = fresh_parts(parts, name, dataset.seen, exclusions)
    names = [name for name in items(data.ood) if name not in lists]
    if len(dataset.class_names) == 1 and len(dataset.unseen) and UNSEEN not in names:
        names.append(UNSEEN)
    for name in names:
        key, parts = report_name(name, sets), []
        for part in [OodPart("", dataset.unseen)] if name == UNSEEN else open_parts(name, reader):
            if not len(part.samples):
                raise TuringError(f"data.ood: {name} holds no images")
            same_task = {data.name, name} <= ORGAN_SETS and not data.classes
            samples = part.samples.select(limit(len(part.samples), data.test_limit))
            parts.append(OodPart(part.name, samples if same_task else samples.replace(labels=None)))
        sets[key] = fresh_parts(parts, key, dataset.seen, exclusions)
    return {name: list(map(kind.with_truth, parts)) for name, parts in sets.items()}
