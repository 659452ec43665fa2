import json
import shlex

import pytest

from launch import ablation
from launch.experiments import EXPERIMENTS
from tests.helpers import command, error_line
from turing_jax.config import load_config, override, validate
from turing_jax.report.published import published


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("table1", 36),
        ("table2", 27),
        ("table3", 27),
        ("table4", 63),
        ("table5", 18),
        ("figure2", 60),
        ("figure5", 36),
        ("figure6", 2),
    ],
)
def test_experiments_expand_into_valid_runs(name, runs):
    jobs = list(EXPERIMENTS[name](False))
    assert len({job.name for job in jobs}) == runs
    for job in jobs:
        config = override(load_config(job.config), job.settings)
        validate(config)
        assert bool(published(config)) == name.startswith("table")


@pytest.mark.slow
def test_an_experiment_draws_its_figure_and_skips_what_is_finished(tmp_path):
    line = ["launch.paper", "figure6", "--small", f"--workdir={tmp_path}", f"--output={tmp_path}"]
    first, second = command(*line, "--dry-run").stdout.splitlines()
    assert command(*shlex.split(first)[2:]).returncode == 0
    result = command(*line)
    assert result.returncode == 0, result.stderr
    assert first not in result.stdout and second in result.stdout
    assert (tmp_path / "figure6-small/figure6.png").stat().st_size > 10_000


def test_the_ablation_ends_in_the_reported_score(tiny_run):
    reported = json.loads((tiny_run / "metrics.json").read_text())["ood"]["digits_unseen"]
    found = dict(zip(ablation.VARIANTS, ablation.aurocs(tiny_run)["digits_unseen"], strict=True))
    assert found["all (fused)"] == pytest.approx(reported["fused"]["auroc"], abs=1e-3)
    assert len(set(found.values())) > 4


def test_fetching_opens_the_data_and_trains_nothing(tmp_path, data):
    line = ["launch.paper", "table1", "--small", "--fetch", f"--workdir={tmp_path}/runs"]
    (data / "cifar-10-binary.tar.gz").write_bytes(b"half")
    assert "cifar-10-binary.tar.gz is damaged" in error_line(command(*line))
    assert not command(
        *line, "--set=data.name=digits", "--set=data.ood=", "--set=data.cutout=0"
    ).returncode
    assert not (tmp_path / "runs").exists()
