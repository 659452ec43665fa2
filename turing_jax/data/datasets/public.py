"""Public data sets in their publishers' own files, which are downloaded against a checksum."""

import gzip
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pooch
from filelock import FileLock

from turing_jax.data.arrays import as_pixels, read_array_file, read_numpy
from turing_jax.data.samples import ClassName, Images, Samples, Source
from turing_jax.errors import TuringError
from turing_jax.runtime.storage import data_folder, replacing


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


_CIFAR10 = Published(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    unpacks_to="cifar-10-batches-bin",
)
_CIFAR100 = Published(
    "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    unpacks_to="cifar-100-binary",
)
CORRUPTED = {
    "cifar10_c": Published(
        "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
        "md5:56bf5dcef84df0e2308c6dcbcbbd8499",
        unpacks_to="CIFAR-10-C",
    ),
    "cifar100_c": Published(
        "https://zenodo.org/record/3555552/files/CIFAR-100-C.tar",
        "md5:11f0ed0f1191edbf9fa23466ae6021d3",
        unpacks_to="CIFAR-100-C",
    ),
}
CORRUPTIONS = (
    "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur snow "
    "frost fog brightness contrast elastic_transform pixelate jpeg_compression"
).split()
_SVHN_SHA256 = {
    "train": "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
    "test": "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
}
_IDX_HOSTS = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist",
    "fashion_mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
}
_IDX_SHA256 = {  # images, then labels
    ("mnist", "train"): (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    ("mnist", "test"): (
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    ("fashion_mnist", "train"): (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    ),
    ("fashion_mnist", "test"): (
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
}
_MEDMNIST_MD5 = {
    "organamnist": "68e3f8846a6bd62f0c9bf841c0d9eacc",
    "organcmnist": "b9ceb9546e10131b32923c5bbeaea2b1",
    "organsmnist": "9ab87b696fb54e2a387ebe992d6ed5f1",
    "pathmnist": "a8b06965200029087d5bd730944a56c1",
    "dermamnist": "0744692d530f8e62ec473284d019b0c7",
    "octmnist": "c68d92d5b585d8d81f7112f81e2d0842",
    "pneumoniamnist": "28209eda62fecd6e6a2d98b1501bb15f",
    "retinamnist": "bd4c0672f1bba3e3a89f0e4e876791e4",
    "breastmnist": "750601b1f35ba3300ea97c75c52ff8f6",
    "bloodmnist": "7053d0359d879ad8a5505303e11de1dc",
    "tissuemnist": "ebe78ee8b05294063de985d821c1c34b",
}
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
        return Samples(
            Images(np.ascontiguousarray(pixels)), rows[:, label_bytes - 1].astype(np.int64)
        )

    def class_names() -> list[ClassName]:
        return [*(fetch(archive) / names).read_text(encoding="utf-8").split()]

    return Source(read, class_names)


def _svhn(split: str) -> Samples | None:
    import scipy.io

    if split not in _SVHN_SHA256:
        return None
    url = f"http://ufldl.stanford.edu/housenumbers/{split}_32x32.mat"
    path = fetch(Published(url, f"sha256:{_SVHN_SHA256[split]}"))
    try:
        content = scipy.io.loadmat(path)
        pixels, labels = content["X"].transpose(3, 0, 1, 2), content["y"].ravel()
    except (scipy.io.matlab.MatReadError, OSError, ValueError, LookupError, zlib.error) as error:
        raise _damaged(path) from error
    # The digit 0 has the label 10.
    return Samples(
        Images(as_pixels(np.ascontiguousarray(pixels), str(path))), labels.astype(np.int64) % 10
    )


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
        stem = f"{_IDX_HOSTS[name]}/{'t10k' if split == 'test' else split}"
        images, labels = (
            _read_idx(fetch(Published(f"{stem}-{kind}-ubyte.gz", f"sha256:{checksum}", name)))
            for kind, checksum in zip(
                ("images-idx3", "labels-idx1"), _IDX_SHA256[name, split], strict=True
            )
        )
        return Samples(Images(images[..., None]), labels.astype(np.int64))

    return Source(read)


def _medmnist(name: str) -> Source:
    url = f"https://zenodo.org/records/10519652/files/{name}.npz?download=1"
    file = Published(url, f"md5:{_MEDMNIST_MD5[name]}")
    return Source(lambda split: read_array_file(fetch(file), split))


def corrupted_parts(name: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield memory-mapped blocks for `cifar10_c[:CORRUPTION[:SEVERITY]]`.

    With no corruption named, these are those of the standard fifteen that the folder holds.
    """
    base, corruption, severity, *rest = *name.split(":"), "", ""
    if severity not in ("", *"12345") or any(rest):
        raise TuringError(f"{name} is not {base}:CORRUPTION:SEVERITY, with a severity from 1 to 5")
    folder = fetch(CORRUPTED[base])
    wanted = [corruption] if corruption else CORRUPTIONS
    paths = [path for kind in wanted if (path := folder / f"{kind}.npy").exists()]
    if not paths:
        raise TuringError(f"{folder} has no {wanted[0]}.npy")
    if len(paths) < len(wanted):
        warnings.warn(f"{folder} has only {len(paths)} of the 15 corruptions", stacklevel=2)
    for path in paths:
        pixels = as_pixels(read_numpy(path), str(path))
        if len(pixels) % 5:
            raise _damaged(path)
        for level, block in enumerate(np.split(pixels, 5), 1):
            if severity in ("", str(level)):
                yield f"{path.stem}/{level}", block


SOURCES = {
    "cifar10": _cifar(
        _CIFAR10,
        {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]},
        "batches.meta.txt",
        label_bytes=1,
    ),
    "cifar100": _cifar(
        _CIFAR100, {"train": ["train.bin"], "test": ["test.bin"]}, "fine_label_names.txt", 2
    ),
    "svhn": Source(_svhn),
    **{name: _idx(name) for name in _IDX_HOSTS},
    **{name: _medmnist(name) for name in _MEDMNIST_MD5},
}
