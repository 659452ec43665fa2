import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pytest

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shown"), [("colab", "flagged"), ("spiral", "image/png")])
def test_notebooks_execute(name, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("TURING_SMALL", "1")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbclient.NotebookClient(
        notebook, timeout=400, resources={"metadata": {"path": tmp_path}}
    ).execute()
    last = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert shown in str(last.outputs)


@pytest.mark.parametrize("name", ["colab", "spiral"])
def test_the_install_cell_keeps_numpy_and_takes_a_second_upload(name, monkeypatch):
    calls, wheel = [], "turing_jax-0.1.0-py3-none-any"

    def pip(line, **_):
        calls.append(line)
        return SimpleNamespace(returncode=0)

    files = SimpleNamespace(upload=lambda: {f"{wheel} (1).whl": b""})
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(files=files))
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    monkeypatch.setattr("subprocess.run", pip)
    exec(nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4).cells[2].source, {})
    ((*_, package, _, constraints),) = calls
    assert package.endswith(f"/{wheel}.whl")
    assert f"numpy=={np.__version__}" in constraints.read_text().split()


def test_the_colab_notebook_clones_a_checkout_and_tests_the_claim_in_it(tmp_path, monkeypatch):
    calls = []

    def run(line, **options):
        calls.append([*map(str, line), str(options.get("cwd"))])
        (tmp_path / "checkout").mkdir(exist_ok=True)
        return SimpleNamespace(stdout="a table")

    monkeypatch.chdir(tmp_path)
    names = {"SOURCE": "git+file:///repo", "subprocess": SimpleNamespace(run=run), "sys": sys}
    exec(nbformat.read(ROOT / "notebooks/colab.ipynb", 4).cells[4].source, names | {"Path": Path})
    assert calls[0][3:5] == ["file:///repo", "checkout"]
    assert calls[1][2:] == ["benchmarks.claim", "--minutes=20", "checkout"]
