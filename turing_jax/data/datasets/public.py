"""Public data sets in their publishers' own files, which are downloaded against a checksum."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
from filelock import FileLock

from turing_jax.data.arrays import as_pixels, read_array_file, read_numpy
from turing_jax.data.samples import ClassName, Images, Samples, Source
from turing_jax.errors import TuringError, warn
from turing_jax.runtime.storage import data_folder, packaged_table, replacing


@dataclass(frozen=True)
class Published:
    url: str
    checksum: str
    subfolder: str = ""
    unpacks_to: str = ""  # for a tar archive: the folder in it


def fetch(file: Published) -> Path:
    """Return the file, or an archive's folder. What a user has put in place is taken as it is."""
    folder = data_folder() / file.subfolder
    download = folder / Path(urlparse(file.url).path).name
    target = folder / file.unpacks_to if file.unpacks_to else download
    if target.exists():
        return target
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f".{download.name}.lock"):
        if not download.exists():
            _download(file, download)
        if not target.exists():
            _unpack(download, target)
    return target


def _download(file: Published, path: Path) -> None:
    import pooch

    advice = f"download {file.url} yourself and put it at {path}"
    # Zenodo has refused the default agent of `requests`.
    agent = {"User-Agent": f"turing_jax/{metadata.version('turing-jax')}"}
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=20, headers=agent)
    try:
        pooch.retrieve(file.url, file.checksum, path.name, path.parent, downloader=downloader)
    except OSError as error:
        response = getattr(error, "response", None)
        cause = error.strerror or type(error).__name__
        cause = cause if response is None else f"HTTP {response.status_code} {response.reason}"
        raise TuringError(f"could not fetch {path.name} ({cause}); {advice}") from error
    except ValueError as error:
        raise TuringError(
            f"{path.name} arrived with the wrong checksum; try again, or {advice}"
        ) from error


def _unpack(archive: Path, target: Path) -> None:
    """Not pooch's `Untar`, which would leave half a folder behind if it were interrupted."""
    prefix = target.name + "/"
    try:
        with replacing(target) as scratch, tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and prefix in member.name:
                    tar.extract(member.replace(name=Path(member.name).name), scratch, filter="data")
            if not scratch.exists():
                raise tarfile.TarError(f"it has no folder {target.name}")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise TuringError(f"{archive} is damaged ({error}); delete it and run again") from error


_FILES = {row.pop("name"): Published(**row) for row in packaged_table(__package__, "public.csv")}
CORRUPTED = ("cifar10_c", "cifar100_c")
CORRUPTIONS = (
    "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur snow "
    "frost fog brightness contrast elastic_transform pixelate jpeg_compression"
).split()
ORGAN_SETS = {"organamnist", "organcmnist", "organsmnist"}


def _damaged(path: Path) -> TuringError:
    return TuringError(f"{path} is damaged or incomplete; replace it, or delete it to download it")


def _cifar(archive: Published, files: dict[str, list[str]], names: str, label_bytes: int) -> Source:
    """A record is its label bytes, the fine label last, then pixels by channel, row and column."""

    def records(path: Path) -> np.ndarray:
        content = np.fromfile(path, np.uint8)
        if not content.size or content.size % (label_bytes + 3072):
            raise _damaged(path)
        return content.reshape(-1, label_bytes + 3072)

    def read(split: str) -> Samples | None:
        if split not in files:
            return None
        rows = np.concatenate([records(fetch(archive) / name) for name in files[split]])
        pixels = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = rows[:, label_bytes - 1].astype(np.int64)
        return Samples(Images(np.ascontiguousarray(pixels)), labels)

    def class_names() -> list[ClassName]:
        return [*(fetch(archive) / names).read_text(encoding="utf-8").split()]

    return Source(read, class_names)


def _svhn(split: str) -> Samples | None:
    import scipy.io

    if split not in ("train", "test"):
        return None
    path = fetch(_FILES[f"svhn/{split}"])
    try:
        content = scipy.io.loadmat(path)
        pixels, labels = content["X"].transpose(3, 0, 1, 2), content["y"].ravel()
    except (scipy.io.matlab.MatReadError, OSError, ValueError, LookupError, zlib.error) as error:
        raise _damaged(path) from error
    images = Images(as_pixels(np.ascontiguousarray(pixels), str(path)))
    return Samples(images, labels.astype(np.int64) % 10)  # the digit 0 has the label 10


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (gzip.BadGzipFile, EOFError, ValueError, IndexError, zlib.error) as error:
        raise _damaged(path) from error


def _idx(name: str) -> Source:
    def read(split: str) -> Samples | None:
        if split == "val":
            return None
        images = _read_idx(fetch(_FILES[f"{name}/{split}/images"]))
        labels = _read_idx(fetch(_FILES[f"{name}/{split}/labels"]))
        return Samples(Images(images[..., None]), labels.astype(np.int64))

    return Source(read)


def _medmnist(name: str) -> Source:
    return Source(lambda split: read_array_file(fetch(_FILES[name]), split))


def corrupted_parts(name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield memory-mapped blocks for `cifar10_c[:CORRUPTION[:SEVERITY]]`.

    With no corruption named, these are those of the standard fifteen that the folder holds.
    """
    base, corruption, severity, *rest = *name.split(":"), "", ""
    if severity not in ("", *"12345") or any(rest):
        raise TuringError(f"{name} is not {base}:CORRUPTION:SEVERITY, with a severity from 1 to 5")
    folder = fetch(_FILES[base])
    wanted = [corruption] if corruption else CORRUPTIONS
    paths = [path for kind in wanted if (path := folder / f"{kind}.npy").exists()]
    if not paths:
        raise TuringError(f"{folder} has no {wanted[0]}.npy")
    if len(paths) < len(wanted):
        warn(f"{folder} has only {len(paths)} of the 15 corruptions")
    for path in paths:
        pixels = as_pixels(read_numpy(path), str(path))
        if len(pixels) % 5:
            raise _damaged(path)
        for level, block in enumerate(np.split(pixels, 5), 1):
            if severity in ("", str(level)):
                yield f"{path.stem}/{level}", block


SOURCES = {
    "cifar10": _cifar(
        _FILES["cifar10"],
        {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]},
        "batches.meta.txt",
        label_bytes=1,
    ),
    "cifar100": _cifar(
        _FILES["cifar100"],
        {"train": ["train.bin"], "test": ["test.bin"]},
        "fine_label_names.txt",
        2,
    ),
    "svhn": Source(_svhn),
    **{name: _idx(name) for name in ("mnist", "fashion_mnist")},
    **{name: _medmnist(name) for name in _FILES if name.endswith("mnist")},
}
