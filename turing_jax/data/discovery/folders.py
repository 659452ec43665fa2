"""One reading of a folder: which of its folders are wrappers, splits and classes."""

import os
from collections import defaultdict
from itertools import permutations
from pathlib import Path

from turing_jax.config import items
from turing_jax.data.classes import GOOD, composed, folded, good_among
from turing_jax.data.discovery import files
from turing_jax.data.discovery.manifest import Entry, Hints, Listing
from turing_jax.data.discovery.masks import PathParts, masks_among
from turing_jax.errors import TuringError, some, warn

Tree = dict[str, list[PathParts]]  # each child folder's pictures; under "", the folder's own

_SETTLE = (
    "set data.layout=classes if they are classes, or name the splits, "
    "as in data.layout=train=FOLDER,test=FOLDER"
)


class UnclearLayout(TuringError):
    """Which pictures are of which class, or split."""


def _tree(pictures: list[PathParts]) -> Tree:
    tree = defaultdict(list)
    for parts in pictures:
        tree[parts[0] if parts[1:] else ""].append(parts[1:] or parts)
    return dict(tree)


def subfolders(pictures: list[PathParts]) -> set[str]:
    return {composed(parts[0]) for parts in pictures if parts[1:]}


def _unwrapped(pictures: list[PathParts], classes: set[str]) -> tuple[PathParts, list[PathParts]]:
    """Go down through folders that hold nothing but one folder of folders."""
    above: PathParts = ()
    while len(tree := _tree(pictures)) == 1:
        ((name, inside),) = tree.items()
        if not name or composed(name) in classes or not subfolders(inside):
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


def _folder_of_each_role(suggestions: dict[str, files.Suggestion]) -> dict[str, str]:
    roles: dict[str, str] = {}
    has_val = any(each.role == "val" for each in suggestions.values())
    for name in sorted(suggestions, key=lambda name: (suggestions[name], name)):
        role = suggestions[name].role
        if role == "test" and role in roles and name.lower().startswith("eval") and not has_val:
            role = "val"  # beside test/, eval/ is the validation set
        roles.setdefault(role, name)
    roles.pop("unused", None)
    return roles


def guessed_roles(tree: Tree, root: Path, inspects: bool = False) -> dict[str, str]:
    """Return the folder of each split; nothing if the folders are classes."""
    # A wrapper inside a split, as in seg_train/seg_train/cat, does not hide its classes.
    classes_in = {name: subfolders(_unwrapped(tree[name], set())[1]) for name in tree if name}
    # Splits repeat each other's classes, so folders that do are held to a looser test of the name.
    alike = {a for a, b in permutations(classes_in, 2) if len(classes_in[a] & classes_in[b]) > 1}
    suggestions = {
        name: each for name in classes_in if (each := files.suggested_by(name, name in alike))
    }
    others = [name for name in classes_in if name not in suggestions]
    roles = _folder_of_each_role(suggestions)
    splits_hold_classes = any(subfolders(tree[name]) for name in roles.values())
    if roles and (not others or (splits_hold_classes and len(suggestions) > 1)):
        return roles
    if "train" in roles and splits_hold_classes and len(others) == 1:
        if others[0] in alike:
            return roles
        raise UnclearLayout(f"{roles['train']} in {root} could be a split or a class; {_SETTLE}")
    all_alike = len(alike) > 1 and len(set(map(frozenset, classes_in.values()))) == 1
    if (all_alike and not inspects) or roles.get("train") in alike:
        raise UnclearLayout(
            f"{some(sorted(alike))} in {root} hold the same subfolders, so they look like splits, "
            f"but their roles are unclear; {_SETTLE}"
        )
    return {}


def class_then_split(tree: Tree) -> bool:
    """Whether the layout is cat/train, cat/test, dog/train and so on."""
    inner = {parts[0] if parts[1:] else "" for pictures in tree.values() for parts in pictures}
    roles = {files.role_of(name) for name in inner}
    classes = [name for name in tree if not files.role_of(name)]
    return len(classes) > 1 and {"train"} < roles <= {"train", "val", "test"}


def _check_one_product(tree: Tree, folder: Path) -> None:
    """MVTec's download has a folder for each product, whose test pictures are no class's."""
    products = defaultdict(list)
    for name, pictures in tree.items():
        kinds = {files.role_of(split): subfolders(each) for split, each in _tree(pictures).items()}
        good, tested = kinds.get("train", set()), kinds.get("test", set())
        if len(good) == 1 and tested - good:
            products[min(good)].append(name)
    for names in products.values():
        if len(names) > 1:
            raise TuringError(
                f"{some(names)} each hold good pictures and test defects of their own; add "
                f"--config=inspect for a model of them all, or give one, as {folder / names[0]}"
            )


