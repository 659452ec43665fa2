"""What is fitted on an encoder's output: from there to `Findings`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flax import nnx
from jax.sharding import Mesh

from turing_jax.config import Config
from turing_jax.data.dataset import Dataset
from turing_jax.data.images import Images
from turing_jax.data.samples import Samples
from turing_jax.posthoc.held import Findings, Held
from turing_jax.runtime.devices import local_mesh
from turing_jax.scoring.encoder import Encode
from turing_jax.scoring.inference import Pass
from turing_jax.scoring.panel import Panel

DETECTORS_INPUT = "detectors/"


class Fitting(NamedTuple):
    """What a head is fitted with. It reads no test or OOD image."""

    dataset: Dataset
    config: Config
    encode: Encode
    detectors: Panel


class Head(nnx.Module):
    sources: tuple[str, ...]  # of the evidence; the last is "heads"
    gates: tuple[float, ...]  # for each but the last
    offers: tuple[str, ...]  # to detectors
    reported: tuple[str, ...] = ()  # further outputs that an evaluation reads

    def __call__(self, x: Any) -> dict[str, Any]:
        """Return the `Findings`, own scores and detectors' inputs by name, with the batch first."""
        raise NotImplementedError

    @property
    def score_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def fit(self, fitting: Fitting) -> tuple[Held, Samples]:
        """Fit itself and the detectors, with no gradients. Also return what they learnt from."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """For the report: each exit's `weight` in the method's score, and a `temperature`."""
        return {"weight": []}

    def mesh(self) -> Mesh:
        """The devices that a run fits and tests it on."""
        return local_mesh()

    def hold(
        self,
        samples: Samples,
        encoded: Images,
        batch_size: int,
        mesh: Mesh,
        extra: Iterable[str] = (),
    ) -> Held:
        found = Pass(self, (*Findings._fields, *extra), batch_size, mesh)(encoded, "calibrating")
        return Held(Findings.of(found), samples, {name: found[name] for name in extra})
