"""The head of a trained network: uint8 pixels in, evidence and the method's scores out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, UInt8

from turing_jax.calibration import fused
from turing_jax.calibration.temperature import fit_temperature
from turing_jax.calibration.verdict import SCORE, HeadOutputs
from turing_jax.data.samples import Samples
from turing_jax.data.splits import by_group
from turing_jax.errors import warn
from turing_jax.grouping import limit
from turing_jax.heads.forward import Batch, BatchedForward
from turing_jax.heads.scorer import DETECTORS_INPUT, RAW_OUTPUTS, Description, Fitting, Head
from turing_jax.methods.base import Method, Outputs
from turing_jax.methods.turing.laplace import fitting_posteriors
from turing_jax.models.gp import GaussianProcess, LinearHead
from turing_jax.models.layers import fold, normalise
from turing_jax.models.state import Arrays, Fixed, get_arrays, stored_as, with_arrays
from turing_jax.posthoc import scores
from turing_jax.posthoc.density import (
    Gaussians,
    Moments,
    channel_statistics,
    least_distance,
    pixel_statistics,
)
from turing_jax.posthoc.scores import msp
from turing_jax.runtime.devices import local_mesh, make_mesh, on_cpu

EARLY_OUTPUTS = ("prediction", "confidence", "head")

_FEWEST_TO_FIT_ON, _MOST_STANDING_IN = 8, 1000  # with fewer held out, training images stand in
_MOST_HEAD_LOGITS, _ENOUGH_TO_TUNE = 2**24, 256  # with very many classes, memory bounds the count
_MOST_HEAD_BYTES_TO_COPY = 2**26
_AFTER_THE_COVARIANCE = ("logits", "exit_logits", "exit_variances")


class EarlyExit(nnx.Module):
    """Stops at the first confident exit. It takes one image, since a batch stops as a whole."""

    def __init__(
        self, method: Method, mean: tuple[float, ...], std: tuple[float, ...], threshold: float
    ) -> None:
        self.method, self.mean, self.std = method, mean, std
        self.threshold = Fixed(np.array([threshold], np.float32))

    def __call__(self, pixels: UInt8[Array, "1 height width channels"]) -> dict[str, Array]:
        with jax.default_matmul_precision("highest"):
            return self._from(0, normalise(pixels, self.mean, self.std), {})

    def _from(self, head: int, x: Array, best: dict[str, Any]) -> dict[str, Array]:
        """`best` is the answer of the most confident head so far."""
        x, logits = self.method.advance(head, x)
        answer = logits.argmax(-1), 1 - msp(logits), jnp.full(1, head)
        own = dict(zip(EARLY_OUTPUTS, answer, strict=True))
        if best:
            kept = best["confidence"] >= own["confidence"]
            own = {name: jnp.where(kept, best[name], own[name]) for name in own}
        if head == len(self.method.heads()) - 1:
            return own
        confident = own["confidence"][0] >= self.threshold.get_value()[0]
        return jax.lax.cond(confident, lambda: own, lambda: self._from(head + 1, x, own))


def mesh_of(method: Method, whole: Mesh) -> Mesh:
    """With thousands of classes, a copy of the heads for each core costs more than it saves."""
    if not on_cpu() or jax.process_count() > 1:
        return whole
    arrays = jax.tree.leaves([get_arrays(head) for head in method.heads()])
    size = sum(np.asarray(array).nbytes for array in arrays)
    return local_mesh(1) if size > _MOST_HEAD_BYTES_TO_COPY else whole


def halves_of(holdout: Samples) -> list[Samples]:
    """The first fits the method and the scales. The second only calibrates."""

    def halved(labels: np.ndarray) -> list[np.ndarray]:
        return np.split(np.arange(len(labels)), [len(labels) // 2])

    return [holdout.select(rows) for rows in by_group(holdout.labels, holdout.groups, halved)]


def _variances(outputs: Outputs) -> Array:
    """A head that is no GP has none."""
    zeros = jnp.zeros_like(outputs.logits[:, 0])
    return jnp.stack([zeros if h.variance is None else h.variance for h in outputs.heads], axis=1)


class Network(Head):
    """Its arrays are empty until `fit` or a saved model fills them."""

    array_keys = stored_as("method", "densities", "scaling")
    reported = ("logits", "head_predictions", "head_confidences")

    def __init__(self, method: Method, description: Description) -> None:
        fold(method)
        method.set_attributes(
            lambda _, node: isinstance(node, Method) and hasattr(node, "backbone"),
            dtype=description.dtype,
        )
        self.method = method
        self.mean, self.std = description.mean, description.std
        self.image_shape = description.reader.shape
        self.full_precision = description.dtype != "auto"
        for head in self.gp_heads().values():
            head.set_covariance_root(np.zeros((head.phases.shape[0], 1), np.float32))
        self.constants, last = description.constants, len(method.stage_names) - 1
        taps = sorted({round(depth * last) for depth in self.constants.depths})
        self.depths = tuple(method.stage_names[tap] for tap in taps)
        self.densities = nnx.List([Arrays() for _ in range(1 + len(taps))])
        self.sources = ("pixels", *self.depths, "heads")
        self.gates = (self.constants.gate,) * len(self.densities)
        scaled = description.config.posthoc.temperature
        self.scaling = Arrays(**{"temperature": np.ones(1)} if scaled else {})
        self.offers = (*RAW_OUTPUTS, "stages", "head")
        if self.last_layer():
            self.offers += ("last_layer",)
        self.exit_stages = tuple(method.stage_names[at] for at in getattr(method, "positions", ()))
        self.offers += ("exit_features",) * bool(self.exit_stages)

    @property
    def score_names(self) -> tuple[str, ...]:
        def own(arrays: dict[str, Array], x: Array) -> dict[str, Array]:
            method = with_arrays(self.method, arrays)
            return method.scores(method(x))

        x = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32)
        scaled = ["msp_scaled"] if self.scaling.all() else []
        names = jax.eval_shape(own, get_arrays(self.method), x)
        return (*names, *scaled)

    def gp_heads(self) -> dict[int, GaussianProcess]:
        heads = enumerate(self.method.heads())
        return {index: head for index, head in heads if isinstance(head, GaussianProcess)}

    def last_layer(self) -> dict[str, Any]:
        """The weights and bias of the linear layer that the features' head ends in, if it does."""
        head = self.method.heads()[self.method.feature_head()]
        if not isinstance(head, GaussianProcess | LinearHead):
            return {}
        return {"weights": head.output.kernel.get_value(), "bias": head.output.bias.get_value()}

    def _for_detectors(self, outputs: Outputs) -> dict[str, Any]:
        index = self.method.feature_head()
        phi, as_odds = outputs.heads[index].random_features, self.method.as_odds
        head: Any = self.method.heads()[index]
        return {
            "features": outputs.features,
            "logits": as_odds(outputs.heads[index].logits),
            "exit_logits": jnp.stack([as_odds(each.logits) for each in outputs.heads], axis=1),
            "exit_variances": _variances(outputs),
            "exit_features": [outputs.stages[name].mean((1, 2)) for name in self.exit_stages],
            "stages": list(outputs.stages.values()),
            "last_layer": {"inputs": outputs.features if phi is None else phi} | self.last_layer(),
            "head": lambda features: as_odds(head(features).logits),
        }

    def __call__(self, pixels: UInt8[Array, "batch height width channels"]) -> dict[str, Any]:
        """Return everything, with the batch first. A compiled caller pays for what it keeps."""
        with jax.default_matmul_precision("highest" if self.full_precision else "default"):
            outputs = self.method(normalise(pixels, self.mean, self.std))
        with jax.default_matmul_precision("highest"):
            return self._score(pixels, outputs)

    def _score(self, pixels: Array, outputs: Outputs) -> dict[str, Any]:
        maps = (outputs.stages[name] for name in self.depths)
        statistics = [pixel_statistics(pixels, self.constants.pixel_scales)]
        statistics += [channel_statistics(each, self.constants.channels) for each in maps]
        distances = [
            least_distance(Gaussians.of(fitted.all()), x) if fitted.all() else x[:, 0] ** 2
            for fitted, x in zip(self.densities, statistics, strict=True)
        ]
        raw_evidence = fused.gather(distances, self.method.head_energy(outputs))
        prediction = self.method.prediction(outputs)
        own, given = self.method.scores(outputs), self._for_detectors(outputs)
        if self.scaling.all():
            own["msp_scaled"] = scores.msp(outputs.logits / self.scaling["temperature"][0])
        head_logits = jnp.stack([head.logits for head in outputs.heads], axis=1)
        return {
            **{SCORE + name: values for name, values in own.items()},
            **HeadOutputs(raw_evidence, self.method.class_logits(outputs), prediction).named(),
            **{DETECTORS_INPUT + name: value for name, value in given.items()},
            "last_inputs": given["last_layer"]["inputs"],
            "features": outputs.features,
            "logits": outputs.logits,
            "phi": [outputs.heads[index].random_features for index in self.gp_heads()],
            "statistics": statistics,
            "exit_logits": head_logits,
            "exit_variances": given["exit_variances"],
            "head_predictions": head_logits.argmax(-1),
            "head_confidences": 1 - scores.msp(head_logits),
        }

    def facts(self) -> dict[str, Any]:
        scaling = {name: float(value[0]) for name, value in self.scaling.all().items()}
        return {"heads": self.method.head_facts(), "work": self.method.work(), **scaling}

    def leaving_early(self, threshold: float) -> nnx.Module:
        if not self.method.work():
            return super().leaving_early(threshold)
        return EarlyExit(self.method, self.mean, self.std, threshold)

    def mesh(self) -> Mesh:
        return mesh_of(self.method, make_mesh(jax.devices()))

    def _fit_training_set(self, fitting: Fitting) -> None:
        """Posteriors, densities and detectors, in memory that does not grow with the set."""
        train, config, detectors = fitting.dataset.train, fitting.config, fitting.detectors
        heads = list(self.gp_heads().values())
        moments = [Moments(len(fitting.dataset.class_names)) for _ in self.densities]
        needs = {need: DETECTORS_INPUT + need for need in sorted(detectors.needs - {"head"})}
        needs |= {"last_layer": "last_inputs"} if "last_layer" in needs else {}
        wanted = ["phi", "statistics", *needs.values()]
        run = BatchedForward(self, wanted, config.eval.batch_size, self.mesh())

        def for_detectors(batch: Batch) -> Batch:
            given = {need: batch[name] for need, name in needs.items()}
            return given | {"last_layer": {"inputs": given.get("last_layer")} | self.last_layer()}

        # A GP's logits shrink by a variance that the first pass has yet to fit, so detectors that
        # learn from either get a second one.
        twice = bool(heads) and any(map(detectors.learns_from, _AFTER_THE_COVARIANCE))
        with detectors.fitting(train.labels, config.posthoc.bank_size) as add_to_detectors:
            with fitting_posteriors(heads) as add_to_posteriors:
                for rows, batch in run.batches(train.images, "fitting"):
                    add_to_posteriors(batch["phi"])
                    for sums, statistics in zip(moments, batch["statistics"], strict=True):
                        sums.add(statistics, train.labels[rows])
                    if not twice:
                        add_to_detectors(rows, for_detectors(batch))
            if twice:
                run.refresh()
                for rows, batch in run.batches(train.images, "detectors"):
                    add_to_detectors(rows, for_detectors(batch))
        for density, sums in zip(self.densities, moments, strict=True):
            density.put(**sums.fit().arrays())

    def fit(self, fitting: Fitting) -> tuple[Samples, None]:
        self._fit_training_set(fitting)
        dataset, posthoc = fitting.dataset, fitting.config.posthoc
        size = fitting.config.eval.batch_size
        tuning, calibrating = halves_of(dataset.holdout)
        if few := len(set(tuning.groups)) < _FEWEST_TO_FIT_ON:
            held_out = len(dataset.holdout)
            warn(f"the hold-out has only {held_out} images, so training images weight the exits")
            tuning = dataset.train.select(limit(len(dataset.train), _MOST_STANDING_IN))
            calibrating = dataset.holdout
        logits_each = len(self.method.heads()) * len(dataset.class_names)
        tuning = tuning.select(slice(max(_ENOUGH_TO_TUNE, _MOST_HEAD_LOGITS // logits_each)))
        tuned = self.score(tuning, tuning.images, size, ("exit_logits", "logits"))
        self.method.fit_holdout(tuned.extra["exit_logits"].swapaxes(0, 1))
        if posthoc.temperature:
            self.scaling.put(temperature=[fit_temperature(tuned.extra["logits"], tuning.labels)])
        held = self.score(calibrating, calibrating.images, size)
        if calibrating.sketches is not None:  # a published set is taken as it is
            held = held.without_outliers(dataset.exclusions, "hold-out")
            tuned = tuned if few else tuned.without_outliers(dataset.exclusions, "hold-out")
        self.calibrate(
            fitting,
            held,
            tuning=None if few else tuned.calibration_set(),
            scale_temperature=posthoc.temperature or len(dataset.train) < posthoc.temperature_below,
        )
        return dataset.train, None
