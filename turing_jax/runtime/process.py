"""What the commands share: process-wide tuning, and errors as one line.

Only commands tune. Importing the library changes nothing in the process.
"""

import argparse
import contextlib
import gc
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from turing_jax.errors import STOP_SIGNALS, TuringError, stop_if_signalled
from turing_jax.runtime.heap import keep_freed_memory
from turing_jax.runtime.storage import private_cache

_MOST_CPU_DEVICES, _LEAST_SHARE = 4, 1e-9
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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

    def add_rates(self) -> None:
        for flag, meaning in {
            "--false-alarm-rate": "the share of ordinary images that may be flagged "
            "(default: 0.05, or the lowest that the model can keep)",
            "--error-rate": "add a `decision`: of the accepted images, at most this share is wrong",
            "--coverage": "add `candidates`: classes that include the true one this often",
        }.items():
            self.add_argument(flag, type=share, metavar="SHARE", help=meaning)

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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tune(*, device_per_core: bool, cpu_only: bool = False) -> None:
    """Call before JAX first computes. The user's own JAX settings win."""
    keep_freed_memory()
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
        except Exception:
            stop_if_signalled()  # an interrupted import, for one, ends in another error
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
