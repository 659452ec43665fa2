"""What early exit saves for one image at a time, in operations and in time.

  python -m benchmarks.early_exit runs/long/text

The threshold is the lowest that costs the hold-out at most half of the allowed loss of accuracy;
the other half is left for chance. The figures are of the test images.
"""

import numpy as np
from scipy.special import softmax

from turing_jax import load
from turing_jax.data.dataset import load_dataset
from turing_jax.data.samples import Images
from turing_jax.evaluation.timing import alternate
from turing_jax.experiment.run_folder import read_run
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.network import EARLY_OUTPUTS
from turing_jax.metrics import early_exit_curve
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.devices import local_mesh
from turing_jax.runtime.process import Parser, run_command, share, tune
from turing_jax.runtime.storage import local_path

_THRESHOLDS = np.arange(30, 101) / 100
_IMAGES_A_ROUND = 100


def main() -> None:
    parser = Parser("benchmarks.early_exit", __doc__)
    parser.add_argument("run", type=local_path, help="a finished run of method=turing")
    parser.add_argument("--loss", type=share, default=0.01, help="of accuracy (default: 0.01)")
    parser.add_argument("--rounds", type=int, default=20, help="of 100 images each (default: 20)")
    flags = parser.parse_args()
    tune(device_per_core=False)
    model, dataset = load(flags.run), load_dataset(read_run(flags.run)[0])
    head = model.scorer.head

    def losses(part: str, thresholds: list[float]) -> tuple[float, list[dict[str, float]]]:
        samples = getattr(dataset, part)
        logits = model.outputs(samples.images[:])["exit_logits"]
        right = logits.argmax(-1) == samples.labels[:, None]
        points = early_exit_curve(
            softmax(logits, -1).max(-1), right, head.facts()["work"], thresholds
        )
        return right[:, -1].mean(), points

    whole, points = losses("holdout", _THRESHOLDS.tolist())
    enough = [each["threshold"] for each in points if each["accuracy"] >= whole - flags.loss / 2]
    threshold = min(enough, default=1.0)
    whole, (point,) = losses("test", [threshold])

    passes = {
        "with a verdict": BatchedForward(model.scorer, ("prediction", "p_value"), 1, local_mesh(1)),
        "the last head alone": BatchedForward(head, ("prediction",), 1, local_mesh(1)),
        f"early exit at {threshold:g}": BatchedForward(
            head.leaving_early(threshold), EARLY_OUTPUTS, 1, local_mesh(1)
        ),
    }
    pixels = dataset.test.images[: flags.rounds * _IMAGES_A_ROUND]
    rivals = {}
    for name, run in passes.items():
        run(Images(pixels[:_IMAGES_A_ROUND]))
        rounds = iter(np.array_split(pixels, flags.rounds))
        rivals[name] = lambda run=run, rounds=rounds: run(Images(next(rounds)))
    seconds = [each.sum() for each in alternate(rivals, flags.rounds).values()]
    figures = [(whole, "-"), (whole, "1.00"), (point["accuracy"], f"{point['work']:.2f}")]
    body = [
        [name, f"{accuracy:.4f}", work, f"{1e3 * s / len(pixels):.2f}", f"{s / seconds[1]:.2f}"]
        for name, (accuracy, work), s in zip(passes, figures, seconds, strict=True)
    ]
    print(as_markdown([["", "accuracy", "operations", "ms an image", "time"], *body]))


if __name__ == "__main__":
    run_command(main)
