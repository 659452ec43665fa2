"""Where a result may be written: never onto an input, a model, or a file that is not ours."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from turing_jax.errors import TuringError
from turing_jax.runtime.storage import flush, read_json, scratch_folder, sha256, write_json

_WRITTEN = ".turing-written.json"  # the checksums of what we wrote in a folder of results
_MARK_WITHIN = 200  # bytes
_OF_A_MODEL = ("model.json", "weights.safetensors")
_OF_A_RUN = ("config.json", "metrics.json", "names.json", "split.json", "scores.npz", "history.npz")


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same under any spelling, and through any link."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return None


def may_replace(path: Path, mark: str) -> bool:
    """Whether nothing is there, or a file that we wrote, and that has this mark near its start."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return mark.encode() in file.read(_MARK_WITHIN)


def check_output(output: Path, model: Path | None, inputs: Iterable[str] = ()) -> None:
    """Refuse a file in any model's folder, a link to one of this model's, or one of the inputs."""
    output, own = output.resolve(), list(model.glob("*")) if model else []
    if model and (model.parent / "config.json").exists():
        own += [model.parent / name for name in _OF_A_RUN]
    in_a_model = all((output.parent / name).exists() for name in _OF_A_MODEL)
    if in_a_model or output.is_file() and _identity(output) in map(_identity, own):
        raise TuringError(f"{output} is in a model, or a file of one; choose another output")
    if output.is_file() and _identity(output) in map(_identity, inputs):
        raise TuringError(f"{output} is one of the inputs; choose another output")


def _ours(folder: Path) -> list[str]:
    return read_json(folder / _WRITTEN)["sha256"] if (folder / _WRITTEN).exists() else []


def check_results(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        check_output(path, None)
        if path.exists() and not (path.is_file() and sha256(path) in _ours(folder)):
            raise TuringError(
                f"{folder} holds other results, or a {path.name} that was changed; "
                "move that away, or choose another output folder"
            )


@contextlib.contextmanager
def results_in(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files then replace only those that an earlier call wrote."""
    with scratch_folder(folder) as scratch:
        yield scratch
        flush(scratch)
        files = sorted(scratch.iterdir())
        check_results(folder, (path.name for path in files))
        write_json(folder / _WRITTEN, {"sha256": sorted({*_ours(folder), *map(sha256, files)})})
        for path in files:
            path.replace(folder / path.name)
