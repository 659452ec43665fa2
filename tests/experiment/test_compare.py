import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tests.helpers import TURING, arrays_in, command, rows_in, tiny
from turing_jax import TuringError
from turing_jax.experiment.compare_runs import read_runs, write_comparison
from turing_jax.report.comparison import cells

OOD = "digits_unseen"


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
    assert (
        "| turing train.epochs=3 | 3 | **0.800 ± 0.100** |" in (tmp_path / "results.md").read_text()
    )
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


def copies(tiny_run, folder, *changes):
    for index, settings in enumerate(changes):
        run = shutil.copytree(tiny_run, folder / str(index))
        edit(run / "config.json", **tiny(settings).to_dict())
    return [folder / str(index) for index in range(len(changes))]


@pytest.mark.parametrize("setting", ["data.test_limit", "data.image_size"])
def test_another_test_set_is_named_across_methods_and_wins_nothing(setting, tiny_run, tmp_path):
    runs = copies(tiny_run, tmp_path, {}, {"method": "dnn", setting: 16})
    edit(runs[1] / "metrics.json", accuracy=1.0)
    found = [cell for cell in cells(read_runs(runs)) if cell.column == "accuracy"]
    assert {cell.model for cell in found} == {f"turing {setting}=0", f"dnn {setting}=16"}
    assert not any(cell.best for cell in found)


def test_seeds_that_other_code_has_scored_are_not_averaged(tiny_run, tmp_path):
    runs = copies(tiny_run, tmp_path, {"seed": 0}, {"seed": 1})
    code = json.loads((runs[1] / "metrics.json").read_text())["code"]
    edit(runs[1] / "metrics.json", code=code | {"outside_sha256": {"mine": "edited"}})
    with pytest.warns(UserWarning, match="scored by different code"):
        found = cells(read_runs(runs))
    assert {cell.seeds for cell in found} == {1} and len({cell.model for cell in found}) == 2


def test_chosen_figures_and_scores_with_the_best_marked(tiny_run, tmp_path):
    runs, stored = read_runs([tiny_run]), arrays_in(tiny_run / "scores.npz")
    text = write_comparison(runs, tmp_path, ["fpr95", "aupr", "aurc"], ["energy", "exits"])
    rows = [row for row in rows_in(tmp_path / "results.csv") if row["figure"] != "classification"]
    assert {row["score"] for row in rows} == {"energy", "exit1", "exit2"}
    assert {row["column"] for row in rows if row["figure"] == "aurc"} == {"own errors"}

    def fpr95(inside, outside):
        return (outside <= np.quantile(inside, 0.95, method="inverted_cdf")).mean()

    def aupr(inside, outside):
        return average_precision_score(np.r_[0 * inside, 0 * outside + 1], np.r_[inside, outside])

    for measure, best in ((fpr95, min), (aupr, max)):
        column = [r for r in rows if (r["figure"], r["column"]) == (measure.__name__, OOD)]
        values = [
            measure(stored[f"test/{r['score']}"], stored[f"{OOD}/{r['score']}"]) for r in column
        ]
        assert [float(row["mean"]) for row in column] == pytest.approx(values)
        assert [row["best"] == "True" for row in column] == [v == best(values) for v in values]
        assert f"{best(values):.3f}*" in text
        assert rf"\textbf{{{best(values):.3f}}}" in (tmp_path / "results.tex").read_text()
    with pytest.raises(TuringError, match="no.* has the score enrgy .did you mean energy"):
        cells(runs, scores=["enrgy"])
