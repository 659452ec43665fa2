"""The parts of every model: an encoder, a head, a verdict and detectors, traced as one function."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from turing_jax.calibration.outliers import far_out
from turing_jax.calibration.verdict import (
    HEAD_OUTPUTS,
    PRODUCT,
    SCORE,
    CalibrationSet,
    Constants,
    HeadOutputs,
    Verdict,
)
from turing_jax.config import Config
from turing_jax.data.readers import Reader
from turing_jax.data.samples import ClassName, ExclusionLog, Images, Samples
from turing_jax.data.splits import Dataset
from turing_jax.errors import TuringError
from turing_jax.grouping import limit
from turing_jax.heads.forward import BatchedForward
from turing_jax.methods import method_class
from turing_jax.methods.base import Blueprint, Method
from turing_jax.models.state import Arrays, stored_as
from turing_jax.posthoc.detectors import DETECTORS, applicable
from turing_jax.posthoc.detectors.base import Detector, Setup
from turing_jax.posthoc.neighbours import nearest
from turing_jax.runtime.devices import local_mesh

NEAREST = 3
AddBatch = Callable[[slice, Mapping[str, Any]], None]

Encode = Callable[[Samples, str], Images]  # the text names a progress bar
Encoded = tuple[Samples, Images]  # with what the encoder made of them
DETECTORS_INPUT = "detectors/"
# Every head gives these, and offers them to detectors.
RAW_OUTPUTS = ("logits", "features", "exit_logits", "exit_variances")
_FAR_EVIDENCE = 6.0  # deviations, past which a held-out image is an outlier


@dataclass(frozen=True)
class Description:
    """What a model's arrays do not say about it."""

    config: Config
    class_names: list[ClassName]
    reader: Reader
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # Of the backbone's products in scoring. Under solved exits it is the setting model.dtype.
    dtype: str = "float32"
    probe: tuple[float, ...] = ()  # identifies the code of an own backbone
    constants: Constants = Constants()
    products: tuple[str, ...] = ()  # of inspection, if there are several
    stored: bool = False  # whether it was read from a model, whose arrays then follow

    def blueprint(self, backbone: nnx.Module | None = None) -> Blueprint:
        rng = np.random.default_rng([self.config.seed, 0])
        return Blueprint(self.config, self.reader.shape, len(self.class_names), rng, backbone)

    def build_method(self, backbone: nnx.Module | None = None) -> Method:
        return method_class(self.config.method)(self.blueprint(backbone))


class DetectorSet(nnx.Module):
    """A model's detectors, with their states. They share every pass."""

    def __init__(self, setup: Setup, names: Iterable[str]) -> None:
        self.classes, self.neighbours = setup
        self.names = tuple(names)
        for name in self.names:
            setattr(self, name, Arrays())

    def _new(self, name: str) -> Detector:
        return DETECTORS[name](Setup(self.classes, self.neighbours))

    @property
    def needs(self) -> set[str]:
        return {need for name in self.names for need in DETECTORS[name].needs}

    @property
    def remembers(self) -> bool:
        """Whether it keeps training embeddings, and so gives the output `nearest`."""
        return "knn" in self.names

    def learns_from(self, need: str) -> bool:
        kinds = [DETECTORS[name] for name in self.names]
        return any(need in kind.needs and kind.add is not Detector.add for kind in kinds)

    @contextlib.contextmanager
    def fitting(self, labels: np.ndarray, bank_size: int) -> Iterator[AddBatch]:
        """Yield a function that takes the training set's batches. At the end, all are fitted."""
        detectors = {name: self._new(name) for name in self.names}
        sampled = np.zeros(len(labels), bool)
        sampled[limit(len(labels), bank_size)] = True

        def add(rows: slice, batch: Mapping[str, Any]) -> None:
            for detector in detectors.values():
                given = {need: batch[need] for need in detector.needs if need != "head"}
                detector.add(given | {"labels": labels[rows], "sampled": sampled[rows]})

        yield add
        for name, detector in detectors.items():
            setattr(self, name, Arrays(**detector.fitted()))

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        """Those with nothing fitted yet are left out."""
        found = {}
        for name in self.names:
            detector, state = self._new(name), getattr(self, name).all()
            if state or type(detector).fitted is Detector.fitted:
                given = {need: batch[need] for need in detector.needs}
                found[SCORE + name] = detector.score(state, given)
            if name == "knn" and state:
                # One more, since a training image's own row comes first.
                found["nearest"] = nearest(state["bank"], batch["features"], NEAREST + 1)
        return found


