"""A module imports only from its own floor and those below. docs/architecture.md lists them."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter

import pytest

from tests.helpers import ROOT

FLOORS = [
    "errors grouping runtime",
    "config metrics models posthoc calibration data",
    "methods training",
    "heads",
    "kinds data.dataset",
    "serialization report",
    "evaluation export",
    "deploy",
    "experiment",
    "http serve review",
    "__init__ main commands",
]
FLOOR = {name: level for level, names in enumerate(FLOORS) for name in names.split()}


def imported(source):
    """Yield the names in turing_jax that a module imports, wherever in it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = f"{prefix}{alias.name}".split(".")
                if package == "turing_jax":
                    yield parts or ["__init__"]


def import_graph(package):
    """Each module's imports, as the modules that hold what they name."""
    sources = {
        tuple(
            part for part in path.relative_to(package).with_suffix("").parts if part != "__init__"
        ): path.read_text()
        for path in package.rglob("*.py")
    }

    def home(parts):
        return tuple(parts) if not parts or tuple(parts) in sources else home(parts[:-1])

    return {module: set(map(home, imported(source))) for module, source in sources.items()}


@pytest.mark.parametrize(
    "line",
    [
        "import turing_jax.deploy.predictor as p",
        "from turing_jax import deploy",
        "def f():\n from turing_jax.deploy.predictor import load",
    ],
)
def test_every_form_of_import_is_seen(line):
    assert [parts[0] for parts in imported(line)] == ["deploy"]


def floor_of(parts):
    return FLOOR.get(".".join(parts[:2]), FLOOR.get(parts[0] if parts else "__init__"))


GRAPH = import_graph(ROOT / "turing_jax")


def test_imports_go_down():
    upwards = {
        (module, name)
        for module, names in GRAPH.items()
        for name in names
        if floor_of(name) > floor_of(module)
    }
    assert not upwards


def reached_from(start):
    found, waiting = set(), [module for module in GRAPH if module[: len(start)] == start]
    while waiting:
        found.add(module := waiting.pop())
        waiting += GRAPH[module] - found
    return found


def test_calibration_knows_nothing_of_data_even_through_other_modules():
    assert ("posthoc", "scores") in (reached := reached_from(("calibration",)))
    assert not [module for module in reached if module[0] == "data"]


def test_only_loading_knows_of_earlier_formats():
    legacy = {module for module in GRAPH if module[:2] == ("serialization", "legacy")}
    importers = {module for module, names in GRAPH.items() if names & legacy} - legacy
    loading = {("serialization", "saved_model"), ("serialization", "model_files")}
    assert importers == {*loading, ("experiment", "run_folder")}


def test_no_folder_is_too_full_to_take_in():
    counts = Counter(path.parent for path in (ROOT / "turing_jax").rglob("*.py"))
    assert max(count for folder, count in counts.items() if folder.name != "detectors") <= 15


def test_no_modules_import_each_other(tmp_path):
    graphlib.TopologicalSorter(import_graph(ROOT / "turing_jax")).prepare()
    (tmp_path / "a.py").write_text("from turing_jax import b")
    (tmp_path / "b.py").write_text("def f():\n from turing_jax.a import g")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()


def test_importing_changes_no_process_wide_setting():
    program = """
import os, signal, sys, jax
state = lambda: (dict(jax.config.values), dict(os.environ), signal.getsignal(signal.SIGTERM))
import flax.nnx, orbax.checkpoint, sklearn
settings, *rest = state()
import turing_jax.experiment.api, turing_jax.main, turing_jax.commands.predict
assert (settings, *rest) == state()
assert 'turing' not in repr(sys.meta_path)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
