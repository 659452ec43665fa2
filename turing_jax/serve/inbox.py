"""The folder of `--keep`: doubtful pictures, as they were sent, each once."""

import hashlib
import re
import threading
import time
from pathlib import Path, PureWindowsPath

from turing_jax.data.images.decode import FileBytes, container_of, open_file, open_with_pillow
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import replacing, scratch_folder

_DIGITS, _LONGEST_STEM, _SECONDS_BETWEEN_COUNTS = 16, 40, 10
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
        self.missed, self._fault, self._lock = 0, "", threading.Lock()
        try:
            with scratch_folder(folder):
                self._count()
        except OSError as error:
            raise TuringError(f"cannot keep pictures in {folder}: {error.strerror}") from error

    def _count(self) -> None:
        """Again now and then, since people move pictures away."""
        files = [path for path in self.folder.glob("[!.]*") if path.is_file()]
        self.size = sum(path.stat().st_size for path in files)
        self._held, self._counted = {path.name[:_DIGITS] for path in files}, time.monotonic()

    def _write(self, file: FileBytes, checksum: str) -> None:
        if time.monotonic() - self._counted >= _SECONDS_BETWEEN_COUNTS:
            self._count()
        if checksum in self._held:
            return
        if self.size + len(file.content) > self.most_bytes:
            raise OSError(f"it is full, at --keep-mb={self.most_bytes / 1e6:g}")
        with replacing(self.folder / _name_for(file, checksum)) as scratch:
            scratch.write_bytes(file.content)
        self._held.add(checksum)
        self.size += len(file.content)

    def keep(self, file: FileBytes) -> None:
        """A picture that cannot be kept still gets its answer."""
        checksum = hashlib.sha256(file.content).hexdigest()[:_DIGITS]
        with self._lock:
            try:
                self._write(file, checksum)
            except OSError as error:
                self.missed += 1
                if (fault := error.strerror or str(error)) != self._fault:
                    note(f"warning: pictures are not being kept in {self.folder}: {fault}")
                self._fault = fault
