"""What the stages of one run hand to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from turing_jax.config import Config
from turing_jax.data.ood import OodPart
from turing_jax.data.splits import Dataset
from turing_jax.experiment.run_folder import RunFolder
from turing_jax.heads.scorer import Description
from turing_jax.models.weights import Normalisation
from turing_jax.serialization.saved_model import Contents
from turing_jax.serialization.spec import reader_spec


class Pretrained(NamedTuple):
    sha256: str
    revision: str  # on Hugging Face
    moments: Normalisation | None  # None where they are the training images'


class Snapshot(NamedTuple):
    """Another run's checkpoint, which stands in for training."""

    step: int
    epoch: float
    arrays: dict[str, np.ndarray]
    progress: list[dict[str, Any]]


@dataclass(frozen=True)
class Job:
    description: Description
    dataset: Dataset
    folder: RunFolder
    backbone: nnx.Module | None
    members: list[Contents]
    origin: dict[str, str]  # digests of what the model is made from
    weights: Pretrained
    ood: dict[str, list[OodPart]]
    code: dict[str, Any]
    snapshot: Snapshot | None = None

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def facts(self) -> dict[str, Any]:
        """What config.json holds beside the settings."""
        return self.origin | {
            "source_sha256": self.dataset.source_digest,
            "backbone_revision": self.weights.revision,
            "backbone_moments": self.weights.moments,
            "reader": reader_spec(self.description.reader),
            "probe": self.description.probe,
            "scored_epoch": self.snapshot and self.snapshot.epoch,
            "code": self.code,
        }
