"""The time and peak memory of whole commands, each in a new process, start-up included."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.comparing import compare
from benchmarks.workers import megabytes
from turing_jax.report.tables import Table

_FEW_PHOTOS, _CLASSES = 100, 10_000

_ON_IMAGES = f"""
import numpy as np, turing_jax
from turing_jax.runtime.process import tune
tune(device_per_core=True)
images = np.random.default_rng(0).integers(0, 256, ({3 * _CLASSES}, 8, 8, 3), np.uint8)
settings = {{"train.epochs": 1, "train.batch_size": 256, "data.holdout": 0.3}}
labels = np.arange(len(images)) % {_CLASSES}
turing_jax.fit(images, labels, settings, test=(images[:2000] // 2, labels[:2000]))
"""

_ON_EMBEDDINGS = f"""
import numpy as np, turing_jax
rng, labels = np.random.default_rng(0), np.arange({3 * _CLASSES}) % {_CLASSES}
rows = rng.standard_normal(({_CLASSES}, 768), np.float32)[labels]
rows += rng.standard_normal(rows.shape, np.float32)
turing_jax.fit_features(rows, labels)
"""


def _measured(*arguments: object, checkout: Path | None = None) -> tuple[float, float]:
    """Run Python with these arguments, and return its seconds and peak MB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=log, stderr=log, cwd=checkout
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-2000:])
    return time.perf_counter() - start, megabytes(usage)


def _write_classes(folder: Path, count: int) -> None:
    """Crops of two real scenes, unseeded so that no earlier run has cached their embeddings."""
    scenes, rng = load_sample_images().images, np.random.default_rng()
    for index in range(count):
        top, left = rng.integers(0, (187, 320))
        crop = scenes[index % 2][top : top + 240, left : left + 320] * rng.uniform(0.6, 1, 3)
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(crop.astype(np.uint8)).save(folder / str(index % 2) / f"{index}.jpg")


def _row(title: str, seconds: float, peak: float) -> list[str]:
    return [title, f"{seconds:.1f}", f"{peak:.0f}"]


def on_photos() -> Table:
    table, times = [["whole commands", "seconds", "peak MB"]], []
    with tempfile.TemporaryDirectory() as name:
        folder, turing = Path(name), ("-m", "turing_jax.commands.cli")
        for count in (_FEW_PHOTOS, 10 * _FEW_PHOTOS):
            _write_classes(folder / str(count), count)
            seconds, peak = _measured(*turing, "train", folder / str(count), folder / f"run{count}")
            table.append(_row(f"turing train on {count} photos", seconds, peak))
            times.append(seconds)
        table.append(["the second against the first", f"{times[1] / times[0]:.1f} times", ""])
    return table


def on_one_photo(checkouts: list[Path], most_seconds: float) -> Table:
    """Each checkout trains a model of its own, and they take turns."""
    with tempfile.TemporaryDirectory() as name:
        folder, turing, rivals = Path(name), ("-m", "turing_jax.commands.cli"), {}
        _write_classes(folder / "photos", _FEW_PHOTOS)
        for number, checkout in enumerate(checkouts):
            run = partial(_measured, *turing, checkout=checkout)
            run("train", folder / "photos", folder / str(number))
            photo = f"--model={folder}/{number}", folder / "photos/0/0.jpg"
            rivals[str(checkout)] = partial(run, "predict", *photo)
        timings, own = compare(rivals, most_seconds), str(checkouts[0])
    rows = [[each, f"{timings.seconds(each):.2f}", timings.ratio(each, own)] for each in rivals]
    return [["turing predict on one photo", "seconds", "against this checkout"], *rows]


def on_many_classes() -> Table:
    return [
        [f"{_CLASSES} classes", "seconds", "peak MB"],
        _row("fit: ResNet-14, one epoch, 30,000 images of 8x8", *_measured("-c", _ON_IMAGES)),
        _row("fit_features on 30,000 vectors of 768", *_measured("-c", _ON_EMBEDDINGS)),
    ]
