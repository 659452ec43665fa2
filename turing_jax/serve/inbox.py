"""The folder of `--keep`: the doubtful pictures, and a random sample of all, as they were sent."""

import hashlib
import os
import re
import threading
from pathlib import Path, PureWindowsPath

from turing_jax.data.discovery.reviews import SAMPLE_FOLDER
from turing_jax.data.images.decode import FileBytes, container_of, open_file, open_with_pillow
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import exclusive, replacing, scratch_folder

_DIGITS, _LONGEST_STEM = 16, 40
_LISTED_PER_PICTURE = 1000  # files, on average; so a large folder is not listed for every picture
_ENDINGS = {"DICOM": "dcm", "HEIF": "heic", "JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


def _name_for(file: FileBytes, checksum: str) -> str:
    """The ending is the content's, and of the client's name only letters and digits stay."""
    with open_file(file) as opened:
        kind = container_of(opened) or open_with_pillow(opened).format
    stem = re.sub(r"[^\w-]+", "_", PureWindowsPath(file.filename).stem)[:_LONGEST_STEM]
    return f"{checksum}{'-' * bool(stem)}{stem}.{_ENDINGS.get(kind, kind.lower())}"


class Inbox:
    """When it is full it takes no more, and deletes nothing."""

    def __init__(self, folder: Path, most_bytes: int, sample_share: float = 0) -> None:
        self.folder, self.most_bytes, self.sample_share = folder, most_bytes, sample_share
        self.sample = folder / SAMPLE_FOLDER
        self.size, self.missed, self._fault, self._lock = 0, 0, "", threading.Lock()
        self._sizes: dict[str, int] = {}
        self._sample_is_full = False
        try:
            with scratch_folder(folder):
                self._count()
        except OSError as error:
            raise TuringError(f"cannot keep pictures in {folder}: {error.strerror}") from error

    def _count(self) -> None:
        """People move pictures away, and other servers add some."""
        folders = filter(os.path.isdir, (self.folder, self.sample))
        files = (
            f for each in folders for f in os.scandir(each) if f.name[0] != "." and f.is_file()
        )
        self._sizes = {f.path: self._sizes.get(f.path) or f.stat().st_size for f in files}
        if (size := sum(self._sizes.values())) < self.size:
            self._fault, self._sample_is_full = "", False  # room was made
        self.size, self._until_a_count = size, len(self._sizes) // _LISTED_PER_PICTURE
        self._kept = {path[: path.rfind(os.sep) + 1 + _DIGITS] for path in self._sizes}

    def _write(self, file: FileBytes, checksum: str, folder: Path) -> None:
        self._until_a_count -= 1
        if self._until_a_count < 0:
            self._count()
        if (start := os.path.join(folder, checksum)) in self._kept:
            return
        full = self.size + len(file.content) > self.most_bytes
        if folder == self.sample:
            # Were it to go on with those that fit, it would favour small ones.
            self._sample_is_full = full = full or self._sample_is_full
        if full:
            raise OSError(f"it is full, at --keep-mb={self.most_bytes / 1e6:g}")
        with replacing(folder / _name_for(file, checksum)) as scratch:
            scratch.write_bytes(file.content)
        self.size += len(file.content)
        self._kept.add(start)

    def offer(self, file: FileBytes, doubtful: bool) -> None:
        """Its content draws its lot, so a picture that is sent twice has one chance."""
        checksum = hashlib.sha256(file.content).hexdigest()[:_DIGITS]
        drawn = int(checksum, 16) < self.sample_share * 16**_DIGITS
        for folder in [self.sample] * drawn + [self.folder] * doubtful:
            with self._lock:
                self._keep(file, checksum, folder)

    def _keep(self, file: FileBytes, checksum: str, folder: Path) -> None:
        """A picture that cannot be kept still gets its answer."""
        try:
            with exclusive(self.folder):
                self._write(file, checksum, folder)
        except OSError as error:
            self.missed += 1
            if (fault := error.strerror or str(error)) != self._fault:
                note(f"warning: pictures are not being kept in {self.folder}: {fault}")
            self._fault = fault
