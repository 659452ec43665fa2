"""What the commands share: process-wide tuning, glibc's heap, and errors as one line.

Only commands tune. Importing the library changes nothing in the process.
"""

import argparse
import contextlib
import ctypes
import functools
import gc
import importlib
import itertools
import math
import mmap
import os
import platform
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from turing_jax.errors import STOP_SIGNALS, TuringError, stop_if_signalled
from turing_jax.runtime.storage import private_cache

_GLIBC = platform.libc_ver()[0] == "glibc"  # with any other C library, the heap is left alone
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX, _MADV_HUGEPAGE = -1, -4, -8, 14
_ALIGNMENT_BYTES = 96  # what glibc adds to a request, to align it to 64
_TOLERATED_BYTES = 2**24

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's, under cgroup v2
_MOST_CPU_DEVICES, _LEAST_SHARE = 4, 1e-9  # each device holds its own copy of the weights
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DEVICE_FAULTS = {
    "Unable to initialize backend": "the accelerator is taken, or cannot start ({}); stop what "
    "holds it, or run this command on the CPU, with JAX_PLATFORMS=cpu",
    "RESOURCE_EXHAUSTED": "the device's memory is full ({}); stop what else uses it, or lower the "
    "batch size",
}

RATES = {
    "false_alarm_rate": "the share of ordinary images that may be flagged (default: 0.05, or the "
    "lowest that the model can keep)",
    "error_rate": "add a `decision`: of the accepted images, at most this share is wrong. It holds "
    "for images like the reviewed sample, or without one, like the training images",
    "coverage": "add `candidates`: classes that include the true one this often",
    "miss_rate": "for inspection with known defects: the share of defects that may pass",
}


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_size_t
    libc.malloc.argtypes = libc.free.argtypes = [ctypes.c_size_t]
    return libc


def keep_freed_memory() -> None:
    """XLA allocates a step's buffers anew each time, and glibc would page them in again."""
    if _GLIBC:
        import resource

        libc = _libc()
        libc.mallopt(_M_ARENA_MAX, 1)
        # Under `ulimit`, what one large picture left in the heap would starve XLA's own mappings.
        kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
        if all(resource.getrlimit(kind)[0] == resource.RLIM_INFINITY for kind in kinds):
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def release_memory() -> None:
    """Hand freed memory back to the system."""
    if _GLIBC:
        _libc().malloc_trim(0)


def _resident_bytes() -> int:
    """Less the pages of files, which the system can take back by itself."""
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * mmap.PAGESIZE


class Scratch:
    """The large blocks that a compiled program allocates and frees at each call, one a device.

    An older glibc often cannot reuse a freed aligned block (its bug 30723). The next one then
    lands elsewhere, and the heap that is kept grows to several times the blocks' size.
    """

    def __init__(self, size: int, count: int) -> None:
        self.size, self.places = size + _ALIGNMENT_BYTES, [0] * count

    def make_room(self) -> None:
        """Call before the program. If its blocks are about to move, give up where they were."""
        if not _GLIBC:
            return
        places = sorted(_libc().malloc(self.size) for _ in self.places)
        moved = sum(min(abs(a - b), self.size) for a, b in zip(places, self.places, strict=True))
        if moved > _TOLERATED_BYTES:
            # While they are held, so that their own pages stay.
            release_memory()
            self.places = places
            for place in filter(None, places):  # huge pages take far fewer faults to fill
                start = ctypes.c_size_t(place - place % mmap.PAGESIZE)
                _libc().madvise(start, ctypes.c_size_t(self.size), _MADV_HUGEPAGE)
        for place in places:
            _libc().free(place)


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's bytes, or the least limit of a control group that this process is in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        for level in (Path(group), *Path(group).parents):
            file = root / "sys/fs/cgroup" / controllers / level.relative_to("/") / name
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def release_if_crowded(share: float = 0.5) -> None:
    """Hand freed memory back once the process holds this share of what it may use."""
    if _GLIBC and _resident_bytes() > share * memory_limit():
        release_memory()


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            f"python -m {command}" if "." in command else command,
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def add_model(self) -> None:
        self.add_argument("--model", required=True, help="a run's folder, or its model/")

    def add_recurring_groups(self) -> None:
        self.add_argument(
            "--recurring-groups",
            action="store_true",
            help="count images of the model's own groups, where those recur as sites or days do",
        )

    def add_rates(self, *names: str) -> None:
        for name in names or RATES:
            flag = "--" + name.replace("_", "-")
            self.add_argument(flag, type=share, metavar="SHARE", help=RATES[name])

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def share(text: str) -> float:
    """A flag's value as 0.05, 5% or 1/20."""
    above, slash, below = text.removesuffix("%").partition("/")
    divisor = (float(below) if slash else 1) * (100 if text.endswith("%") else 1)
    if not divisor or 0 < (value := float(above) / divisor) < _LEAST_SHARE:
        raise ValueError(f"{text} is no share that could be kept")
    return value


