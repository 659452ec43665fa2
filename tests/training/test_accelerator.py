"""The limits of `benchmarks.accelerator` pass rounding, and fail real faults."""

import numpy as np
import pytest

from benchmarks import accelerator, agreement
from benchmarks.accelerator import largest_error, step_checks
from tests.helpers import digits, tiny
from turing_jax import load
from turing_jax.training.checkpoints import Checkpoints


@pytest.fixture(autouse=True)
def small_network(monkeypatch):
    settings = {"train.epochs": 2, "train.batch_size": 64}
    monkeypatch.setattr(
        agreement, "_config", lambda _, dtype: tiny(settings | {"model.dtype": dtype})
    )


def test_a_step_that_is_too_short_or_partly_lost_fails(tmp_path):
    expected = agreement.one_step("turing", "float32", tmp_path / "expected")
    for dtype in accelerator.STEP_LIMITS:
        update = agreement.one_step("turing", dtype, tmp_path / dtype)["update"]

        def passed(found, dtype=dtype):
            checks = step_checks("turing", dtype, {"update": found}, expected)
            return [largest_error(ours, theirs) <= limit for _, ours, theirs, limit in checks]

        assert passed(update) == [True, True]
        assert passed(0.6 * update) == passed(np.nan * update) == [False, False]
        assert not passed(0.9 * update)[1] and not passed(update[::-1])[0]


def test_a_resumed_run_that_lost_its_momentum_fails(tmp_path, monkeypatch):
    whole, latest = agreement.eight_steps(tmp_path / "whole", False), Checkpoints.latest
    assert largest_error(agreement.eight_steps(tmp_path / "cut", True), whole) == 0

    def forgetful(self):
        saved = latest(self)
        return saved and {name: 0 * v if "trace" in name else v for name, v in saved.items()}

    monkeypatch.setattr(Checkpoints, "latest", forgetful)
    assert (
        largest_error(agreement.eight_steps(tmp_path / "lost", True), whole)
        > accelerator.RESUME_LIMIT
    )


def test_scores_from_pixels_of_five_bits_fail(tiny_run):
    expected, coarse = agreement.scores(tiny_run), load(tiny_run).scores(digits()[0] & 0b11111000)
    assert largest_error(coarse, expected) > accelerator.SCORE_LIMIT
