"""One small file for each method, and the table that names them."""

from turing_jax.config import PRETRAINED
from turing_jax.errors import TuringError, suggestion
from turing_jax.methods.base import Method
from turing_jax.methods.baselines import DNN, SNGP, Ensemble, PublishedDNN
from turing_jax.methods.duq import DUQ
from turing_jax.methods.turing.network import Turing

METHODS: dict[str, type[Method]] = {
    "turing": Turing,
    "dnn": DNN,
    "sngp": SNGP,
    "duq": DUQ,
    "ensemble": Ensemble,
}


def method_class(name: str) -> type[Method]:
    if name == PRETRAINED:
        return PublishedDNN
    if name not in METHODS:
        hint = suggestion(name, list(METHODS))
        raise TuringError(f"method must be one of {', '.join(METHODS)}, not {name!r}{hint}")
    return METHODS[name]
