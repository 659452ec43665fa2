import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from launch import ablation
from launch.experiments import EXPERIMENTS
from tests.helpers import ROOT, command
from turing_jax.config import load_config, override, validate
from turing_jax.report.published import published

TOOLS = Path(sys.executable).parent


def shell(*line, **variables):
    environment = os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"} | variables
    return subprocess.run(
        line, cwd=ROOT, env=environment, check=True, capture_output=True, text=True
    ).stdout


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


def test_an_experiment_draws_its_figure_and_skips_what_is_finished(tmp_path):
    line = ["launch.paper", "figure6", "--small", f"--workdir={tmp_path}", f"--output={tmp_path}"]
    first, second = command(*line, "--dry-run").stdout.splitlines()
    assert command(*shlex.split(first)[2:]).returncode == 0
    result = command(*line)
    assert result.returncode == 0, result.stderr
    assert first not in result.stdout and second in result.stdout
    assert (tmp_path / "figure6-small/figure6.png").stat().st_size > 10_000


def test_scripts_pass_shellcheck_and_have_a_dry_run():
    shell(TOOLS / "shellcheck", ".ci/run", *ROOT.glob("launch/*.sh"))
    assert "turing_jax.main --config=x" in shell("launch/gpu.sh", "--dry-run", "--config=x")
    assert "--worker=all" in shell("launch/tpu.sh", "--dry-run", "pod", "zone", "--config=x")
    submitted = shell("launch/slurm.sh", "--dry-run", "table5").splitlines()
    assert f"--array=1-{len(submitted) - 1} " in submitted[-1] and "--requeue" in submitted[-1]


def test_a_slurm_task_stops_its_trainer_and_requeues_at_the_time_limit(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    (tmp_path / "trainer").write_text(
        "#!/bin/sh\ntrap 'echo saved; exit 143' TERM\nsleep 0.5\nkill -USR1 $PPID\n"
        "for i in $(seq 100); do sleep 0.1; done\n"
    )
    for name in ("scontrol", "trainer"):
        (tmp_path / name).chmod(0o755)
    (tmp_path / "list").write_text("false\ntrainer\n")
    slurm = {
        "SLURM_ARRAY_TASK_ID": "2",
        "SLURM_JOB_ID": "7",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    assert (
        shell("launch/slurm.sh", "--task", tmp_path / "list", **slurm)
        == "saved\nscontrol requeue 7\n"
    )


@pytest.mark.parametrize(("name", "shown"), [("colab", "flagged"), ("spiral", "image/png")])
def test_notebooks_execute(name, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("TURING_SMALL", "1")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=400, resources={"metadata": {"path": tmp_path}}
    ).execute()
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert shown in str(last.outputs)


def test_the_ablation_ends_in_the_reported_score(tiny_run):
    reported = json.loads((tiny_run / "metrics.json").read_text())["ood"]["digits_unseen"]
    found = dict(zip(ablation.VARIANTS, ablation.aurocs(tiny_run)["digits_unseen"], strict=True))
    assert found["all (fused)"] == pytest.approx(reported["fused"]["auroc"], abs=1e-3)
    assert len(set(found.values())) > 4
