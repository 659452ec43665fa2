"""Parquet, and `predict --ray` on a local cluster."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from PIL import Image
from pyarrow.parquet import read_table

import turing_jax
from tests.helpers import TURING, command, digits, error_line, finish, start
from turing_jax.commands.predict import main
from turing_jax.errors import TuringError

FLAGS = ("--embed", "--explain", "--top=2", "--coverage=0.9")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Forty of mixed sizes and modes. The first is cut short, and the second past the limit."""
    folder = tmp_path_factory.mktemp("files")
    for row, image in enumerate(digits()[0][:40, ..., 0]):
        picture = Image.fromarray(image).resize((8 + row, 8 + 2 * row))
        picture.convert(["L", "RGB", "RGBA", "P"][row % 4]).save(folder / f"{row:02}.png")
    (folder / "00.png").write_bytes((folder / "39.png").read_bytes()[:90])
    Image.new("1", (200_001, 1)).save(folder / "01.png")
    os.rename(folder / "02.png", os.fsencode(folder) + b"/02\xe9.png")
    return folder


def assert_same_rows(found, expected):
    assert [list(row) for row in found] == [list(row) for row in expected]
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in theirs.items():
            if np.asarray(value).dtype.kind == "f":
                value = pytest.approx(value, rel=1e-3, abs=1e-4)
            assert ours[name] == value, name


def test_parquet_holds_the_rows_of_json_lines(tiny_run, files, tmp_path, monkeypatch):
    monkeypatch.setattr("turing_jax.commands.predict.tune", lambda **_: None)
    monkeypatch.setattr("turing_jax.report.verdicts._BYTES_IN_A_GROUP", 5000)
    monkeypatch.setattr("turing_jax.data.cache._AT_ONCE", 1)
    for name, given in {
        "a.parquet": files,
        "a.jsonl": files,
        "bad.parquet": files / "00.png",
    }.items():
        with pytest.raises(TuringError, match="inputs were not scored"):
            main([f"--model={tiny_run}", f"--output={tmp_path / name}", *FLAGS, str(given)])
    table, lines = read_table(tmp_path / "a.parquet"), (tmp_path / "a.jsonl").read_text()
    rows = [json.loads(line.replace("\\udce9", "\\\\udce9")) for line in lines.splitlines()]
    assert_same_rows(table.to_pylist(), rows)
    assert table.schema == read_table(tmp_path / "bad.parquet").schema
    embedded = turing_jax.load(tiny_run).embed([files / "39.png"])[0]
    np.testing.assert_allclose(table["embedding"][-1].as_py(), embedded, atol=1e-4)


def test_without_its_flag_nothing_imports_ray(tiny_run, files):
    line = [sys.executable, "-Ximporttime", "-m", TURING, "predict", f"--model={tiny_run}"]
    result = subprocess.run([*line, files / "39.png"], capture_output=True, text=True, check=True)
    assert " jax\n" in result.stderr and " ray\n" not in result.stderr


def _working(process):
    def is_at_work(child):
        return child.status() != "zombie" and "_Worker" in " ".join(child.cmdline())

    deadline = time.monotonic() + 200
    while time.monotonic() < deadline and process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        try:
            if found := [c for c in children if is_at_work(c) and ".submit" in c.cmdline()[0]]:
                return found[0], children
        except psutil.Error:
            continue
        time.sleep(0.02)
    pytest.fail(f"no worker was seen at work: {finish(process).stderr}")


@pytest.mark.slow
def test_a_private_cluster_gives_each_row_once_though_a_worker_is_killed(tiny_run, files, tmp_path):
    np.save(tmp_path / "more.npy", np.tile(digits()[0], (20, 1, 1, 1)))
    line = TURING, "predict", f"--model={tiny_run}", *FLAGS, files, "more.npy"
    assert "2 of " in error_line(command(*line, "--output=one.parquet", cwd=tmp_path))
    (tmp_path / "ray.parquet").write_text("of an earlier call")
    process = start(*line, "--output=ray.parquet", "--ray", cwd=tmp_path)
    worker, children = _working(process)
    alive = [child for child in children if child.is_running() and child.status() != "zombie"]
    hosts = {c.laddr.ip for p in alive for c in p.net_connections() if c.status == "LISTEN"}
    scripts = [os.path.basename(word) for child in alive for word in child.cmdline()[:3]]
    worker.send_signal(signal.SIGKILL)
    assert "2 of " in error_line(finish(process))
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "dashboard.py" not in scripts
    found, expected = (read_table(tmp_path / f"{name}.parquet") for name in ("ray", "one"))
    assert found.schema == expected.schema
    assert_same_rows(found.to_pylist(), expected.to_pylist())


@pytest.mark.slow
def test_one_cpu_finishes_with_one_worker_and_refuses_two(tiny_run, files, monkeypatch):
    monkeypatch.setenv("NPROC", "1")
    line = TURING, "predict", f"--model={tiny_run}", "--ray", "--format=jsonl", files
    assert "room for 1 workers, not 2" in error_line(command(*line, "--workers=2"))
    rows = [json.loads(row) for row in command(*line).stdout.splitlines()]
    assert [bool(row["error"]) for row in rows] == [True] * 2 + [False] * 38


@pytest.mark.slow
def test_a_running_cluster_is_joined_and_left_running(tiny_run, files, tmp_path):
    line = [TURING, "predict", f"--model={tiny_run}", "--ray", "--format=csv", "39.png"]
    (tmp_path / "host.py").write_text(f"""
import subprocess, sys
from turing_jax.deploy.ray_predict import LOCAL, cluster
with cluster(LOCAL, None):
    import ray
    address = "--ray-address=" + ray.get_runtime_context().gcs_address
    subprocess.run([sys.executable, "-m", *{line}, address], cwd="{files}", check=True)
    print(len(ray.nodes()), "node")
""")
    result = command("host", cwd=tmp_path)
    assert (
        f"\n39.png,{turing_jax.load(tiny_run).predict([files / '39.png']).prediction[0]},"
        in result.stdout
    )
    assert result.stdout.endswith("1 node\n"), result.stderr
