"""What each part of the fused score adds, from the evidence stored in finished runs.

python -m launch.ablation runs/turing0 runs/turing1 runs/turing2

Each figure is the mean AUROC over the runs. The parts of a set are pooled.
"""

from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from turing_jax import metrics
from turing_jax.calibration import fused
from turing_jax.calibration.verdict import Constants
from turing_jax.report.tables import as_markdown
from turing_jax.runtime.process import Parser, run_command
from turing_jax.runtime.storage import read_json


def _fuse(evidence: np.ndarray) -> np.ndarray:
    usual = Constants()
    objections = fused.objections(jnp.asarray(evidence), np.array([usual.gate]), usual.slope)
    return np.asarray(fused.combine(objections))


# The columns of the evidence are the pixels, the stages, and the heads.
VARIANTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "heads alone": lambda evidence: evidence[:, -1],
    "pixels alone": lambda evidence: evidence[:, 0],
    "stages alone": lambda evidence: evidence[:, 1:-1].max(-1),
    "heads and stages": lambda evidence: _fuse(evidence[:, 1:]),
    "heads and pixels": lambda evidence: _fuse(evidence[:, [0, -1]]),
    "all, added with no gate": lambda evidence: evidence[:, -1] + evidence[:, :-1].max(-1),
    "all (fused)": _fuse,
}


def aurocs(run: Path) -> dict[str, list[float]]:
    """Return, for each OOD set, the AUROC of each variant."""
    figures = read_json(run / "metrics.json")
    sources = figures["verdict"]["sets"]["test"]["reasons"]
    with np.load(run / "scores.npz") as stored:
        evidence = {
            name: np.column_stack([stored[f"{name}/evidence_{source}"] for source in sources])
            for name in ("test", *figures["ood"])
        }
    inside = evidence.pop("test")
    return {
        name: [metrics.detection(f(inside), f(outside))["auroc"] for f in VARIANTS.values()]
        for name, outside in evidence.items()
    }


def main() -> None:
    parser = Parser("launch.ablation", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders with the same OOD sets")
    each = [aurocs(run) for run in parser.parse_args().runs]
    sets = [name for name in each[0] if all(name in run for run in each)]
    if not sets:
        parser.error("the runs have no OOD set in common")
    means = np.mean([[run[name] for name in sets] for run in each], axis=0).T
    rows = [[name, *(f"{m:.3f}" for m in row)] for name, row in zip(VARIANTS, means, strict=True)]
    print(as_markdown([["evidence", *sets], *rows]))


if __name__ == "__main__":
    run_command(main)
