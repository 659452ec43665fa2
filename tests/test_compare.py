import csv
import json
import shutil

import pytest

from tests.helpers import command, tiny
from turing_jax.config import load_config, override
from turing_jax.report.published import published
from turing_jax.report.tables import as_latex, as_markdown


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
    result = command(
        "turing_jax.compare", f"--output={tmp_path}", "--time", *tmp_path.glob("runs/*")
    )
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


def test_the_papers_figure_appears_only_for_the_papers_setting():
    assert published(load_config("cifar10"))["turing", "svhn"] == 0.946
    assert published(load_config("cifar100"))["turing", "accuracy"] == pytest.approx(0.78437)
    deeper = override(load_config("cifar10_sngp"), {"model.backbone": "resnet101", "seed": 2})
    assert published(deeper)["sngp", "svhn"] == 0.906
    assert not published(load_config("cifar10_cpu"))
    assert not published(override(load_config("cifar10"), {"train.epochs": 5}))


def test_tables_escape_users_text():
    assert as_markdown([["a|<b>"]]).startswith(r"| a\|\<b\> |")
    assert r"50\%\_\textbackslash{}input" in as_latex([[r"50%_\input"]])
