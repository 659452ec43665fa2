"""One reading of a folder: which of its folders are wrappers, splits and classes."""

import functools
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from pathlib import Path

from turing_jax.config import items
from turing_jax.data.files import ENDINGS, find_pictures, is_clutter, some, warn_of_unread
from turing_jax.data.listing import Entry, Listing
from turing_jax.data.rules import LATEST, RULES
from turing_jax.errors import TuringError

Parts = tuple[str, ...]  # a picture's path below some folder
Tree = dict[str, list[Parts]]  # each child folder's pictures; under "", the folder's own

# Where several folders could play a role, the earlier word wins.
_WORDS = {
    "train": ("training", "train"),
    "val": ("validation", "valid", "val", "validate", "dev"),
    "test": ("testing", "test", "evaluation", "eval"),
    "unused": ("pred", "predict", "prediction", "unlabeled", "unlabelled", "groundtruth"),
}
_FILLER = "(?:set|split|data|dataset|images?|imgs?|seg)*"
_SETTLE = (
    "set data.layout=classes if they are classes, or name the splits, "
    "as in data.layout=train=FOLDER,test=FOLDER"
)


def composed(name: str) -> str:
    """macOS stores accents decomposed, and other systems composed."""
    return unicodedata.normalize("NFC", name)


@functools.lru_cache(2**16)
def role_of(name: str, loosely: bool = False) -> tuple[str, int]:
    """Return the role that a name suggests, or "", and a rank among such names.

    `Train Set` and `seg_train` always suggest one; `cats_train` and `test_tube` only `loosely`.
    """
    words = [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    for role, stems in _WORDS.items():
        for rank, stem in enumerate(stems):
            if re.fullmatch(_FILLER + stem + _FILLER, re.sub(r"[\W\d_]", "", name.lower())):
                return role, rank + 10 * (name.lower() != stem)
            if loosely and stem in words:
                return role, 20
    return "", 0


def _tree(pictures: list[Parts]) -> Tree:
    tree = defaultdict(list)
    for parts in pictures:
        tree[parts[0] if parts[1:] else ""].append(parts[1:] or parts)
    return dict(tree)


def _subfolders(pictures: list[Parts]) -> set[str]:
    return {composed(parts[0]) for parts in pictures if parts[1:]}


def _unwrapped(pictures: list[Parts], classes: set[str]) -> tuple[Parts, list[Parts]]:
    """Go down through folders that hold nothing but one folder of folders."""
    above: Parts = ()
    while len(tree := _tree(pictures)) == 1:
        ((name, inside),) = tree.items()
        if not name or composed(name) in classes or not _subfolders(inside):
            break
        above, pictures = (*above, name), inside
    return above, pictures


def _named_roles(tree: Tree, layout: str, root: Path) -> dict[str, str]:
    roles = dict(item.partition("=")[::2] for item in items(layout))
    if "train" not in roles or roles.keys() - {"train", "val", "test"}:
        raise TuringError("data.layout must be auto, classes, or like train=A,val=B,test=C")
    if odd := set(roles.values()) - (tree.keys() - {""}):
        raise TuringError(f"data.layout: {root} has no folder of pictures called {min(odd)!r}")
    return roles


def _guessed_roles(tree: Tree, root: Path) -> dict[str, str]:
    """Return the folder of each split; nothing if the folders are classes."""
    inner = {name: _subfolders(pictures) for name, pictures in tree.items() if name}
    # A wrapper inside a split, as in seg_train/seg_train/cat, does not hide its classes.
    held = {name: _subfolders(_unwrapped(tree[name], set())[1]) for name in inner}
    alike = {a for a in inner for b in inner if a != b and len(held[a] & held[b]) > 1}
    found = {name: role_of(name, loosely=name in alike) for name in inner}
    nameless = [name for name in inner if not found[name][0]]
    named = sorted((rank, role, name) for name, (role, rank) in found.items() if role)
    roles: dict[str, str] = {}
    for _, role, name in named:
        # Beside test/, eval/ is the validation set.
        spare = role == "test" and "test" in roles and name.lower().startswith("eval")
        roles.setdefault("val" if spare and all(r != "val" for _, r, _ in named) else role, name)
    roles.pop("unused", None)
    nested = any(inner[name] for name in roles.values())
    if roles and (not nameless or (nested and len(named) > 1)):
        return roles
    same = len({frozenset(each) for each in held.values()}) == 1 and len(alike) > 1
    if "train" in roles and nested and len(nameless) == 1:
        if nameless[0] in alike:
            return roles
        raise TuringError(f"{roles['train']} in {root} could be a split or a class; {_SETTLE}")
    if same or roles.get("train") in alike:
        raise TuringError(
            f"{some(sorted(alike))} in {root} hold the same subfolders, so they look like splits, "
            f"but their roles are unclear; {_SETTLE}"
        )
    return {}


def _class_then_split(tree: Tree) -> bool:
    """Whether the layout is cat/train, cat/test, dog/train and so on."""
    inner = {parts[0] if parts[1:] else "" for pictures in tree.values() for parts in pictures}
    roles = {role_of(name)[0] for name in inner}
    classes = [name for name in tree if not role_of(name)[0]]
    return len(classes) > 1 and {"train"} < roles <= {"train", "val", "test"}


class _Reader:
    def __init__(self, root: Path, version: int = LATEST) -> None:
        self.root, self.loose = root, RULES[version].loose_layouts
        others: list[str] = []
        paths = [
            p for p in find_pictures(root, others) if self.loose or p.lower().endswith(ENDINGS)
        ]
        self.pictures = [Path(os.path.relpath(path, root)).parts for path in paths]
        warn_of_unread(others)
        if not self.pictures:
            raise TuringError(f"{root} holds no pictures")
        names = [os.path.relpath(path, root) for path in others]
        self.remarks = [f"passed over, as no pictures: {some(names)}"] if others else []

    def entry(self, parts: Parts, label: str | None) -> Entry:
        return Entry(str(self.root.joinpath(*parts)), "/".join(parts), label and composed(label))

    def split(self, above: Parts, pictures: list[Parts], classes: set[str]) -> list[Entry]:
        """The first folder below any wrappers is the class."""
        wrappers, pictures = _unwrapped(pictures, classes)
        above, tree = (*above, *wrappers), _tree(pictures)
        folder = self.root.joinpath(*above)
        if wrappers:
            self.remarks.append(f"looked inside {'/'.join(above)}")
        if "" in tree and len(tree) > 1:
            raise TuringError(
                f"{folder / tree[''][0][0]} is in no class folder; move it into one, or away"
            )
        children = (path.name for path in sorted(folder.iterdir()) if path.is_dir())
        if empty := [name for name in children if name not in tree and not is_clutter(name)]:
            message = f"in {folder}, these hold no pictures, and are no classes: {some(empty, 20)}"
            warnings.warn(message, stacklevel=2)
        return [self.entry((*above, *p), p[0] if p[1:] else None) for p in pictures]

    def splits(self, layout: str, classes: set[str]) -> dict[str, list[Entry]]:
        above, pictures = _unwrapped(self.pictures, classes)
        tree = _tree(pictures)
        if layout == "auto":
            roles = {} if classes & tree.keys() else self.guess(tree)
        else:
            roles = {} if layout == "classes" else _named_roles(tree, layout, self.root)
        if not roles:
            entries = self.split((), self.pictures, classes)
            if layout != "auto" or not self.loose or not _class_then_split(tree):
                return {"train": entries}
            found = defaultdict(list)
            for entry in entries:
                found[role_of(entry.name.split("/")[len(above) + 1])[0]].append(entry)
            return dict(found)
        if above:
            self.remarks.append(f"looked inside {'/'.join(above)}")
        self.remarks += [
            f"{name} is the {role} split" for role, name in roles.items() if role != name
        ]
        for name in sorted(tree.keys() - set(roles.values())):
            what = name or some([parts[0] for parts in tree[name]])
            warnings.warn(
                f"{len(tree[name])} pictures in {self.root} are in no split that is used: {what}; "
                "data.layout names the splits",
                stacklevel=2,
            )
        splits = {}
        for role in sorted(roles, key=list(_WORDS).index):
            splits[role] = self.split((*above, roles[role]), tree[roles[role]], classes)
            classes = classes | {str(entry.label) for entry in splits[role]}
        return splits

    def guess(self, tree: Tree) -> dict[str, str]:
        if _class_then_split(tree):
            return {}
        if self.loose:
            return _guessed_roles(tree, self.root)
        exact = [name for name in tree if role_of(name)[0] and role_of(name)[1] < 10]
        return (
            _guessed_roles({name: tree[name] for name in exact}, self.root)
            if any(_subfolders(tree[name]) for name in exact)
            else {}
        )


def read_folder(
    root: Path, layout: str = "auto", classes: set[str] | None = None, version: int = LATEST
) -> Listing:
    """A folder with the name of one of `classes` is never taken for a wrapper or a split."""
    reader = _Reader(root, version)
    return Listing(reader.splits(layout, classes or set()), root, reader.remarks)


def unlabelled_pictures(root: Path) -> Listing:
    """The pictures of the test split if the folder is split, and otherwise all of them."""
    reader = _Reader(root)
    above, pictures = _unwrapped(reader.pictures, set())
    tree = _tree(pictures)
    tests = [name for name in tree if role_of(name)[0] == "test"]
    if tests and (_subfolders(tree[tests[0]]) or all(role_of(name)[0] for name in tree)):
        above, pictures = (*above, tests[0]), tree[tests[0]]
    return Listing({"test": [reader.entry((*above, *parts), None) for parts in pictures]}, root)
