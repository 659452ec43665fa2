"""What is fitted on an encoder's output: from there to `HeadOutputs`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from turing_jax.calibration.outliers import far_out
from turing_jax.calibration.verdict import HEAD_OUTPUTS, CalibrationSet, HeadOutputs, Verdict
from turing_jax.config import Config
from turing_jax.data.images import Images
from turing_jax.data.ledger import Ledger
from turing_jax.data.samples import Samples
from turing_jax.data.splitting import Dataset
from turing_jax.errors import TuringError
from turing_jax.runtime.devices import local_mesh
from turing_jax.scoring.encoder import Encode
from turing_jax.scoring.inference import Pass
from turing_jax.scoring.panel import Panel

DETECTORS_INPUT = "detectors/"
# Every head gives these, and offers them to detectors.
RAW_OUTPUTS = ("logits", "features", "exit_logits", "exit_variances")
_FAR_EVIDENCE = 6.0  # deviations, past which a held-out image is an outlier


@dataclass(frozen=True)
class Scored:
    """Samples with what a head made of them, in a fit that had not seen them."""

    samples: Samples
    head: HeadOutputs
    extra: dict[str, np.ndarray]  # further outputs, by name
    outliers: int = 0  # how many groups were set aside as such

    def select(self, rows: np.ndarray) -> "Scored":
        extra = {name: values[rows] for name, values in self.extra.items()}
        return Scored(self.samples.select(rows), self.head.select(rows), extra, self.outliers)

    def fair(self) -> "Scored":
        """Those from which a rate may be stated."""
        return self.select(np.flatnonzero(~self.samples.picked))

    def without_outliers(self, exclusions: Ledger, where: str) -> "Scored":
        samples = self.samples
        far = far_out(self.head.raw_evidence, samples.labels, samples.groups, _FAR_EVIDENCE)
        far &= ~samples.vouched
        exclusions.add(samples.names[far], where, "outlier")
        return replace(self.select(np.flatnonzero(~far)), outliers=len(set(samples.groups[far])))

    def calibration_set(self) -> CalibrationSet:
        samples = self.samples
        columns = samples.labels, samples.groups, samples.copies
        return CalibrationSet(self.head, *columns, self.outliers)


class Fitting(NamedTuple):
    """What a head is fitted with. It reads no test or OOD image."""

    dataset: Dataset
    config: Config
    encode: Encode
    detectors: Panel
    verdict: Verdict


class Head(nnx.Module):
    sources: tuple[str, ...]  # of the evidence; the last is ungated
    gates: tuple[float, ...]  # for each but the last
    offers: tuple[str, ...]  # to detectors
    reported: tuple[str, ...] = ()  # further outputs that an evaluation reads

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
        found = Pass(self, (*HEAD_OUTPUTS, *extra), batch_size, self.mesh())(encoded, "calibrating")
        return Scored(samples, HeadOutputs.of(found), {name: found[name] for name in extra})

    def calibrate(self, fitting: Fitting, held: Scored, **options: Any) -> None:
        """Fit the verdict on `held` and on any unlabelled validation split, with these options."""
        dataset, calibrating = fitting.dataset, held.fair().calibration_set()
        if len(dataset.ordinary):
            encoded = fitting.encode(dataset.ordinary, "validation")
            more = self.score(dataset.ordinary, encoded, fitting.config.eval.batch_size)
            calibrating += more.without_outliers(dataset.ledger, "validation").calibration_set()
        fitting.verdict.fit(calibrating, dataset.new_classes, **options)
