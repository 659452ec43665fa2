"""What a model makes of samples before it is calibrated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from turing_jax.data.ledger import Ledger
from turing_jax.data.samples import Samples
from turing_jax.posthoc.outliers import far_out

_FAR_EVIDENCE = 6.0


class Findings(NamedTuple):
    raw_evidence: Any  # (images, sources), the heads last
    belief: Any  # (images, classes) logits; those of a whole training set may be `Spilled`
    prediction: Any

    @classmethod
    def of(cls, outputs: Mapping[str, Any]) -> "Findings":
        return cls(*(outputs[name] for name in cls._fields))

    def select(self, rows: Any) -> "Findings":
        return Findings(*(array[rows] for array in self))

    def read(self, rows: Any) -> "Findings":
        return Findings(*map(np.asarray, self.select(rows)))


@dataclass(frozen=True)
class Held:
    """Findings that no fit has seen: of a hold-out, of a new site, or left out one by one."""

    findings: Findings
    samples: Samples  # identified. The label -1 is none
    outputs: dict[str, np.ndarray] = field(default_factory=dict)  # more of each sample
    tuning: "Held | None" = None  # others, for the scales and the temperature
    tempered: bool = True  # whether the probabilities get a temperature
    gates: np.ndarray | None = None  # if the head has found its own
    scales: np.ndarray | None = None  # if these are too few to calibrate on, or to give their own
    outliers: int = 0  # how many groups were set aside as such

    def select(self, rows: np.ndarray) -> "Held":
        outputs = {name: values[rows] for name, values in self.outputs.items()}
        return replace(
            self,
            findings=self.findings.select(rows),
            samples=self.samples.select(rows),
            outputs=outputs,
        )

    def fair(self) -> "Held":
        """Those from which a rate may be stated."""
        picked = self.samples.picked
        return self.select(np.flatnonzero(~picked)) if picked.any() else self

    def __add__(self, other: "Held") -> "Held":
        findings = Findings(*map(np.concatenate, zip(self.findings, other.findings, strict=True)))
        samples, outliers = self.samples + other.samples, self.outliers + other.outliers
        return replace(self, findings=findings, samples=samples, outputs={}, outliers=outliers)

    def screened(self, ledger: Ledger, where: str) -> "Held":
        samples = self.samples
        far = far_out(self.findings.raw_evidence, samples.labels, samples.groups, _FAR_EVIDENCE)
        far &= ~samples.vouched
        ledger.add(samples.names[far], where, "outlier")
        return replace(self.select(np.flatnonzero(~far)), outliers=len(set(samples.groups[far])))
