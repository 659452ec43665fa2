"""Timing rivals in turns, until their ratios are known to within 5%."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

_ROUNDS_AT_A_TIME, _WITHIN = 10, 0.05
# After a call, onnxruntime's threads spin for some 35 ms and PyTorch's for 10, which would slow
# the next rival.
_PAUSE_SECONDS = 0.08


class Timings(NamedTuple):
    """Figures are geometric means, so that the ratio of two is the mean of the rounds' ratios."""

    rounds: dict[str, np.ndarray]  # each rival's seconds

    def seconds(self, name: str) -> float:
        return float(np.exp(np.log(self.rounds[name]).mean()))

    def margin(self, name: str, other: str) -> float:
        """Half the ratio's 95% interval, as a share. Rounds are paired, which cancels drift."""
        logs = np.log(self.rounds[name] / self.rounds[other])
        error = logs.std(ddof=1) / np.sqrt(len(logs))
        return float(np.expm1(stdtrit(len(logs) - 1, 0.975) * error))

    def ratio(self, name: str, other: str) -> str:
        if name == other:
            return ""
        return f"{self.seconds(name) / self.seconds(other):.3g} ± {self.margin(name, other):.1%}"


def compare(rivals: Mapping[str, Callable[[], object]], most_seconds: float) -> Timings:
    """Each is set against the first. After `most_seconds`, the margins are what they are."""
    # Every worker imports the caller, and JAX must not count towards PyTorch's memory.
    from turing_jax.evaluation.timing import alternate

    first, deadline = next(iter(rivals)), time.monotonic() + most_seconds
    alternate(rivals, 1)  # some libraries tune themselves in their second call
    found = Timings({name: np.empty(0) for name in rivals})
    while True:
        for name, more in alternate(rivals, _ROUNDS_AT_A_TIME, _PAUSE_SECONDS).items():
            found.rounds[name] = np.r_[found.rounds[name], more]
        if (
            max(found.margin(name, first) for name in rivals) <= _WITHIN
            or time.monotonic() > deadline
        ):
            return found
