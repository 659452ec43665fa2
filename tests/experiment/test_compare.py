import csv
import json
import shutil

import pytest

from tests.helpers import TURING, command, tiny
from turing_jax.experiment.collation import read_runs
from turing_jax.report.comparison import cells


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_seeds_are_averaged_and_other_settings_are_not(tiny_run, tmp_path):
    for index, (seed, accuracy, epochs) in enumerate(
        [(0, 0.7, 3), (1, 0.8, 3), (2, 0.9, 3), (0, 0.5, 9)]
    ):
        run = shutil.copytree(tiny_run, tmp_path / f"runs/{index}")
        edit(run / "config.json", seed=seed, train=tiny({"train.epochs": epochs}).train.to_dict())
        edit(run / "metrics.json", accuracy=accuracy)
    (tmp_path / "runs/unfinished").mkdir()
    result = command(TURING, "compare", f"--output={tmp_path}", "--time", *tmp_path.glob("runs/*"))
    assert result.returncode == 0, result.stderr
    assert "unfinished is no finished run" in result.stderr
    assert "| turing train.epochs=3 | 3 | 0.800 ± 0.100 |" in (tmp_path / "results.md").read_text()
    assert r"turing train.epochs=9 & 1 & 0.500 &" in (tmp_path / "results.tex").read_text()
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert {row["column"] for row in rows} >= {
        "accuracy",
        "digits_unseen",
        "own errors",
        "run time",
    }
    assert (tmp_path / "digits_unseen.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "changes",
    [
        [{"seed": n, "method": "ensemble", "ensemble.members": f"a,b{n}"} for n in (0, 1)],
        [{"seed": 0, "data.shifts": "blur"}, {"seed": 1, "data.shifts": "jpeg"}],
        [{"data.ood": "digits_unseen"}, {"data.ood": "svhn"}],
        [{"seed": n, "data.name": "arrays"} for n in (0, 1)],
    ],
)
def test_runs_that_differ_in_more_than_their_seed_are_kept_apart(changes, tiny_run, tmp_path):
    for index, settings in enumerate(changes):
        run = shutil.copytree(tiny_run, tmp_path / str(index))
        edit(run / "config.json", **tiny(settings).to_dict(), source_sha256=str(index))
        edit(run / "metrics.json", accuracy=index)
    found = [c for c in cells(read_runs(sorted(tmp_path.iterdir()))) if c.column == "accuracy"]
    assert {(cell.mean, cell.seeds) for cell in found} == {(0, 1), (1, 1)}
    assert len({cell.model for cell in found}) == 2
