"""The traced part of a model: an encoder, a head, a verdict and detectors."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from turing_jax.calibration.verdict import SCORE, HeadOutputs, Verdict
from turing_jax.config import Config
from turing_jax.data.samples import Samples
from turing_jax.data.splitting import Dataset
from turing_jax.grouping import limit
from turing_jax.models.state import stored_as
from turing_jax.posthoc.detectors import applicable
from turing_jax.posthoc.detectors.base import Setup
from turing_jax.scoring.description import Description
from turing_jax.scoring.encoder import Encode, Encoder
from turing_jax.scoring.head import DETECTORS_INPUT, Fitting, Head, Scored
from turing_jax.scoring.panel import Panel


class Scorer(nnx.Module):
    array_keys = stored_as("encoder", "head", "verdict", "detectors")

    def __init__(self, encoder: Encoder, head: Head, verdict: Verdict, detectors: Panel) -> None:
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
        panel = Panel(Setup(len(description.class_names), posthoc.neighbours), names)
        return cls(encoder, head, Verdict(head.sources, head.gates, description.constants), panel)

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("fused", *self.head.score_names, *self.detectors.names)

    def of_encoded(self) -> "Scorer":
        """The same, for what the encoder has already been through."""
        return Scorer(Encoder(), self.head, self.verdict, self.detectors)

    def __call__(self, x: Any) -> dict[str, Any]:
        """Return everything, with the batch first. A compiled caller pays for what it keeps."""
        outputs = self.head(self.encoder(x)["embedding"])
        given = {need: outputs.pop(DETECTORS_INPUT + need) for need in self.head.offers}
        outputs = {name: v for name, v in outputs.items() if not name.startswith(DETECTORS_INPUT)}
        with jax.default_matmul_precision("highest"):
            verdict = self.verdict(HeadOutputs.of(outputs)) | self.verdict.map_of(outputs)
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
