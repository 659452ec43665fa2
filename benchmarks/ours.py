"""The product's own step, loop, predictor and later stages, on random CIFAR-sized images."""

import contextlib
import io
import queue
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from benchmarks.workers import Job, peak_megabytes
from turing_jax.calibration.verdict import SCORE
from turing_jax.config import base_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.ood import OodPart
from turing_jax.data.readers import Pictures
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.deploy.prediction import VERDICT_OUTPUTS
from turing_jax.evaluation.evaluate import Evaluator, evaluate
from turing_jax.evaluation.timing import one_batch, plain_network
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.network import Network
from turing_jax.heads.scorer import Description
from turing_jax.kinds import build_scorer, network_scorer
from turing_jax.models.resnet import LAYOUTS
from turing_jax.runtime.devices import local_mesh, make_mesh, mesh_for, on_cpu
from turing_jax.runtime.process import tune
from turing_jax.serialization.saved_model import ModelState
from turing_jax.training.checkpoints import Checkpoints
from turing_jax.training.feed import Augmentation, Feed
from turing_jax.training.loop import train

SHAPE, CLASSES = (32, 32, 3), 10
MEAN, STD = (0.5,) * 3, (0.25,) * 3


def _describe(backbone: str, settings: dict[str, Any]) -> Description:
    config = override(base_config(), {"model.backbone": backbone, **settings})
    return Description(config, list(range(CLASSES)), Pictures(SHAPE), MEAN, STD)


def _random_part(count: int) -> Samples:
    rng = np.random.default_rng(count)
    pixels = rng.integers(0, 256, (count, *SHAPE), np.uint8)
    return Samples(Images(pixels), rng.integers(0, CLASSES, count))


def _facts(backbone: str, method: Any) -> dict[str, Any]:
    layout = {name: getattr(LAYOUTS[backbone], name) for name in ("blocks", "width", "bottleneck")}
    return {
        "library": f"jax {jax.__version__} on {jax.devices()[0].device_kind}",
        "layout": layout | {"exits": method.positions},
        "parameters": sum(p.size for p in jax.tree.leaves(nnx.state(method, nnx.Param))),
    }


def _device_megabytes() -> float:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e6


class _PacedFeed(Feed):
    """Lets the training loop, in a thread of its own, go on by one dispatch at a time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.allowed = threading.Semaphore(0)
        self.done: queue.Queue[BaseException | None] = queue.Queue()

    def blocks(self, first_step: int) -> Iterator[tuple[jax.Array, jax.Array]]:
        for block in super().blocks(first_step):
            self.allowed.acquire()
            yield block
            # On an accelerator the loop runs ahead, into the rival's turn.
            jax.block_until_ready([] if on_cpu() else jax.live_arrays())
            self.done.put(None)

    def advance(self) -> None:
        self.allowed.release()
        if error := self.done.get():
            raise error


def training(backbone: str, batch_size: int) -> Job:
    """`run` is one dispatch of the real loop, with its feed, progress bar and checkpoints."""
    tune(device_per_core=True)
    # The first call then includes the compilation, which is one of the figures.
    jax.config.update("jax_enable_compilation_cache", False)
    description = _describe(backbone, {"train.batch_size": batch_size, "train.epochs": 10_000})
    config, method, part = (
        description.config,
        description.build_method(),
        _random_part(32 * batch_size),
    )
    feed = _PacedFeed(part.images, part.labels, config, mesh_for(batch_size))
    augment = Augmentation(True, config.data.crop, config.data.cutout, MEAN, STD)

    def loop() -> None:
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                train(method, feed, augment, config, Checkpoints(Path(tempfile.mkdtemp())))
        except Exception as error:
            feed.done.put(error)

    threading.Thread(target=loop, daemon=True).start()
    facts = _facts(backbone, method) | {"steps": feed.steps_per_dispatch}
    return Job({"run": feed.advance}, facts, _device_megabytes)


def predicting(backbone: str, batch_size: int) -> Job:
    tune(device_per_core=False)
    description = _describe(backbone, {})
    method = description.build_method()
    facts, scorer = _facts(backbone, method), network_scorer(method, description)
    assert isinstance(network := scorer.head, Network)
    # Fitted arrays at their real sizes; their values do not affect the time.
    for head in network.gp_heads().values():
        head.set_covariance_root(np.eye(head.phases.shape[0], dtype=np.float32))
    scorer.verdict.state.put(calibration=np.zeros(2500))
    sample = BatchedForward(scorer, ["statistics"], 1, local_mesh(1)).batches(
        _random_part(1).images
    )
    for density, x in zip(network.densities, next(sample)[1]["statistics"], strict=True):
        density.put(origin=x[0], whitener=np.eye(x.size), centres=np.ones((CLASSES, x.size)))
    shape = (batch_size, *SHAPE)
    calls = {
        "plain": one_batch(plain_network(description), shape, (SCORE + "msp",)),
        "turing": one_batch(scorer, shape, (SCORE + "turing",)),
        "fused": one_batch(scorer, shape, VERDICT_OUTPUTS),
    }
    return Job(dict(calls), facts, _device_megabytes)


def later_stages(counts: tuple[int, ...]) -> Job:
    """A call for each count: fit on that many images, and evaluate on as many again."""
    tune(device_per_core=True)
    description = _describe("resnet14", {})
    config, mesh = description.config, make_mesh(jax.devices())

    def stages(count: int) -> float:
        parts = {"train": _random_part(count), "test": _random_part(count // 2)}
        dataset, scorer = load_dataset(config, Source(parts.get)), build_scorer(description)
        encode, test = scorer.encoder.for_samples(config.eval.batch_size), dataset.test
        scorer.fit(dataset, config, encode)
        evaluator = Evaluator(
            ModelState(description, scorer, dataset.seen), encode, config.eval.batch_size, mesh
        )
        evaluate(evaluator, test, {"noise": [OodPart("", test)]})
        return peak_megabytes()

    return Job({str(count): partial(stages, count) for count in counts})
