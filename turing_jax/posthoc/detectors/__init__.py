"""One file for each detector, and the table that names them."""

from collections.abc import Collection

from turing_jax.config import items
from turing_jax.errors import TuringError, suggestion
from turing_jax.posthoc.detectors.base import Detector
from turing_jax.posthoc.detectors.exit_distance import ExitDistance
from turing_jax.posthoc.detectors.fdbd import FDBD
from turing_jax.posthoc.detectors.gen import GEN
from turing_jax.posthoc.detectors.kl_matching import KLMatching
from turing_jax.posthoc.detectors.knn import KNN
from turing_jax.posthoc.detectors.mahalanobis import (
    Mahalanobis,
    RelativeMahalanobis,
    UnitMahalanobis,
)
from turing_jax.posthoc.detectors.max_logit import MaxLogit
from turing_jax.posthoc.detectors.nnguide import NNGuide
from turing_jax.posthoc.detectors.shaping import ASH, ReAct, Scale
from turing_jax.posthoc.detectors.she import SHE
from turing_jax.posthoc.detectors.vim import ViM
from turing_jax.runtime.process import note

DETECTORS: dict[str, type[Detector]] = {
    "max_logit": MaxLogit,
    "gen": GEN,
    "kl_matching": KLMatching,
    "mahalanobis": Mahalanobis,
    "relative_mahalanobis": RelativeMahalanobis,
    "unit_mahalanobis": UnitMahalanobis,
    "knn": KNN,
    "nnguide": NNGuide,
    "vim": ViM,
    "react": ReAct,
    "ash": ASH,
    "scale": Scale,
    "she": SHE,
    "fdbd": FDBD,
    "exit_distance": ExitDistance,
}
# Scores that come with a method, in the order of the tables. Naming one changes nothing.
OF_METHODS = tuple("fused turing sngp duq ensemble energy msp entropy disagreement".split())


def named(setting: str) -> list[str]:
    """The detectors that `posthoc.detectors` asks for, in the table's order."""
    wanted, known = items(setting), [*DETECTORS, *OF_METHODS, "all"]
    for name in wanted:
        if name not in known:
            hint = suggestion(name, known) or f"; there are {', '.join(DETECTORS)}"
            raise TuringError(f"posthoc.detectors: there is no detector {name}{hint}")
    return [name for name in DETECTORS if name in wanted or "all" in wanted]


def applicable(setting: str, offered: Collection[str]) -> tuple[str, ...]:
    """Those of `named` whose needs a model can meet. It says which it leaves out."""
    lacking = {name: set(DETECTORS[name].needs) - set(offered) for name in named(setting)}
    for name, missing in lacking.items():
        if missing:
            note(f"{name} does not apply: this model has no {min(missing).replace('_', ' ')}")
    return tuple(name for name, missing in lacking.items() if not missing)