def usable_cores() -> int:
    """XLA sizes its own threads by NPROC, if that is set."""
    if (allowed := os.getenv("NPROC", "")).isdigit():
        return max(1, int(allowed))
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # no such file, or the quota "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def share_the_gpu() -> None:
    """Left alone, JAX takes three quarters of its memory, and a second command finds none."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def tune(*, device_per_core: bool, cpu_only: bool = False, whole_gpu: bool = False) -> None:
    """Call before JAX first computes. The user's own JAX settings win."""
    keep_freed_memory()
    if not whole_gpu:
        share_the_gpu()
    import jax

    if cpu_only:  # so that the accelerators stay free for other processes
        jax.config.update("jax_platforms", "cpu")
    if not jax.config.values["jax_compilation_cache_dir"] and (cache := private_cache()):
        jax.config.update("jax_compilation_cache_dir", str(cache / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.getenv("XLA_FLAGS", "")
    if device_per_core and not chosen:
        # XLA spreads one small operation over cores poorly; a share of the batch each does better.
        jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MOST_CPU_DEVICES))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For large imports, whose objects the collector would walk again and again, and all keep."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_without(module: str, optional: str) -> None:
    """Import a module as if a heavy library that it can do without were not installed."""
    if optional not in sys.modules:
        sys.modules[optional] = None  # type: ignore[assignment]
        try:
            importlib.import_module(module)
        finally:
            del sys.modules[optional]


def one_ahead(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Like `map`, but a thread works on the next item while the last result is used."""
    with ThreadPoolExecutor(1) as thread:
        submitted = (thread.submit(work, item) for item in items)
        for future, _next in itertools.pairwise(itertools.chain(submitted, [None])):
            yield future.result()  # type: ignore[union-attr]


def note(text: str) -> None:
    """Tell the user something that is no result."""
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def _say(kind: str, message: object) -> None:
    note(f"{kind}: {' '.join(str(message).splitlines())}")


def _stop(number: int, _frame: object) -> None:
    STOP_SIGNALS.append(number)
    stop_if_signalled()


def _unraisable(event: Any) -> None:
    """A signal that arrived within a callback, as JAX's of the collector, is sent again."""
    if isinstance(event.exc_value, KeyboardInterrupt) and STOP_SIGNALS:
        again = threading.Timer(0.05, signal.raise_signal, STOP_SIGNALS[:1])
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(event)


def run_command(command: Callable[[], int | None]) -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: _say("warning", message)
    # Pillow warns of large pictures that are then refused by name.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    sys.unraisablehook = _unraisable
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        try:
            status = command() or 0
        except Exception as error:
            stop_if_signalled()  # an interrupted import, for one, ends in another error
            for words, cause in _DEVICE_FAULTS.items():
                if not isinstance(error, TuringError) and words in str(error):
                    raise TuringError(cause.format(str(error).splitlines()[0])) from error
            raise
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough; Python must not flush to it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + 13
    except (TuringError, OSError, MemoryError) as error:
        _say("error", str(error) or "out of memory")
        status = 1
    except KeyboardInterrupt as stop:
        _say("interrupted", str(stop) or "stopped")
        status = 128 + getattr(stop, "signal_number", signal.SIGINT)
    # The collections at exit would only free what is about to go anyway.
    gc.freeze()
    sys.exit(status)


def printable(text: str) -> str:
    """Spell out control characters, those that reverse the text, and undecodable bytes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
