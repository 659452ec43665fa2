"""How far verdicts move between float32, bfloat16 and the int8 export.

  python -m benchmarks.precisions waste/ --config.data.classes=glass,metal,paper,plastic
  python -m benchmarks.precisions bottle/ --config=inspect

The test images of the classes that are left out, or the defective ones, are the strays. A model
is fitted in one precision, and judges in either, as it would on another machine.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np

from turing_jax import metrics
from turing_jax.calibration.thresholds import thresholds
from turing_jax.calibration.verdict import SCORE
from turing_jax.commands.train import settings_in
from turing_jax.config import load_config, override
from turing_jax.experiment import stages
from turing_jax.experiment.run_folder import RunFolder
from turing_jax.export.onnx_model import export_onnx, int8_encoding
from turing_jax.heads.forward import BatchedForward
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, tune

_FUSED = SCORE + "fused"
_HEADER = "fitted in|judged in|accuracy|AUROC|ordinary flagged|same class|same verdict|file, MB"


def main() -> None:
    parser = Parser("benchmarks.precisions", __doc__)
    parser.add_argument("data")
    parser.add_argument("--config", default="photos")
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16", "int8"])
    flags, rest = parser.parse_known_args()
    config = override(
        load_config(flags.config), {"data.name": flags.data} | settings_in(parser, rest)
    )
    tune(device_per_core=True)
    warnings.simplefilter("ignore")
    scorers, encoded, sizes = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.precisions:
            dtype = override(config, {"model.dtype": "float32" if name == "int8" else name})
            job = stages.prepare(dtype, RunFolder(folder), None, None)
            model, encode, *_ = stages.fitted(
                job, encoding=int8_encoding if name == "int8" else None
            )
            test, strays = job.dataset.test, job.dataset.unseen
            scorers[name], encoded[name] = model.scorer.of_encoded(), encode(test + strays, "test")
            limits, path = (
                thresholds(model.scorer.verdict, len(job.dataset.class_names)),
                Path(folder) / ".onnx",
            )
            export_onnx(model, path, limits, int8=name == "int8")
            sizes[name] = f"{path.stat().st_size / 1e6:.0f}"

    table, first, count = [_HEADER.split("|")], None, len(test)
    for fitted, scorer in scorers.items():
        run = BatchedForward(scorer, ("prediction", _FUSED, "p_value"), 8, local_mesh())
        for judged in [name for name in encoded if (name == "int8") == (fitted == "int8")]:
            found = run(encoded[judged])
            found["flagged"] = scorer.verdict.flagged(found["p_value"], 0.05)
            first = first or found
            same = [np.mean(found[key] == first[key]) for key in ("prediction", "flagged")]
            accuracy = np.mean(found["prediction"][:count] == test.labels)
            auroc = metrics.detection(found[_FUSED][:count], found[_FUSED][count:])["auroc"]
            shares = [f"{each:.1%}" for each in (found["flagged"][:count].mean(), *same)]
            right = f"{accuracy:.3f}"
            if len(job.dataset.class_names) == 1:
                right = shares[1] = "-"
            table.append([fitted, judged, right, f"{auroc:.4f}", *shares, sizes[fitted]])
    print(f"{count} ordinary test images, and {len(strays)} strays.\n\n{as_markdown(table)}")


if __name__ == "__main__":
    run_command(main)
