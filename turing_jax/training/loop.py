"""The training loop: progress, checkpoints, signals and a watch on the loss."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from turing_jax.config import Config
from turing_jax.errors import Interrupted, TuringError
from turing_jax.models.state import set_arrays
from turing_jax.runtime.devices import is_writer, largest_over_processes, on_cpu, replicate, to_host
from turing_jax.runtime.process import Scratch, release_if_crowded, release_memory
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Augmentation, Feed
from turing_jax.training.step import Trainable, TrainState, initial_state, make_optimiser, make_step

_LEAST_SECONDS_BETWEEN_SAVES = 5
_TRAINING_PER_SAVING = 100  # so that checkpoints take at most 1% of the time
# Agreeing between hosts waits for the devices, so it is done only now and then.
_DISPATCHES_PER_AGREEMENT = 8


@dataclass
class History:
    rows: np.ndarray  # (steps, 1 + heads): the loss, then each head's accuracy on the batch
    timed_images: float = 0.0  # these two leave out the first dispatch, which compiles
    timed_seconds: float = 0.0
    logging_seconds: float = 0.0  # of the watcher, which those leave out too

    @property
    def images_per_second(self) -> float:
        return self.timed_images / self.timed_seconds if self.timed_seconds else 0.0


class Watcher:
    """Is told how training goes, in every process. `rows` are the history's so far."""

    def start(self, rows: np.ndarray) -> None:
        """Training begins, or goes on from a checkpoint."""

    def epoch_ended(self, epoch: int, rows: np.ndarray, arrays: dict[str, jax.Array]) -> None:
        """`arrays` are the network's, until this returns. No later checkpoint has been saved."""


def _names(state: TrainState) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(state)]
    return [jax.tree_util.keystr(p, simple=True, separator="-").replace("/", "-") for p in paths]


def _pack(state: TrainState, history: History) -> dict[str, np.ndarray]:
    arrays = dict(zip(_names(state), jax.tree.leaves(to_host(state)), strict=True))
    timing = np.array([history.timed_images, history.timed_seconds, history.logging_seconds])
    return arrays | {"history": history.rows[: int(arrays["step"])], "timing": timing}


def _unpack(arrays: dict[str, np.ndarray], like: TrainState) -> tuple[TrainState, History]:
    state = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in _names(like)])
    return state, History(arrays["history"], *map(float, arrays["timing"]))


def take_up(model: Trainable, config: Config, checkpoint: dict[str, np.ndarray]) -> History:
    """Give `model` the weights of a checkpoint."""
    state, history = _unpack(checkpoint, initial_state(model, make_optimiser(config, 1)))
    set_arrays(model, state.params | state.others)
    return history


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C instead of dying, so that the loop can save first."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main else ())
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _in_little_memory(step: Any, mesh: Mesh) -> Callable[..., Any]:
    """Return a function that does what the jitted `step` does, and keeps a CPU's heap compact."""
    scratch: Scratch | None = None

    def run(*arguments: Any) -> Any:
        nonlocal scratch
        if scratch is None:
            # Compiled apart, so that the compiler's memory is gone before the step's is needed.
            needs = step.lower(*arguments).compile().memory_analysis()
            scratch = Scratch(needs.temp_size_in_bytes, len(mesh.local_devices))
            release_memory()
        # Until every device is done, the last step still holds its blocks.
        jax.block_until_ready(arguments)
        release_if_crowded()
        scratch.make_room()
        return step(*arguments)

    return run if on_cpu() else step


