"""A saved model as users meet it: images in, verdicts out."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from flax import nnx

from turing_jax.calibration import drift
from turing_jax.calibration.thresholds import Thresholds, thresholds
from turing_jax.calibration.verdict import MAP, PRODUCT, SCORE
from turing_jax.data.cache import at_once
from turing_jax.data.discovery.manifest import is_path
from turing_jax.data.samples import ClassName, Images, Samples
from turing_jax.deploy import prediction
from turing_jax.errors import TuringError, warn
from turing_jax.export.onnx_model import export_onnx
from turing_jax.heads.forward import Batch, BatchedForward
from turing_jax.heads.scorer import RAW_OUTPUTS, scores_in
from turing_jax.runtime.devices import for_a_quick_start, local_mesh
from turing_jax.runtime.outputs import check_output
from turing_jax.runtime.storage import local_path
from turing_jax.serialization.saved_model import ModelState, load_state, save_model

DEFAULT_BATCH_SIZE = 32
SMALL_BATCHES = (1, 2, 8)


@dataclass(eq=False)
class Model(ModelState):
    batch_size: int = DEFAULT_BATCH_SIZE
    quick_start: bool = False  # on a CPU, the first image is answered sooner, and later ones later

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise TuringError(f"the batch size must be at least 1, not {self.batch_size}")
        self._passes: dict[tuple[tuple[str, ...], int], BatchedForward] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled programs belong to this process's devices, and are made anew."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def class_names(self) -> list[ClassName]:
        return self.description.class_names

    @property
    def answers(self) -> list[ClassName]:
        """What a `prediction` can be: the classes, or for inspection `ok` and `defective`."""
        return self.kind.answers(self.class_names)

    @property
    def false_alarm_rate(self) -> float:
        """The default: 0.05, or the lowest that a small calibration set can keep."""
        return self.scorer.verdict.default_rate

    @property
    def has_maps(self) -> bool:
        return MAP in self.scorer.head.reported

    @property
    def at_a_time(self) -> int:
        """The batch that the model computes."""
        return self.scorer.encoder.batch_size(self.batch_size)

    def computed(self, names: tuple[str, ...], images: Images) -> Batch:
        """These of the scorer's outputs. Each set of names is compiled once."""
        # A lone image gets one device with all the cores' threads, where others would only pad it.
        mesh = local_mesh(1 if len(images) == 1 else self.at_a_time)
        if (key := (names, mesh.size)) not in self._passes:
            heavy = self.scorer.encoder.heavy
            quick = self.quick_start and (len(images) == 1 or not heavy)
            options = for_a_quick_start(optimised=heavy) if quick else {}
            scorer = self.scorer.for_outputs(names)
            run = BatchedForward(scorer, names, self.at_a_time, mesh, options, SMALL_BATCHES)
            self._passes[key] = run
        return self._passes[key](images)

    def verdict_outputs(self, explain: bool, maps: bool = False) -> tuple[str, ...]:
        """What `verdicts_of` reads."""
        if maps and not self.has_maps:
            raise TuringError("this model has no maps; they need one trained with --config=inspect")
        products = [PRODUCT] if self.description.products else []
        nearest = ["nearest"] if explain and self.nearest else []
        return (*prediction.VERDICT_OUTPUTS, *[MAP] * self.has_maps, *products, *nearest)

    @cached_property
    def _early(self) -> prediction.EarlyPredictor:
        return prediction.EarlyPredictor(self.scorer.head, self.class_names)

    def limits(self, *rates: float | None) -> Thresholds:
        limits = thresholds(self.scorer.verdict, len(self.class_names), *rates)
        for text in limits.notes:
            warn(text)
        return limits

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Another model that is there is kept, as FOLDER.previous."""
        save_model(self, local_path(folder))

    def export(
        self,
        path: str | os.PathLike[str],
        false_alarm_rate: float | None = None,
        *,
        error_rate: float | None = None,
        coverage: float | None = None,
        miss_rate: float | None = None,
        **form: bool,
    ) -> None:
        """Write one ONNX file with these rates. `form` has the other flags of `turing export`."""
        check_output(local_path(path), self.home)
        limits = self.limits(false_alarm_rate, error_rate, coverage, miss_rate)
        export_onnx(self, local_path(path), limits, **form)

    def evaluate(
        self,
        images: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        ood: Any = None,
        output: str | os.PathLike[str] | None = None,
        against: "Model | str | os.PathLike[str] | None" = None,
        recurring_groups: bool = False,
        false_alarm_rate: float | None = None,
        error_rate: float | None = None,
        coverage: float | None = None,
        miss_rate: float | None = None,
    ) -> dict[str, Any]:
        """Return the metrics on a folder, a table, or images with their `labels`.

        `ood` gives strays: paths, or images by name. `output` receives the report.
        `against` is another model, to compare with on the images that neither has seen.
        Images of the model's own groups are left out, unless these are `recurring_groups`.
        """
        from turing_jax.evaluation.assessment import assess

        other = against if against is None or isinstance(against, Model) else load(against)
        folder = local_path(output) if output else None
        rate = self.limits(false_alarm_rate, error_rate, coverage, miss_rate).false_alarm_rate
        model = replace(self, scorer=nnx.clone(self.scorer), saved_id=self.id)
        model.scorer.verdict.constants = self.description.constants._replace(false_alarm_rate=rate)
        given, rates = (images, labels, groups), (error_rate, coverage)
        return assess(model, given, ood, folder, other, recurring_groups, rates)

    def calibrate(
        self, images: Any, labels: Any = None, *, groups: Any = None, recurring_groups: bool = False
    ) -> "Model":
        """Return a new model, whose verdict is reset on a site's ordinary images.

        With labels, or class folders, so are its probabilities and guarantees.
        """
        from turing_jax.deploy.recalibration import calibrate

        return calibrate(self, images, labels, groups, recurring_groups)

    def _chunks(self, images: Any, few: bool = False) -> Iterator[Samples]:
        reader, batch = self.description.reader, self.at_a_time
        return reader.stream(images, batch * (1 if few else max(1, at_once(reader.shape) // batch)))

    def _arrays(self, names: tuple[str, ...], images: Any) -> Batch:
        found = []
        for samples in self._chunks(images):
            if any(samples.errors):
                raise TuringError(next(filter(None, samples.errors)))
            found.append(self.computed(names, samples.images))
        return {name: np.concatenate([each[name] for each in found]) for name in found[0]}

    def scores(self, images: Any) -> dict[str, np.ndarray]:
        """Return every score that this model supports, by name. Higher is more uncertain."""
        names = tuple(SCORE + name for name in self.scorer.score_names)
        return scores_in(self._arrays(names, images))

    def embed(self, images: Any) -> np.ndarray:
        """Return (N, D) embeddings: the `features` of `outputs`, which the detectors read."""
        return self._arrays(("features",), images).get("features", np.empty((0, 0), np.float32))

    def outputs(self, images: Any) -> dict[str, np.ndarray]:
        """Return `logits`, `features`, `exit_logits` (N, heads, classes) and `exit_variances`.

        The heads go from shallow to deep, and the last is the one that predicts. Their logits are
        already shrunk by their variance, which is 0 for a head that is no Gaussian process.
        Solved exits each have a variance, and only the last has logits.
        """
        return self._arrays(RAW_OUTPUTS, images)

    def predict_early(self, images: Any, threshold: float) -> prediction.EarlyPrediction:
        """Stop each image at the first exit whose softmax reaches `threshold`, with no verdict."""
        return prediction.joined(list(self.stream_early(images, threshold)))

    def stream_early(self, inputs: Any, threshold: float) -> Iterator[prediction.EarlyPrediction]:
        """Like `predict_early`, but a few hundred at a time."""
        return (self._early(each, threshold) for each in self._chunks(inputs))

    def predict(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        *,
        error_rate: float | None = None,
        coverage: float | None = None,
        miss_rate: float | None = None,
        explain: bool = False,
        maps: bool = False,
        embed: bool = False,
    ) -> prediction.Prediction:
        """Judge an array (N, H, W[, C]), or a list of arrays, pictures, paths and files' bytes.

        Each is judged by itself. With `error_rate`, it warns if they show drift as a whole.
        """
        rates = {"error_rate": error_rate, "coverage": coverage, "miss_rate": miss_rate}
        more = {"explain": explain, "maps": maps, "embed": embed}
        found = prediction.joined(list(self.stream(images, false_alarm_rate, **rates, **more)))  # type: ignore[arg-type]
        if error_rate is not None:
            summary = self.batch_summary(false_alarm_rate)
            summary.add(summary.tally(found))
            if summary.drifted():
                warnings.warn(drift.ADVICE, stacklevel=2)
        return found

    def batch_summary(self, false_alarm_rate: float | None) -> drift.BatchSummary:
        usual = self.scorer.verdict.usual(false_alarm_rate or self.false_alarm_rate)
        return drift.BatchSummary(usual, self.task == "inspection")

    def predict_files(
        self,
        paths: Iterable[str | os.PathLike[str]],
        false_alarm_rate: float | None = None,
        **options: Any,
    ) -> prediction.Prediction:
        """Judge picture files, folders of them and array files, with the options of `predict`."""
        return self.predict(paths if is_path(paths) else list(paths), false_alarm_rate, **options)

    def stream(
        self,
        inputs: Any,
        false_alarm_rate: float | None = None,
        *,
        error_rate: float | None = None,
        coverage: float | None = None,
        miss_rate: float | None = None,
        explain: bool = False,
        maps: bool = False,
        embed: bool = False,
    ) -> Iterator[prediction.Prediction]:
        """Like `predict`, but a few hundred at a time. A bad rate is refused at once."""
        limits = self.limits(false_alarm_rate, error_rate, coverage, miss_rate)
        names = self.verdict_outputs(explain, maps) + ("features",) * embed

        def judged(samples: Samples) -> prediction.Prediction:
            found = self.computed(names, samples.images)
            return prediction.verdicts_of(self, found, samples, limits, maps)

        # A map takes far more memory than the pixels that the model sees.
        return map(judged, self._chunks(inputs, few=maps))


def load(
    path: str | os.PathLike[str],
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    backbone: nnx.Module | None = None,
) -> Model:
    """Open a run's folder or a `model/` folder. A model on your own backbone needs it again."""
    return Model(**vars(load_state(local_path(path), backbone)), batch_size=batch_size)
