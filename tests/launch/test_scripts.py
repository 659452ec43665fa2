"""The launchers, against stand-ins for sbatch, scontrol and gcloud."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import ROOT, error_line

TOOLS = Path(sys.executable).parent


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A copy of the launchers as the working folder, whose bin/ comes first on the path."""
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    (tmp_path / "bin").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{TOOLS}:{os.environ['PATH']}")
    monkeypatch.setenv("HERE", str(tmp_path))
    return tmp_path


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


def shell(*line, **variables):
    return subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)


def test_scripts_pass_shellcheck_and_have_a_dry_run(here):
    checked = shell("shellcheck", *ROOT.glob(".ci/*"), *ROOT.glob("launch/*.sh"))
    assert checked.returncode == 0, checked.stdout
    assert "turing_jax.main --config=x" in shell("launch/gpu.sh", "--dry-run", "--config=x").stdout
    assert "--worker=all" in shell("launch/tpu.sh", "--dry-run", "pod", "zone", "--config=x").stdout
    *commands, submit = shell("launch/slurm.sh", "--dry-run", "table5").stdout.splitlines()
    assert f"--array=1-{len(commands)} " in submit and "--requeue" in submit
    assert all(command.endswith(" --accelerator") for command in commands)


def test_the_gpu_script_keeps_cuda_13(here):
    def extra(**variables):
        return shell("launch/gpu.sh", "--dry-run", **variables).stdout.partition("[cuda")[2][:2]

    assert (extra(), extra(CUDA="13")) == ("12", "13")
    (here / ".venv/lib/python3.12/site-packages/jax_cuda13_plugin").mkdir(parents=True)
    assert extra() == "13"


def test_slurm_hands_seeds_and_settings_to_the_experiment_and_the_rest_to_sbatch(here):
    flags = "--seeds=4,5", "--partition=gpu", "--set", "model.backbone=resnet18"
    *commands, submit = shell("launch/slurm.sh", "--dry-run", "table5", *flags).stdout.splitlines()
    assert len(commands) == 6 and all("-resnet18-" in command for command in commands)
    assert "--partition=gpu" in submit and "seeds" not in submit


def test_make_checks_its_python_and_mends_an_environment_that_was_cut_short(here):
    shutil.copy(ROOT / "Makefile", here)
    (here / "pyproject.toml").touch()
    (here / "finish").touch()
    for version in ("3.10", "3.11", "3.12"):
        program(here / f"bin/fake{version}", PYTHON.replace("VERSION", version))
    assert "not Python 3.11.4" in shell("make", "demo", "PYTHON=fake3.10").stderr
    assert not (here / ".venv").exists()
    program(here / ".venv/bin/python", "[[ $2 != pip ]] && echo 3.11")
    for version, installs in (("3.11", 1), ("3.11", 1), ("3.12", 2)):
        assert f"\n{version} " in shell("make", "demo", f"PYTHON=fake{version}").stdout
        assert (here / "installs").read_text() == "\n" * installs


def test_without_a_gpu_nothing_trains(here):
    program(here / ".venv/bin/python", f'[[ $2 == pip ]] || exec {sys.executable} "$@"')
    assert "no GPU or TPU" in error_line(shell("launch/gpu.sh", "--config=digits"))
    program(here / "bin/sbatch", "touch submitted")
    program(here / "bin/python", '[[ $1 == -m ]] && echo "python -m turing_jax.main"')
    assert "no GPU plugin" in error_line(shell("launch/slurm.sh", "table5"))
    assert not (here / "runs").exists() and not (here / "submitted").exists()


def test_slurm_submits_only_once_the_data_is_there(here):
    program(here / "bin/sbatch", 'echo "sbatch $*" >>calls')
    program(here / "bin/python", 'echo "$*" >>calls; echo job; [[ $4 != --fetch || $ONLINE ]]')
    assert shell("launch/slurm.sh", "table5").returncode
    assert "sbatch" not in (here / "calls").read_text()
    assert not shell("launch/slurm.sh", "table5", ONLINE="1").returncode
    fetch, submit = (here / "calls").read_text().splitlines()[-2:]
    assert fetch.endswith("table5 --fetch") and submit.startswith("sbatch")