class Encoder(nnx.Module):
    """What is fixed in front of a head, so that it can be cached. This one passes its input on."""

    heavy = False  # whether it is worth compiling well, however few the images

    def __call__(self, x: Any) -> dict[str, Array]:
        return {"embedding": x}

    def load_weights(self, config: Config) -> None:
        """Take the pretrained weights that the config names."""

    def batch_size(self, wanted: int) -> int:
        return wanted

    def for_samples(self, batch_size: int, owner: Path | None = None) -> Encode:
        """With an `owner`, results are cached while their own files, or else that path, exist."""
        return lambda samples, _: samples.images


@dataclass(frozen=True)
class Scored:
    """Samples with what a head made of them, in a fit that had not seen them."""

    samples: Samples
    head: HeadOutputs
    extra: dict[str, np.ndarray]  # further outputs, by name
    odd: Any = ()  # true for those that are unlike all others, and were learnt all the same

    def select(self, rows: np.ndarray) -> "Scored":
        extra = {name: values[rows] for name, values in self.extra.items()}
        return Scored(self.samples.select(rows), self.head.select(rows), extra)

    def __add__(self, other: "Scored") -> "Scored":
        extra = {name: np.r_[values, other.extra[name]] for name, values in self.extra.items()}
        return Scored(self.samples + other.samples, self.head.joined(other.head), extra)

    def fair(self) -> "Scored":
        """Those from which a rate may be stated."""
        return self.select(np.flatnonzero(~self.samples.train_only | self.samples.sampled))

    def without_outliers(
        self, exclusions: ExclusionLog, where: str, deviations: float = _FAR_EVIDENCE
    ) -> "Scored":
        samples, kinds = self.samples, self.extra.get(PRODUCT, self.samples.labels)
        far = far_out(self.head.raw_evidence, kinds, samples.groups, deviations)
        far &= ~samples.reviewed
        exclusions.add(samples.names[far], where, "outlier")
        return self.select(np.flatnonzero(~far))

    def calibration_set(self) -> CalibrationSet:
        samples = self.samples
        return CalibrationSet(self.head, samples.labels, samples.groups, samples.copies)


class Fitting(NamedTuple):
    """What a head is fitted with. It reads no test or OOD image."""

    dataset: Dataset
    config: Config
    encode: Encode
    detectors: DetectorSet
    verdict: Verdict


class Head(nnx.Module):
    """What is fitted on an encoder's output."""

    sources: tuple[str, ...]  # of the evidence; the last is ungated
    gates: tuple[float, ...]  # for each but the last
    offers: tuple[str, ...]  # to detectors
    reported: tuple[str, ...] = ()  # further outputs that an evaluation reads
    verdict_class = Verdict
    outlier_deviations = _FAR_EVIDENCE

    def __call__(self, x: Any) -> dict[str, Any]:
        """Return the `HeadOutputs`, own scores and inputs for detectors, with the batch first."""
        raise NotImplementedError

    @property
    def score_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def fit(self, fitting: Fitting) -> tuple[Samples, Scored | None]:
        """Fit itself, the detectors and the verdict, with no gradients.

        Return what they learnt from, and if it is known, what it would say of each without it.
        """
        raise NotImplementedError

    def recalibrate(
        self, verdict: Any, held: Scored, encoded: Images, strays: Encoded, batch_size: int
    ) -> None:
        """Fit the verdict anew, on a site's ordinary images. Its strays count as errors."""
        ordinary, traffic = held.calibration_set(), None
        if strays[0]:
            unknown = self.score(*strays, batch_size).calibration_set()
            traffic = ordinary + replace(unknown, labels=np.full(len(unknown.labels), -1))
        verdict.fit(ordinary, traffic=traffic)

    def facts(self) -> dict[str, Any]:
        """For the report: of the `heads`, the `work` up to each, and a `temperature`."""
        return {"heads": {"weight": []}, "work": []}

    def leaving_early(self, threshold: float) -> nnx.Module:
        raise TuringError(
            "this model cannot stop early: that needs method=turing, on a ResNet or the MLP"
        )

    def mesh(self) -> Mesh:
        """The devices that a run fits and tests it on."""
        return local_mesh()

    def score(
        self, samples: Samples, encoded: Images, batch_size: int, extra: Iterable[str] = ()
    ) -> Scored:
        run = BatchedForward(self, (*HEAD_OUTPUTS, *extra), batch_size, self.mesh())
        found = run(encoded, "calibrating")
        return Scored(samples, HeadOutputs.of(found), {name: found[name] for name in extra})

    def calibrate(
        self, fitting: Fitting, held: Scored, left_out: Scored | None = None, **options: Any
    ) -> None:
        """Fit the verdict on `held`, any unlabelled validation split, and the traffic's sample.

        `left_out` has all that the head has learnt of that sample.
        """
        dataset, calibrating = fitting.dataset, held.fair().calibration_set()

        def scored(samples: Samples, label: str) -> Scored:
            encoded = fitting.encode(samples, label)
            return self.score(samples, encoded, fitting.config.eval.batch_size)

        if dataset.ordinary:
            more = scored(dataset.ordinary, "validation")
            calibrating += more.without_outliers(dataset.exclusions, "validation").calibration_set()
        learnt, sample = left_out or held, dataset.traffic
        learnt = learnt.select(np.flatnonzero(learnt.samples.sampled))
        traffic, hashes = learnt.calibration_set(), learnt.samples.hashes
        if unlearnt := sample.select(~np.isin(sample.hashes, hashes)):
            fresh = scored(unlearnt, "the sample").calibration_set()
            traffic, hashes = traffic + fresh, np.r_[hashes, unlearnt.hashes]
            calibrating += fresh.select(fresh.labels >= 0)
        places = {each: row for row, each in enumerate(hashes.tolist())}
        traffic = traffic.select(np.array([places[each] for each in sample.hashes.tolist()], int))
        options["traffic"] = traffic if dataset.has_met_traffic else None
        fitting.verdict.fit(calibrating, dataset.new_classes, **options)


