"""The folder of `--keep`: doubtful pictures, as they were sent, each once."""

import hashlib
import os
import re
import threading
from pathlib import Path, PureWindowsPath

from turing_jax.data.images.decode import FileBytes, container_of, open_file, open_with_pillow
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import exclusive, replacing, scratch_folder

_DIGITS, _LONGEST_STEM = 16, 40
_ENDINGS = {"DICOM": "dcm", "HEIF": "heic", "JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


def _name_for(file: FileBytes, checksum: str) -> str:
    """The ending is the content's, and of the client's name only letters and digits stay."""
    with open_file(file) as opened:
        kind = container_of(opened) or open_with_pillow(opened).format
    stem = re.sub(r"[^\w-]+", "_", PureWindowsPath(file.filename).stem)[:_LONGEST_STEM]
    return f"{checksum}{'-' * bool(stem)}{stem}.{_ENDINGS.get(kind, kind.lower())}"


class Inbox:
    """When it is full it takes no more, and deletes nothing."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        self.size, self.missed, self._fault, self._lock = 0, 0, "", threading.Lock()
        self._sizes: dict[str, int] = {}
        try:
            with scratch_folder(folder):
                self._count()
        except OSError as error:
            raise TuringError(f"cannot keep pictures in {folder}: {error.strerror}") from error

    def _count(self) -> None:
        """Before each write, since people move pictures away, and other servers add some."""
        with os.scandir(self.folder) as entries:
            files = (each for each in entries if each.name[0] != "." and each.is_file())
            self._sizes = {f.name: self._sizes.get(f.name) or f.stat().st_size for f in files}
        if (size := sum(self._sizes.values())) < self.size:
            self._fault = ""  # so that it is said again, when it next fills up
        self.size = size

    def _write(self, file: FileBytes, checksum: str) -> None:
        self._count()
        if any(name.startswith(checksum) for name in self._sizes):
            return
        if self.size + len(file.content) > self.most_bytes:
            raise OSError(f"it is full, at --keep-mb={self.most_bytes / 1e6:g}")
        with replacing(self.folder / _name_for(file, checksum)) as scratch:
            scratch.write_bytes(file.content)
        self.size += len(file.content)

    def keep(self, file: FileBytes) -> None:
        """A picture that cannot be kept still gets its answer."""
        checksum = hashlib.sha256(file.content).hexdigest()[:_DIGITS]
        with self._lock:
            try:
                with exclusive(self.folder):
                    self._write(file, checksum)
            except OSError as error:
                self.missed += 1
                if (fault := error.strerror or str(error)) != self._fault:
                    note(f"warning: pictures are not being kept in {self.folder}: {fault}")
                self._fault = fault
