"""What the stages of one run hand to each other."""

from dataclasses import dataclass
from typing import Any

from flax import nnx

from turing_jax.config import Config
from turing_jax.data.dataset import Dataset
from turing_jax.deploy.saved_model import Contents
from turing_jax.experiment.run_folder import RunFolder
from turing_jax.scoring.description import Description


@dataclass(frozen=True)
class Job:
    description: Description
    dataset: Dataset
    folder: RunFolder
    backbone: nnx.Module | None
    members: list[Contents]
    origin: dict[str, str]  # digests of what the model is made from

    @property
    def config(self) -> Config:
        return self.description.config

    @property
    def facts(self) -> dict[str, Any]:
        """What config.json holds beside the settings."""
        return self.origin | {
            "source_sha256": self.dataset.source_digest,
            "probe": self.description.probe,
        }
