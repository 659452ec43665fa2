"""A run's logs: progress.jsonl and TensorBoard's events, with no gap and no repeat after a kill."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from turing_jax.config import Config
from turing_jax.runtime.storage import write_text

Line = dict[str, Any]


class EpochLines:
    """What the steps' history alone says of each epoch."""

    def __init__(self, config: Config, steps_per_epoch: int) -> None:
        from turing_jax.training.step import make_schedule  # Optax is slow to import

        self.steps_per_epoch = steps_per_epoch
        ends = steps_per_epoch * np.arange(1, config.train.epochs + 1)
        rate_at = jax.jit(jax.vmap(make_schedule(config, int(ends[-1]))))
        self.rates = np.asarray(rate_at(ends - 1))

    def line(self, epoch: int, rows: np.ndarray) -> Line:
        step = epoch * self.steps_per_epoch
        loss, *accuracies = rows[step - self.steps_per_epoch : step].mean(0, np.float64).tolist()
        rate = float(f"{self.rates[epoch - 1]:.6g}")
        measured = {"loss": loss, "learning_rate": rate, "train_accuracy": accuracies}
        return {"epoch": epoch, "step": step, **measured}

    def completed(self, logged: list[Line], rows: np.ndarray) -> list[Line]:
        """One line for each epoch in `rows`: the logged one, or what can still be known."""
        known, epochs = {line["epoch"]: line for line in logged}, len(rows) // self.steps_per_epoch
        return [known.get(epoch) or self.line(epoch, rows) for epoch in range(1, epochs + 1)]


def read_lines(path: Path) -> list[Line]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # a kill may have cut the last
            lines.append(json.loads(text))
    return lines


def write_lines(path: Path, lines: list[Line]) -> None:
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))


def append_line(path: Path, line: Line) -> None:
    """It is on the disk before any checkpoint of a later step, so that a kill leaves no gap."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _scalars(line: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name in ("loss", "learning_rate"):
        if name in line:
            yield f"train/{name}", line[name]
    for part in ("train", "holdout"):
        for number, accuracy in enumerate(line.get(f"{part}_accuracy", ()), 1):
            yield f"{part}/accuracy_head{number}", accuracy
    for name, value in line.get("test", {}).items():
        yield f"test/{name}", value
    for name, scores in line.get("auroc", {}).items():
        for score, auroc in scores.items():
            yield f"auroc/{name}/{score}", auroc


def tested_part(metrics: dict[str, Any]) -> dict[str, Any]:
    """The part of metrics.json that goes into a line of progress."""
    return {
        "test": {name: metrics[name] for name in ("accuracy", "nll", "brier", "ece")},
        "auroc": {
            name: {score: detection["auroc"] for score, detection in scores.items()}
            for name, scores in metrics["ood"].items()
        },
    }


class Events:
    """Takes the place of any earlier files, so that no step stands twice."""

    def __init__(self, folder: Path, lines: list[dict[str, Any]]) -> None:
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        folder.mkdir(exist_ok=True)
        # Not a SummaryWriter, whose thread dies on a full disk and leaves the caller waiting.
        self.writer = EventsWriter(str(folder / "events"))
        # A TensorBoard that is already open forgets what it has read.
        self.writer.write_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
        for line in lines:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(line)]
        event = Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values))
        self.writer.write_event(event)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
