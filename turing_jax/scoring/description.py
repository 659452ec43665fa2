"""What a model's arrays do not say about it."""

from dataclasses import dataclass

import numpy as np
from flax import nnx

from turing_jax.calibration.verdict import Constants
from turing_jax.config import Config
from turing_jax.data.images import ClassName
from turing_jax.data.readers import Reader
from turing_jax.methods import method_class
from turing_jax.methods.base import Blueprint, Method


@dataclass(frozen=True)
class Description:
    config: Config
    class_names: list[ClassName]
    reader: Reader
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # Of the backbone's products in scoring. Under solved exits it is the setting model.dtype.
    dtype: str = "float32"
    probe: tuple[float, ...] = ()  # identifies the code of an own backbone
    constants: Constants = Constants()

    def blueprint(self, backbone: nnx.Module | None = None) -> Blueprint:
        rng = np.random.default_rng([self.config.seed, 0])
        return Blueprint(self.config, self.reader.shape, len(self.class_names), rng, backbone)

    def build_method(self, backbone: nnx.Module | None = None) -> Method:
        return method_class(self.config.method)(self.blueprint(backbone))
