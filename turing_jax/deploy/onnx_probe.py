"""A made-up input and the model's answer to it, by which a runtime can be checked."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from turing_jax.data.readers import Reader
from turing_jax.errors import TuringError
from turing_jax.runtime.process import note

# Of the uncertainty. docs/export.md sets it beside what float32 and 16 bits were found to do.
_ABSOLUTE, _RELATIVE = 0.01, 0.001
_IN_INT8 = 100  # times as much, since the answer is still that of float32


def probe_of(
    reader: Reader, deep: bool, uncertainty_of: Callable[[Any], jax.Array], int8: bool = False
) -> dict[str, Any]:
    given = reader.probe(deep)
    with jax.default_matmul_precision("highest"):
        answer = float(jax.jit(uncertainty_of)(reader.read(list(given)).images[:])[0])
    return {
        "input": given.tolist(),
        "dtype": given.dtype.name,
        "uncertainty": answer,
        "tolerance": (_ABSOLUTE + _RELATIVE * abs(answer)) * (_IN_INT8 if int8 else 1),
    }


def check_probe(exported: bytes, probe: dict[str, Any]) -> None:
    try:
        import onnxruntime
    except ImportError:
        note("onnxruntime is not installed, so the file was not tried")
        return
    try:
        session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
        given = {session.get_inputs()[0].name: np.array(probe["input"], probe["dtype"])}
        found = session.run(["uncertainty"], given)[0].item()
    except Exception as error:  # Its errors share no class.
        raise TuringError(f"onnxruntime cannot run the export, so none is left: {error}") from error
    if not abs(found - probe["uncertainty"]) <= probe["tolerance"]:
        raise TuringError(
            f"on a probe, the export gives an uncertainty of {found:.4f} and the model "
            f"{probe['uncertainty']:.4f}, so none is left"
        )
