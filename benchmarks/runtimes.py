"""Whether an export gives the class and the verdict of `predict` in three runtimes.

  python -m benchmarks.runtimes waste/test runs/photos runs/folder    # needs the extra `runtimes`

It saves 150 of the photos again as JPEGs of random sizes and proportions. The last row leaves
OpenVINO its own choice of precision, which is bfloat16 on processors that have it.
"""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
from PIL import Image

import turing_jax
from turing_jax.data.discovery.files import find_pictures
from turing_jax.report.tables import Table, as_markdown
from turing_jax.runtime.process import Parser, run_command

Runtime = Callable[[np.ndarray], Any]  # from pixels to the outputs below

_OUTPUTS = ["prediction", "flagged", "uncertainty"]
_PHOTOS = 150


def _onnxruntime(path: str) -> Runtime:
    session = onnxruntime.InferenceSession(path)
    return lambda pixels: session.run(_OUTPUTS, {"pixels": pixels})


def _openvino(path: str, **hints: str) -> Runtime:
    compiled = openvino.Core().compile_model(path, "CPU", hints)
    return lambda pixels: list(map(compiled(pixels).__getitem__, _OUTPUTS))


def _opencv(path: str) -> Runtime:
    network = cv2.dnn.readNetFromONNX(path)

    def run(pixels: np.ndarray) -> Any:
        network.setInput(pixels)
        return network.forward(_OUTPUTS)

    return run


_openvino_in_float32 = partial(_openvino, INFERENCE_PRECISION_HINT="f32")

RUNTIMES: dict[str, Callable[[str], Runtime]] = {
    f"onnxruntime {onnxruntime.__version__}": _onnxruntime,
    f"OpenVINO {openvino.__version__.partition('-')[0]}": _openvino_in_float32,
    f"OpenCV {cv2.__version__}": _opencv,
    "OpenVINO, in its default precision": _openvino,
}


def _of_mixed_sizes(folder: Path, scratch: Path) -> list[Path]:
    rng, paths = np.random.default_rng(0), []
    for number, source in enumerate(rng.permutation(list(find_pictures(folder)))[:_PHOTOS]):
        photo, width = Image.open(source), round(np.exp(rng.uniform(np.log(160), np.log(1600))))
        height = width * photo.height / photo.width * rng.choice([1, 1, 1, 0.75, 4 / 3])
        paths.append(scratch / f"{number}.jpg")
        photo.resize((width, round(height)), Image.Resampling.LANCZOS).save(paths[-1], quality=92)
    return paths


def _compared(run: Path, paths: list[Path], exported: str) -> Table:
    model, rows = turing_jax.load(run), []
    model.export(exported)
    ours, facts = model.predict(paths), {p.key: p.value for p in onnx.load(exported).metadata_props}
    probe = json.loads(facts["probe"])
    for name, load in RUNTIMES.items():
        runtime = load(exported)
        answers = (runtime(np.asarray(Image.open(path))[None]) for path in paths)
        index, flagged, _ = np.array([[each.item() for each in answer] for answer in answers]).T
        same = (index == ours.class_index) & (flagged == ours.flagged)
        off = runtime(np.array(probe["input"], probe["dtype"]))[2].item() - probe["uncertainty"]
        figures = f"{same.sum()} of {len(same)}", f"{abs(off):.1g}", f"{probe['tolerance']:.1g}"
        rows.append([run.name, name, *figures])
    return rows


def main() -> None:
    parser = Parser("benchmarks.runtimes", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    flags = parser.parse_args()
    table = [["model", "runtime", "same class and verdict", "error on the probe", "tolerance"]]
    with tempfile.TemporaryDirectory() as scratch:
        paths = _of_mixed_sizes(flags.folder, Path(scratch))
        for run in flags.runs:
            table += _compared(run, paths, f"{scratch}/model.onnx")
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