class _Progress:
    """Reads the devices' results one dispatch late, so that they never wait for the host."""

    def __init__(self, history: History, step: int, feed: Feed, bar: tqdm) -> None:
        self.history, self.step, self.feed, self.bar = history, step, feed, bar
        self.pending: list[jax.Array] = []
        self.last_read: float | None = None

    def read(self, leave: int) -> None:
        while len(self.pending) > leave:
            rows = np.asarray(self.pending.pop(0))
            if not (finite := np.isfinite(rows[:, 0])).all():
                raise _diverged(self.step + int(finite.argmin()) + 1)
            self.history.rows[self.step : self.step + len(rows)] = rows
            self.step += len(rows)
            now = time.monotonic()
            if self.last_read is not None:
                self.history.timed_images += len(rows) * self.feed.batch_size
                self.history.timed_seconds += now - self.last_read
            self.last_read = now
            loss, *accuracies = self.history.rows[max(0, self.step - 50) : self.step].mean(0)
            epoch = (self.step - 1) // self.feed.steps_per_epoch + 1
            self.bar.set_postfix_str(
                f"epoch {epoch}, loss {loss:.3f}, acc {' '.join(f'{a:.2f}' for a in accuracies)}, "
                f"{self.history.images_per_second:.0f} images/s",
                refresh=False,
            )
            self.bar.update(len(rows))

    def end_epoch(self, state: TrainState, watcher: Watcher) -> None:
        self.read(leave=0)
        started, epoch = time.monotonic(), self.step // self.feed.steps_per_epoch
        watcher.epoch_ended(epoch, self.history.rows[: self.step], state.params | state.others)
        self.last_read = time.monotonic()
        self.history.logging_seconds += self.last_read - started


def _stopped(step: int, signal_number: int) -> Interrupted:
    return Interrupted(f"saved at step {step}; the same command continues", signal_number)


def _diverged(step: int) -> TuringError:
    return TuringError(
        f"the loss or the weights turned NaN or infinite at step {step}; earlier checkpoints are "
        "kept. Try a lower train.learning_rate"
    )


def _save(state: TrainState, history: History, step: int, checkpoints: Checkpoints) -> None:
    # On a CPU these are views, and the next step cannot reuse the state's buffers while they live.
    arrays = _pack(state, history)
    release_memory()
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise _diverged(step)
    checkpoints.save(step, arrays)
    release_memory()


def train(
    model: Trainable,
    feed: Feed,
    augment: Augmentation,
    config: Config,
    checkpoints: Checkpoints,
    watcher: Watcher | None = None,
) -> History:
    """Train `model` in place, from the latest checkpoint if there is one."""
    optimiser = make_optimiser(config, feed.total_steps)
    state = initial_state(model, optimiser)
    history = History(np.zeros((0, 1 + len(model.heads())), np.float32))
    if saved := checkpoints.latest():
        state, history = _unpack(saved, state)
    step, watcher = int(state.step), watcher or Watcher()
    watcher.start(history.rows)
    if step < feed.total_steps:
        history.rows = np.pad(history.rows, [(0, feed.total_steps - step), (0, 0)])
        run = make_step(model, optimiser, augment, config.seed, feed.mesh)
        run = _in_little_memory(run, feed.mesh)
        # Copies, since the step consumes what it is given.
        state = replicate(jax.tree.map(np.array, state), feed.mesh)
        bar = tqdm(
            total=feed.total_steps,
            initial=step,
            desc="training",
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            mininterval=0.5 if sys.stderr.isatty() else 10,
            disable=not is_writer(),
        )
        progress = _Progress(history, step, feed, bar)
        every = config.train.checkpoint_every
        agree_every = 1 if jax.process_count() == 1 else _DISPATCHES_PER_AGREEMENT
        with bar, _deferred_signals() as signals:
            for dispatch, (images, labels) in enumerate(feed.blocks(step)):
                state, rows = run(state, images, labels)
                progress.pending.append(rows)
                # CPU devices share a few threads, which two steps in flight can deadlock.
                progress.read(leave=0 if on_cpu() or dispatch == 0 else 1)
                if dispatch == 0:
                    # Counted from here, since the time spent compiling left nothing to save.
                    next_save = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES
                before, step = step, step + len(rows)
                if step % feed.steps_per_epoch == 0:
                    progress.end_epoch(state, watcher)
                stop = overdue = 0
                if dispatch % agree_every == 0:
                    stop, overdue = largest_over_processes(
                        max(signals, default=0), time.monotonic() > next_save
                    )
                due = step // every > before // every if every else overdue
                if stop or due or step in (*checkpoints.keep, feed.total_steps):
                    progress.read(leave=0)
                    started = time.monotonic()
                    _save(state, history, step, checkpoints)
                    pause = _TRAINING_PER_SAVING * (time.monotonic() - started)
                    next_save = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_SAVES, pause)
                if stop:
                    raise _stopped(step, stop)
        if signals:
            raise _stopped(step, signals[0])
        state = to_host(state)
    set_arrays(model, state.params | state.others)
    return history
