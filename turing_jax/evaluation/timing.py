"""Measuring run time on a machine whose speed drifts: the rivals take turns."""

import dataclasses
import time
from collections.abc import Callable, Mapping

import numpy as np

from turing_jax.calibration.verdict import SCORE
from turing_jax.config import override
from turing_jax.data.samples import Images
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description, Scorer
from turing_jax.kinds import build_scorer
from turing_jax.runtime.devices import local_mesh


def alternate(
    rivals: Mapping[str, Callable[[], object]], rounds: int, pause: float = 0
) -> dict[str, np.ndarray]:
    """Return each rival's seconds in every round. Each must have been called once already."""
    seconds = {name: np.empty(rounds) for name in rivals}
    # Shuffled: in a fixed pattern, some rivals would always find the caches as they left them.
    names, rng = list(rivals), np.random.default_rng(0)
    for number in range(rounds):
        rng.shuffle(names)
        for name in names:
            time.sleep(pause)
            start = time.perf_counter()
            rivals[name]()
            seconds[name][number] = time.perf_counter() - start
    return seconds


def one_batch(
    scorer: Scorer, shape: tuple[int, ...], wanted: tuple[str, ...]
) -> Callable[[], object]:
    """Return a compiled call that predicts one batch of this shape, as the predictor does."""
    images = Images(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    run = BatchedForward(scorer, ("prediction", *wanted), shape[0], local_mesh(1))
    run(images)
    return lambda: run(images)


def plain_network(description: Description) -> Scorer:
    """The same backbone under one linear head. Its weights do not affect its speed."""
    config = override(description.config, {"method": "dnn"})
    return build_scorer(dataclasses.replace(description, config=config))


def relative_run_time(scorer: Scorer, description: Description, rounds: int = 9) -> float:
    """The time for a batch with the method's own score, over the plain network's (Table 4)."""
    config = description.config
    shape = (config.eval.batch_size, *description.reader.shape)
    own = config.method if config.method in scorer.score_names else "fused"
    own = "msp" if config.method == "dnn" else own
    rivals = {
        "method": one_batch(scorer, shape, (SCORE + own,)),
        "plain": one_batch(plain_network(description), shape, (SCORE + "msp",)),
    }
    seconds = alternate(rivals, rounds)
    return float(np.median(seconds["method"] / seconds["plain"]))
