"""Data sets by name, and the way from any source's name to its reader."""

from pathlib import Path

from turing_jax.data.arrays import read_array_file
from turing_jax.data.datasets import builtin, openood
from turing_jax.data.datasets.public import CORRUPTED, SOURCES
from turing_jax.data.datasets.tfds import tfds_source
from turing_jax.data.discovery.files import TABLE_ENDINGS, find_pictures
from turing_jax.data.discovery.listing import read_listing
from turing_jax.data.discovery.manifest import Hints, Listing
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.samples import Source
from turing_jax.errors import TuringError, suggestion

NAMED = builtin.SOURCES | SOURCES
_PUBLIC = "public:"
NAMED |= {_PUBLIC + name: source for name, source in NAMED.items()}


def is_folder(name: str) -> bool:
    return name not in NAMED and Path(name).expanduser().is_dir()


def is_listed(name: str) -> bool:
    """Whether this is a folder of pictures, or a table that names some."""
    return is_folder(name) or Path(name).suffix.lower() in TABLE_ENDINGS


def is_openood(name: str) -> bool:
    return bool(name) and is_folder(name) and openood.has_lists(Path(name).expanduser())


def is_published(name: str) -> bool:
    """Such a set is taken as it is, with no search for near-copies."""
    if is_openood(name):
        return bool(openood.groups_of(Path(name).expanduser()))
    return name in NAMED or name.split(":")[0] in ("tfds", *CORRUPTED)


def open_listing(name: str, hints: Hints, survey: bool = False) -> Listing:
    """A `survey` is for training. Made here, it spares the files one opening."""
    if is_openood(name):
        return openood.read_lists(Path(name).expanduser())
    return read_listing(Path(name).expanduser(), hints, survey)


def open_source(name: str, resizing: Preprocessing | None = None) -> Source:
    """Open any source that is not listed."""
    path = Path(name).expanduser()
    if name in NAMED:
        if path.is_dir() and any(find_pictures(path, faults={})):
            raise TuringError(
                f"{name} is both a public data set and a folder here; write ./{name} for the "
                f"folder, or {_PUBLIC}{name} for the data set"
            )
        return NAMED[name]
    if name.startswith("tfds:"):
        return tfds_source(name.removeprefix("tfds:"), resizing)
    if name.split(":")[0] in CORRUPTED:
        raise TuringError(f"{name} has only test images; name it in data.ood")
    if path.suffix.lower() in (".npz", ".npy") and path.is_file():
        return Source(lambda split: read_array_file(path, split))
    hint = suggestion(name, [*NAMED, *CORRUPTED])
    raise TuringError(f"{name} is no known data set, .npz, .npy or .csv file, or folder{hint}")
