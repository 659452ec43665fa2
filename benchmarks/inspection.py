"""The recipe `inspect` beside nearest neighbours and PatchCore, on sets in MVTec's layout.

  python -m benchmarks.inspection sets/* --anomalib=other_venv/bin/python

Finished runs are reused.
"""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from turing_jax import experiment, load, metrics
from turing_jax.calibration.verdict import MAP
from turing_jax.config import Config, load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.discovery.masks import with_true_masks
from turing_jax.data.samples import Samples
from turing_jax.data.splits import Dataset
from turing_jax.heads.defect_maps import Judged, enlarged, pixel_metrics
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.process import Parser, run_command, tune
from turing_jax.runtime.storage import local_path

Figures = dict[str, float]

_PEAK_PATCHES = 10


def _titled(pixels: Figures | None) -> Figures:
    names = {"pixel AP": "average_precision", "pixel AUROC": "auroc", "AUPRO": "aupro"}
    return {title: pixels[key] if pixels else np.nan for title, key in names.items()}


def _ours(config: Config, folder: Path) -> Figures:
    found = experiment.run(config, folder)["inspection"]
    return {
        "image AUROC": found["auroc"],
        **_titled(found["pixels"]),
        "caught": found["caught"] / found["defective"],
        "good flagged": found["rejected"] / found["good"],
    }


def _rival(dataset: Dataset, stored: Path, enlarge: Callable[..., np.ndarray]) -> Figures:
    """`stored` has the scores and the maps of the good test pictures, and then the defective."""
    scores, maps = (np.split(each, [len(dataset.test)]) for each in np.load(stored).values())
    good = Judged(dataset.test, {MAP: maps[0]})
    defective = Judged(with_true_masks(dataset.unseen), {MAP: maps[1]})
    pixels = _titled(pixel_metrics(good, [defective], dataset.reader, enlarge))
    return {"image AUROC": metrics.detection(scores[0], scores[1])["auroc"], **pixels}


def _stretched(heat: np.ndarray, size: tuple[int, int], _shape: object) -> np.ndarray:
    return np.asarray(Image.fromarray(heat).resize(size[::-1], Image.Resampling.BILINEAR))


def _nearest(dataset: Dataset, run: Path) -> tuple[np.ndarray, np.ndarray]:
    """The cosine distance to the nearest of all the last block's training patches."""
    encoder: Any = load(run).scorer.encoder
    encode = encoder.for_samples(2)

    def patches(samples: Samples) -> np.ndarray:
        tokens = encode(samples, "for the neighbours")
        rows = (tokens[[row]].reshape(-1, *encoder.token_shape) for row in range(len(samples)))
        return np.array([each[1:, -1].copy() for each in rows])

    bank = np.concatenate(patches(dataset.train))
    distances = np.array([1 - (x @ bank.T).max(1) for x in patches(dataset.test + dataset.unseen)])
    return np.sort(distances)[:, -_PEAK_PATCHES:].mean(1), distances.reshape(-1, *encoder.grid)


def _rivals(config: Config, run: Path, anomalib: str | None) -> dict[str, Figures]:
    dataset = load_dataset(config)
    nearest, patchcore = Path(f"{run}-nearest.npz"), Path(f"{run}-patchcore.npz")
    if not nearest.exists():
        np.savez(nearest, *_nearest(dataset, run))
    if anomalib and not patchcore.exists():
        sets = dataset.train, dataset.test + dataset.unseen
        files = json.dumps([[f"{each.root}/{name}" for name in each.names] for each in sets])
        line = [anomalib, "-P", str(Path(__file__).with_name("patchcore.py")), str(patchcore)]
        subprocess.run(line, input=files, text=True, check=True)
    found = {"nearest": _rival(dataset, nearest, enlarged)}
    return found | ({"PatchCore": _rival(dataset, patchcore, _stretched)} if anomalib else {})


def main() -> None:
    parser = Parser("benchmarks.inspection", __doc__)
    parser.add_argument("sets", nargs="+", type=local_path)
    parser.add_argument("--workdir", type=local_path, default="runs/inspection")
    parser.add_argument("--anomalib", metavar="PYTHON", help="one that has it, to run PatchCore")
    flags = parser.parse_args()
    tune(device_per_core=True)
    results = []
    for folder in flags.sets:
        config, run = (
            override(load_config("inspect"), {"data.name": folder}),
            flags.workdir / folder.name,
        )
        results.append({"inspect": _ours(config, run)} | _rivals(config, run, flags.anomalib))
    table = [["figure", "method", *(folder.name for folder in flags.sets), "mean"]]
    for figure in results[0]["inspect"]:
        for method in results[0]:
            values = np.array([each.get(method, {}).get(figure, np.nan) for each in results])
            if not np.isnan(values).all():
                cells = (
                    "-" if np.isnan(v) else f"{v:.3f}" for v in np.r_[values, np.nanmean(values)]
                )
                table.append([figure, method, *cells])
    print(as_markdown(table))


if __name__ == "__main__":
    run_command(main)