class Folder:
    """Its `pictures` are all that lie below it, but for masks."""

    def __init__(self, root: Path, all_classes: bool = False) -> None:
        """With `all_classes`, no folder directly in it is passed over as a whole."""
        self.root, others = root, list[str]()
        paths = files.find_pictures(root, others)
        found = [Path(os.path.relpath(path, root)).parts for path in paths]
        files.warn_of_unread(others)
        if not found:
            raise files.no_pictures(root, others)
        self.masks, self.others = masks_among(root, found), list(map(Path, others))
        if all_classes:
            with_others = {parts[0] for parts in found if parts not in self.masks}
            self.masks = {parts for parts in self.masks if parts[0] in with_others or not parts[1:]}
        self.pictures = [parts for parts in found if parts not in self.masks]
        names = ["/".join(parts) for parts in sorted(self.masks)]
        self.remarks = [f"passed over, as masks: {some(names, 3)}"] if names else []

    def top(self, classes: set[str]) -> tuple[PathParts, Tree]:
        """The wrappers, and what is inside them."""
        above, pictures = _unwrapped(self.pictures, classes)
        return above, _tree(pictures)

    def entry(self, parts: PathParts, label: str | None) -> Entry:
        return Entry(str(self.root.joinpath(*parts)), "/".join(parts), label and composed(label))

    def _by_class(
        self, above: PathParts, pictures: list[PathParts], classes: set[str]
    ) -> list[Entry]:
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
        known = tree.keys() | {name for parts in self.masks for name in parts[:-1]}
        if empty := [name for name in children if name not in known and not files.is_clutter(name)]:
            warn(f"in {folder}, these hold no pictures, and are no classes: {some(empty, 20)}")
        return [self.entry((*above, *p), p[0] if p[1:] else None) for p in pictures]

    def by_roles(self, roles: dict[str, str], classes: set[str]) -> dict[str, list[Entry]]:
        """`roles` names the folder of each split. With none, the folders are classes."""
        if not roles:
            return {"train": self._by_class((), self.pictures, classes)}
        above, tree = self.top(classes)
        if above:
            self.remarks.append(f"looked inside {'/'.join(above)}")
        self.remarks += [
            f"{name} is the {role} split" for role, name in roles.items() if role != name
        ]
        for name in sorted(tree.keys() - set(roles.values())):
            what = name or some([parts[0] for parts in tree[name]])
            warn(
                f"{len(tree[name])} pictures in {self.root} are in no split that is used: {what}; "
                "data.layout names the splits"
            )
        splits = {}
        for role in sorted(roles, key=files.SPLITS.index):
            splits[role] = self._by_class((*above, roles[role]), tree[roles[role]], classes)
            classes = classes | {str(entry.label) for entry in splits[role]}
        return splits

    def splits(
        self, layout: str, classes: set[str], inspects: bool = False
    ) -> dict[str, list[Entry]]:
        above, tree = self.top(classes)
        if layout != "auto":
            roles = {} if layout == "classes" else _named_roles(tree, layout, self.root)
            return self.by_roles(roles, classes)
        if class_then_split(tree):
            found = defaultdict(list)
            for entry in self._by_class((), self.pictures, classes):
                found[files.role_of(entry.name.split("/")[len(above) + 1])].append(entry)
            return dict(found)
        has_known_classes = classes & tree.keys()
        roles = {} if has_known_classes else guessed_roles(tree, self.root, inspects)
        return self.by_roles(roles, classes)


def read_folder(root: Path, hints: Hints) -> Listing:
    folder, classes = Folder(root, hints.layout == "classes"), set(hints.classes)
    if hints.layout == "auto" and not hints.inspects:
        above, tree = folder.top(classes)
        _check_one_product(tree, root.joinpath(*above))
    splits = folder.splits(hints.layout, classes, hints.inspects)
    return Listing(splits, root, folder.remarks, folder.others)


def unlabelled_pictures(root: Path) -> Listing:
    """The pictures of the test split if the folder is split, and otherwise all of them."""
    folder = Folder(root)
    (above, tree), pictures = folder.top(set()), folder.pictures
    tests = [name for name in tree if files.role_of(name) == "test"]
    if tests and (subfolders(tree[tests[0]]) or all(files.role_of(name) for name in tree)):
        pictures = [(*above, tests[0], *parts) for parts in tree[tests[0]]]
    entries = [folder.entry(parts, None) for parts in pictures]
    return Listing({"test": entries}, root).frame_by_frame()


def is_mvtec(folder: Path) -> bool:
    """Whether its training split has one class, with a word for good as its name."""
    trains = [each for each in folder.glob("*/") if folded(each.name) == "train"]
    classes = [each.name for train in trains for each in train.glob("[!._]*/")]
    return len(classes) == 1 and bool(good_among(classes, GOOD))
