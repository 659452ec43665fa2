"""A saved model as one ONNX file, from pixels to the verdict."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from turing_jax.calibration.thresholds import DECISIONS, Thresholds
from turing_jax.calibration.verdict import MAP, PRODUCT, SCORE
from turing_jax.data.readers import Reader
from turing_jax.data.samples import Images, Samples
from turing_jax.errors import TuringError, missing_extra, warn
from turing_jax.export.inputs import GraphInput, enlarge_map, graph_input
from turing_jax.heads.scorer import Encode, Encoder
from turing_jax.methods.base import Method
from turing_jax.models.state import get_arrays
from turing_jax.runtime.process import note
from turing_jax.runtime.storage import check_room, replacing
from turing_jax.runtime.tables import empty_table
from turing_jax.serialization.saved_model import ModelState

# Of the uncertainty. Runtimes in float32 were within 0.0004, and one in bfloat16 was off by 0.6.
_ABSOLUTE, _RELATIVE = 0.01, 0.001
_IN_INT8 = 100  # times as much, since the answer is still that of float32

OUTPUTS = ("prediction", "confidence", "uncertainty", "p_value", "flagged", "reason")


def probe_of(
    taken: GraphInput, uncertainty_of: Callable[[Any], jax.Array], int8: bool = False
) -> dict[str, Any]:
    """A made-up input and the model's answer to it, by which a runtime can be checked."""
    given = taken.probe()
    with jax.default_matmul_precision("highest"):
        answer = float(jax.jit(uncertainty_of)(taken.reader.read(list(given)).images[:])[0])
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


def int8_encoding(encoder: Encoder, reader: Reader) -> Encode:
    """Encode samples in onnxruntime, by the very nodes that an export in int8 has."""
    try:
        import onnxruntime

        from turing_jax.export import convert, graph
    except ImportError as error:
        raise TuringError(missing_extra("--int8", "int8")) from error

    nodes, like = graph.Graph("pixels"), jax.ShapeDtypeStruct(reader.shape, reader.dtype)
    found = convert.emit_in_int8(
        nodes, lambda x: nnx.clone(encoder)(x)["embedding"], "pixels", like
    )
    given = convert.declare("pixels", like.dtype, like.shape)
    content = convert.finish(nodes, given, {"embedding": found}).SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def encode(samples: Samples, label: str) -> Images:
        table = empty_table(len(samples), found[1].shape[1])
        for row in tqdm(range(len(samples)), f"embedding {label}", delay=5, mininterval=2):
            table[row : row + 1] = session.run(None, {"pixels": samples.images[[row]]})[0]
        return Images(table)

    return encode


def check_room_for(model: ModelState, path: Path, int8: bool) -> None:
    """The file is about as large as the model's numbers."""
    encoder, head = model.scorer.encoder, model.scorer.head
    counts = [sum(each.size for each in get_arrays(part).values()) for part in (encoder, head)]
    check_room(path.parent, (1 if int8 else 4) * counts[0] + 4 * counts[1])


def export_onnx(
    model: ModelState,
    path: Path,
    limits: Thresholds,
    *,
    probabilities: bool = False,
    uint16: bool = False,
    portable: bool = False,
    int8: bool = False,
) -> None:
    """With `int8`, the model must have been fitted on what `int8_encoding` gives."""
    try:
        import onnx

        from turing_jax.export import convert, graph
    except ImportError as error:
        raise TuringError(missing_extra("exporting", "onnx")) from error

    check_room_for(model, path, int8)
    description, scorer = model.description, nnx.clone(model.scorer)
    methods = [node for _, node in nnx.iter_graph(scorer) if isinstance(node, Method)]
    if methods and description.dtype == "bfloat16":
        warn("this model was calibrated in bfloat16; some p-values will move")
    for method in methods:
        method.dtype = "float32"
    accepting, covering = limits.risk_below is not None, limits.least_probability is not None
    # A program that takes all the outputs of a plain export still gets just these six.
    names = [*OUTPUTS, *["probabilities"] * (probabilities or accepting or covering)]
    names += ["accepted"] * accepting + ["candidates"] * covering
    names += [name for name in (MAP, PRODUCT) if name in scorer.head.reported]

    def encoded(x: jax.Array) -> jax.Array:
        return nnx.clone(scorer.encoder)(x)["embedding"]

    def verdict(x: jax.Array) -> list[jax.Array]:
        found = nnx.clone(scorer.of_encoded())(x)
        found |= {"uncertainty": found[SCORE + "fused"]} | limits(found)
        return [found[name] for name in names]

    reader, taken = description.reader, graph_input(description.reader, deep=uint16)
    like, nodes = jax.ShapeDtypeStruct(reader.shape, reader.dtype), graph.Graph(reader.input_name)
    x = taken.fitted(nodes)
    if int8:
        x, form = convert.emit_in_int8(nodes, encoded, x, like)
    else:
        ((x, form),) = convert.emit(nodes, encoded, x, like)
    like = jax.ShapeDtypeStruct(form.shape[1:], form.dtype)
    outputs = dict(zip(names, convert.emit(nodes, verdict, x, like), strict=True))
    if accepting and not portable:
        words = nodes.constant(np.array(DECISIONS, object))
        chosen = nodes.op("Gather", words, nodes.cast(outputs.pop("accepted")[0], np.int64))
        outputs["decision"] = chosen, np.empty(0, object)
    if MAP in outputs:
        grid, form = outputs[MAP]
        heat = enlarge_map(nodes, grid, form.shape[1:], reader.input_name, reader)
        outputs[MAP] = heat, SimpleNamespace(dtype=np.float32, shape=("batch", "height", "width"))
    given = convert.declare(reader.input_name, taken.dtype, taken.shape)
    exported = convert.finish(nodes, given, outputs)
    probe = probe_of(taken, lambda x: verdict(encoded(x))[names.index("uncertainty")], int8)
    facts: dict[str, Any] = {"class_names": description.class_names, "id": model.id, "probe": probe}
    facts |= {"reasons": scorer.verdict.reasons, "false_alarm_rate": limits.false_alarm_rate}
    facts |= taken.facts()
    if MAP in outputs and scorer.verdict.calibration_size:
        facts["map_threshold"] = np.squeeze(limits.score_above).tolist()
    if description.products:
        facts["products"] = description.products
    onnx.helper.set_model_props(exported, {key: json.dumps(value) for key, value in facts.items()})
    onnx.checker.check_model(exported)
    check_probe(content := exported.SerializeToString(), probe)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