def test_a_slurm_task_saves_and_requeues_itself_alone_at_the_time_limit(here):
    # As in Slurm, the array's own number means all its tasks, and one task has that number.
    program(here / "bin/scontrol", '[[ $2 == 7 ]] && echo "$1 7_1 7_2" || echo "$1 $2"')
    program(
        here / "bin/trainer",
        "trap 'echo saved; exit 143' TERM\nsleep 0.5\nkill -USR1 $PPID\n"
        "for i in $(seq 100); do sleep 0.1; done",
    )
    (here / "list").write_text("false\ntrainer\n")
    slurm = {"SLURM_ARRAY_TASK_ID": "2", "SLURM_ARRAY_JOB_ID": "7", "SLURM_JOB_ID": "7"}
    assert shell("launch/slurm.sh", "--task", "list", **slurm).stdout == "saved\nrequeue 7_2\n"


GCLOUD = """mkdir -p "$HERE/host"
case $4 in
  scp) cp "$5" "$HERE/host" ;;
  ssh) cd "$HERE/host" && bash -c "${8#--command=}" ;;
esac"""
# Makes environments of its own version, and trains until the file `finish` exists.
PYTHON = """case "$1 $2" in
  "-c "*exit*) echo VERSION; [[ VERSION != 3.10 ]] ;;
  "-c "*) echo VERSION ;;
  "-m venv") rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python" ;;
  "-m pip") [[ $3 == --version ]] || echo >>installs ;;
  *) echo "VERSION $(cat "${4#--config=}")"; echo >>starts
     for _ in $(seq 600); do [[ -e finish ]] && exit 3; sleep 0.1; done ;;
esac"""


@pytest.fixture
def tpu(here):
    program(here / "bin/gcloud", GCLOUD)
    for version in ("3.10", "3.11", "3.12"):
        program(here / f"bin/fake{version}", PYTHON.replace("VERSION", version))
    identity = "-c user.name=test -c user.email=test@example.invalid"
    assert not shell("sh", "-c", f"git init; git add launch; git {identity} commit -m x").returncode
    (here / "configs").mkdir()
    (here / "configs/my own.py").write_text("uncommitted")
    return ["launch/tpu.sh", "pod", "zone", "--config=configs/my own.py"]


def test_a_tpu_host_checks_its_python_and_rebuilds_its_environment(here, tpu):
    assert "not Python 3.11" in error_line(shell(*tpu, PYTHON="fake3.10"))
    (here / "host/finish").touch()
    for version in ("3.11", "3.12"):
        result = shell(*tpu, PYTHON=f"fake{version}")
        assert (result.stdout, result.returncode) == (f"{version} uncommitted\n", 3)


def test_tpu_training_outlives_the_link_and_is_found_again(here, tpu, monkeypatch):
    monkeypatch.setenv("PYTHON", "fake3.11")
    # Under nohup the link would inherit an ignored SIGHUP, and never drop.
    mortal = ["env", "--default-signal=HUP", *tpu]
    link = subprocess.Popen(mortal, start_new_session=True, stdout=subprocess.DEVNULL)
    while not (here / "host/starts").exists() and link.poll() is None:
        time.sleep(0.02)
    os.killpg(link.pid, signal.SIGHUP)
    link.wait()
    assert "busy with --config" in error_line(shell(*tpu, "--config.seed=1"))
    again = subprocess.Popen(tpu, stdout=subprocess.PIPE, text=True)
    assert again.stdout.readline() == "3.11 uncommitted\n"
    (here / "host/finish").touch()
    assert again.wait() == 3
    assert (here / "host/starts").read_text() == (here / "host/installs").read_text() == "\n"
