"""From labels to classes. A class may be spelt in several ways: Cat and cat, or 1 and 1.0."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from turing_jax.data.samples import ClassName, Samples
from turing_jax.errors import TuringError

UNLABELLED, UNKNOWN = -1, -2  # in place of a class's index
Matcher = Callable[[set[str], list[str]], dict[str, str]]  # gives the labels' classes, where known

GOOD = "good"  # the one class of pictures that have no other name
AS_THEY_ARE = "data.layout=classes takes names as they are"

# In place of a class's name, for a review's decisions `other` and `discard`.
NONE_OF_THESE, DISCARDED = "(none of these)", "(discarded)"

DEFECTIVE = "defective"
_WORDS_FOR_GOOD = (GOOD, "ok", "normal")
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,18})(?:,00?|\.0+(?:[eE]\+00)?)?")


def composed(name: str) -> str:
    """macOS stores accents decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """The same for all spellings of a name."""
    name = " ".join(composed(name).split()).casefold()
    return str(int(number[1])) if (number := _WHOLE_NUMBER.fullmatch(name)) else name


def among(labels: Iterable[str], classes: Collection[str]) -> dict[str, str]:
    """For each label that spells just one of the classes, that class."""
    classes, counts = set(classes), Counter(map(folded, classes))
    by_fold = {folded(name): name for name in classes if counts[folded(name)] == 1}
    found = {label: label if label in classes else by_fold.get(folded(label)) for label in labels}
    return {label: name for label, name in found.items() if name is not None}


def of_a_classifier(labels: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """For each label, the published class that it names: in full, by a synonym, or by number.

    As many labels as classes are taken in sorted order, as torchvision numbers folders, if they
    are WordNet's ids or the classes have no names.
    """
    labels = sorted(set(labels))
    synonyms = [(folded(word), name) for name in classes for word in name.split(", ")]
    times = Counter(word for word, _ in synonyms)
    known = {str(number): name for number, name in enumerate(classes)}
    known |= {word: name for word, name in synonyms if times[word] == 1}
    words = {label: folded(label.replace("_", " ")) for label in labels}
    found = {label: known[word] for label, word in words.items() if word in known}
    found |= among(labels, classes)
    ids, nameless = all(re.fullmatch(r"n\d{8}", each) for each in labels), classes[0] == "0"
    if not found and len(labels) == len(classes) and (ids or nameless):
        return dict(zip(labels, classes, strict=True))
    return found


def is_good(name: str) -> bool:
    return folded(name) in _WORDS_FOR_GOOD


def good_among(labels: Iterable[str], only_class: str) -> dict[str, str]:
    """Where no label spells the one class of a model, a word for good stands for it."""
    labels = set(labels)
    words = {label: only_class for label in labels if is_good(label)}
    return among(labels, [only_class]) or words


def by_product(samples: Samples, products: Collection[str], lots: bool = False) -> Samples:
    """Where a label names a product, the next folder says `good` or the kind of defect.

    With `lots`, a product's folders are all good, unless one of them is called so or `defective`.
    """
    if not products or samples.labels is None:
        return samples
    labels = list(map(str, samples.labels.tolist()))
    folders = [""] * len(labels) if samples.folders is None else samples.folders.tolist()
    known, kinds = among(labels, products), [path.partition("/")[0] for path in folders]
    sorted_out = {
        a for a, b in zip(labels, kinds, strict=True) if is_good(b) or folded(b) == DEFECTIVE
    }

    def meaning(label: str, kind: str) -> str:
        if label not in known:
            return GOOD if is_good(label) else label
        return GOOD if not kind or is_good(kind) or (lots and label not in sorted_out) else kind

    return samples.replace(
        labels=np.array(list(map(meaning, labels, kinds))),
        products=np.array([known.get(label, "") for label in labels], str),
    )


def spelt_any_way(labels: Iterable[str], classes: list[str]) -> dict[str, str]:
    return among(labels, classes) if len(classes) > 1 else good_among(labels, classes[0])


def spelt_exactly(labels: Iterable[str], classes: list[str]) -> dict[str, str]:
    return {label: label for label in set(labels).intersection(classes)}


def class_indices(
    labels: Iterable[object], classes: Iterable[object], match: Matcher
) -> np.ndarray:
    """The place of each label's class among `classes`, or UNKNOWN."""
    given, names = list(map(str, labels)), list(map(str, classes))
    places = {name: at for at, name in enumerate(names)}
    index = {label: places[name] for label, name in match(set(given), names).items()}
    return np.array([index.get(label, UNKNOWN) for label in given], np.int64)


def one_spelling(splits: Iterable[Iterable[str]], classes: Collection[str]) -> dict[str, str]:
    """For each label: a model's spelling of it, or else the commonest in the first split."""
    counts = [Counter(labels) for labels in splits]
    chosen, first = among(set().union(*counts), classes), dict[str, str]()
    numbers = all(_WHOLE_NUMBER.fullmatch(label) for each in counts for label in each)
    for each in counts:
        here: dict[str, str] = {}
        for label in sorted(each, key=lambda name: (name != name.strip(), -each[name], name)):
            other = here.setdefault(folded(label), label)
            if len(label) == len(other) == 1 and other != label and label not in classes:
                raise TuringError(
                    f"the classes {other!r} and {label!r} differ only in case, and may be one or "
                    f"two; spell them alike, or keep them apart: {AS_THEY_ARE}"
                )
            name = re.split("[.,]", label)[0] if numbers else label.strip()
            chosen.setdefault(label, first.setdefault(folded(label), name))
    return chosen


def holds_several(label: str, labels: Collection[str]) -> bool:
    """As `cat|dog` or a list does; and `cat dog`, if both are among the folded `labels`."""
    if "|" in label or re.fullmatch(r"\[.*,.*\]|\{.*\}", label):
        return True
    if _WHOLE_NUMBER.fullmatch(label):
        return False
    parts = re.split("[;,]" if re.search("[;,]", label) else " ", label)
    return len(parts) > 1 and all(folded(part) in labels for part in parts)


def natural_order(name: ClassName) -> list[ClassName]:
    pieces = re.split("([0-9]+)", name) if isinstance(name, str) else [name]
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
