"""One reading of a folder: which of its folders are wrappers, splits and classes."""

import os
import warnings
from collections import defaultdict
from pathlib import Path

from turing_jax.config import items
from turing_jax.data.files import ENDINGS, find_pictures, is_clutter, some, warn_of_unread
from turing_jax.data.formats import container_of, open_file
from turing_jax.data.listing import Entry, Hints, Listing
from turing_jax.data.masks import Parts, masks_among
from turing_jax.data.roles import SPLITS, role_of
from turing_jax.data.rules import LATEST, RULES
from turing_jax.data.spellings import composed
from turing_jax.errors import TuringError

Tree = dict[str, list[Parts]]  # each child folder's pictures; under "", the folder's own

_SETTLE = (
    "set data.layout=classes if they are classes, or name the splits, "
    "as in data.layout=train=FOLDER,test=FOLDER"
)


class UnclearLayout(TuringError):
    """Which pictures are of which class, or split."""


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
        raise UnclearLayout(f"{roles['train']} in {root} could be a split or a class; {_SETTLE}")
    if same or roles.get("train") in alike:
        raise UnclearLayout(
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


def _check_one_product(tree: Tree, folder: Path) -> None:
    """MVTec's download has a folder for each product, whose test pictures are no class's."""
    products = defaultdict(list)
    for name, pictures in tree.items():
        kinds = {role_of(split)[0]: _subfolders(each) for split, each in _tree(pictures).items()}
        good, tested = kinds.get("train", set()), kinds.get("test", set())
        if len(good) == 1 and tested - good:
            products[min(good)].append(name)
    for names in products.values():
        if len(names) > 1:
            raise TuringError(
                f"{some(names)} each hold good pictures and test defects of their own, and need "
                f"a model each; give one of them, such as {folder / names[0]}"
            )


def _is_unnamed_dicom(path: str) -> bool:
    if path.lower().endswith(ENDINGS):
        return False
    with open_file(path) as file:
        return container_of(file) == "DICOM"


class _Reader:
    def __init__(self, root: Path, version: int = LATEST) -> None:
        self.root, self.rules = root, RULES[version]
        self.loose, others = self.rules.loose_layouts, list[str]()
        paths = [
            path
            for path in find_pictures(root, others)
            if self.loose or path.lower().endswith(ENDINGS)
            if self.rules.exported_sets or not _is_unnamed_dicom(path)
        ]
        found = [Path(os.path.relpath(path, root)).parts for path in paths]
        warn_of_unread(others)
        if not found:
            raise TuringError(f"{root} holds no pictures")
        masks = masks_among(root, found) if self.rules.exported_sets else set()
        self.pictures = [parts for parts in found if parts not in masks]
        self.of_masks = {name for parts in masks for name in parts[:-1]}
        names = ["/".join(parts) for parts in sorted(masks)]
        self.remarks = [f"passed over, as masks: {some(names, 3)}"] if masks else []
        self.others = list(map(Path, others))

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
            raise UnclearLayout(
                f"{folder / tree[''][0][0]} is in no class folder; move it into one, or away"
            )
        children = (path.name for path in sorted(folder.iterdir()) if path.is_dir())
        known = tree.keys() | self.of_masks
        if empty := [name for name in children if name not in known and not is_clutter(name)]:
            message = f"in {folder}, these hold no pictures, and are no classes: {some(empty, 20)}"
            warnings.warn(message, stacklevel=2)
        return [self.entry((*above, *p), p[0] if p[1:] else None) for p in pictures]

    def splits(self, layout: str, classes: set[str]) -> dict[str, list[Entry]]:
        above, pictures = _unwrapped(self.pictures, classes)
        tree = _tree(pictures)
        if layout == "auto":
            if self.rules.exported_sets:
                _check_one_product(tree, self.root.joinpath(*above))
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
        for role in sorted(roles, key=SPLITS.index):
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


def read_folder(root: Path, hints: Hints) -> Listing:
    reader = _Reader(root, hints.version)
    splits = reader.splits(hints.layout, set(hints.classes))
    return Listing(splits, root, reader.remarks, reader.others)


def unlabelled_pictures(root: Path) -> Listing:
    """The pictures of the test split if the folder is split, and otherwise all of them."""
    reader = _Reader(root)
    above, pictures = _unwrapped(reader.pictures, set())
    tree = _tree(pictures)
    tests = [name for name in tree if role_of(name)[0] == "test"]
    if tests and (_subfolders(tree[tests[0]]) or all(role_of(name)[0] for name in tree)):
        above, pictures = (*above, tests[0]), tree[tests[0]]
    entries = [reader.entry((*above, *parts), None) for parts in pictures]
    return Listing({"test": entries}, root).frame_by_frame()