class Scorer(nnx.Module):
    array_keys = stored_as("encoder", "head", "verdict", "detectors")

    def __init__(
        self, encoder: Encoder, head: Head, verdict: Verdict, detectors: DetectorSet
    ) -> None:
        self.encoder, self.head, self.verdict, self.detectors = encoder, head, verdict, detectors

    @classmethod
    def of(
        cls,
        description: Description,
        encoder: Encoder,
        head: Head,
        detectors: Iterable[str] | None = None,
    ) -> "Scorer":
        """Without `detectors`, it has those that the config asks for."""
        posthoc = description.config.posthoc
        names = applicable(posthoc.detectors, head.offers) if detectors is None else detectors
        detector_set = DetectorSet(Setup(len(description.class_names), posthoc.neighbours), names)
        verdict = head.verdict_class(head.sources, head.gates, description.constants)
        return cls(encoder, head, verdict, detector_set)

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("fused", *self.head.score_names, *self.detectors.names)

    def of_encoded(self) -> "Scorer":
        """The same, for what the encoder has already been through."""
        return Scorer(Encoder(), self.head, self.verdict, self.detectors)

    def for_outputs(self, names: Collection[str]) -> "Scorer":
        """The same, less its detectors if these outputs need none: tracing them takes time."""
        if {"nearest", *(SCORE + name for name in self.detectors.names)}.isdisjoint(names):
            return Scorer(self.encoder, self.head, self.verdict, DetectorSet(Setup(0, 0), ()))
        return self

    def __call__(self, x: Any) -> dict[str, Any]:
        """Return everything, with the batch first. A compiled caller pays for what it keeps."""
        outputs = self.head(self.encoder(x)["embedding"])
        given = {need: outputs.pop(DETECTORS_INPUT + need) for need in self.head.offers}
        outputs = {name: v for name, v in outputs.items() if not name.startswith(DETECTORS_INPUT)}
        with jax.default_matmul_precision("highest"):
            verdict = self.verdict(HeadOutputs.of(outputs), outputs.get(PRODUCT))
            verdict |= self.verdict.map_of(outputs)
            return outputs | self.detectors(given) | verdict

    def banked(self, fitted_on: Samples, config: Config) -> Samples:
        """The samples behind the output `nearest`."""
        rows = limit(len(fitted_on), config.posthoc.bank_size)
        return fitted_on.select(rows if self.detectors.remembers else rows[:0])

    def fit(
        self, dataset: Dataset, config: Config, encode: Encode
    ) -> tuple[Samples, Scored | None]:
        """Fill in the head, the detectors and the verdict. Return what `Head.fit` does."""
        return self.head.fit(Fitting(dataset, config, encode, self.detectors, self.verdict))


def scores_in(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(SCORE): outputs[key] for key in outputs if key.startswith(SCORE)}
