"""XLA's real GPU compiler, with no GPU. TURING_GPU_COMPILER names the folder that has it."""

import os
import re

import pytest

from tests.helpers import ROOT, command
from turing_jax.methods import METHODS

COMPILER = os.getenv("TURING_GPU_COMPILER", "")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not COMPILER, reason="see benchmarks/h100.py")]
VERDICTS = (
    "photos",
    "photos_large",
    "folder",
    "pretrained",
    "inspect",
    "inspect at 1,148",
    "cifar10",
)


@pytest.mark.parametrize("name", [*METHODS, *VERDICTS])
def test_it_compiles_for_one_h100_and_for_eight_within_its_memory(name):
    result = command("benchmarks.h100", COMPILER, "--backbone=resnet14", "--only", name, cwd=ROOT)
    plans = dict(re.findall(r" on (\d): ([\d.]+) GB", result.stdout))
    assert plans.keys() == {"1", "8"}, result.stderr
    assert all(0 < float(needs) < 4 for needs in plans.values())
