"""Our side of the timings on photos: the ViT, files to verdicts, small requests, large JPEGs."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.workers import Job
from turing_jax.calibration.thresholds import thresholds
from turing_jax.config import load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.images.preprocess import Preprocessing
from turing_jax.data.readers import Pictures, Vectors
from turing_jax.data.samples import Images
from turing_jax.deploy.model import Model
from turing_jax.export.onnx_model import export_onnx
from turing_jax.heads.forward import BatchedForward
from turing_jax.heads.scorer import Description
from turing_jax.kinds import build_scorer
from turing_jax.models.backbones import backbone_of
from turing_jax.runtime.devices import (
    BATCH_AXIS,
    cpu_threading,
    for_large_products,
    in_bfloat16,
    local_mesh,
    on_cpu,
)
from turing_jax.runtime.process import tune

SHAPE, TRAINED_ON = (224, 224, 3), 600


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> list[str]:
    """A real scene, enlarged, with a sensor's noise so that it compresses as a photo does."""
    scene = np.asarray(Image.fromarray(load_sample_images().images[0]).resize(size))
    paths = [str(folder / f"{index}.jpg") for index in range(count)]
    for index, path in enumerate(paths):
        noise = np.random.default_rng(index).integers(-3, 4, scene.shape, np.int16)
        Image.fromarray((scene + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def _model(dtype: str = "auto") -> Model:
    """Random weights, under exits solved on noise: their values do not affect the time."""
    config = override(load_config("photos"), {"model.dtype": dtype})
    row = backbone_of(config)
    reader = Pictures(SHAPE, "bicubic")
    description = Description(config, [*range(6)], reader, row.mean, row.std, config.model.dtype)
    scorer = build_scorer(description)
    embeddings = np.random.default_rng(0).standard_normal((TRAINED_ON, 4 * 2 * 384), np.float32)
    dataset = load_dataset(config, Vectors.source(embeddings, np.arange(TRAINED_ON) % 6))
    scorer.fit(dataset, config, lambda samples, _: samples.images)
    return Model(description, scorer, dataset.seen)


def _noise(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, *SHAPE), np.uint8)


def _warmed(calls: Mapping[str, Callable[[], object]], **facts: object) -> Job:
    for call in calls.values():
        call()
    return Job(calls, facts)


def many(paths: list[str], dtype: str) -> Job:
    tune(device_per_core=True)
    model, paths = _model(dtype), paths * (1 if on_cpu() else 16)
    calls = {"pixels": _noise(len(paths)), "JPEGs": paths}
    bfloat16 = in_bfloat16(model.description.dtype)
    return _warmed(
        {name: partial(model.predict, given) for name, given in calls.items()},
        library=f"ours: jax {jax.__version__}, {'bfloat16' if bfloat16 else 'float32'}",
        paths=paths,
        cpu=on_cpu(),
        bfloat16=bfloat16,
    )


def operations() -> float:
    """In the backbone's matrix products, for one picture."""
    tokens, width = 1 + (SHAPE[0] // 14) ** 2, 384
    return 2 * tokens * width * (3 * 14**2 + 12 * (12 * width + 2 * tokens))


def products(dtype: str) -> Job:
    """Large matrix products on every device, as the measured peak of this precision."""
    tune(device_per_core=True)
    mesh, side, times = local_mesh(), 1024, 40
    x = np.random.default_rng(0).standard_normal((mesh.size, side, side), np.float32)
    placed = jax.device_put(x.astype(jnp.dtype(dtype)), jax.NamedSharding(mesh, jax.P(BATCH_AXIS)))
    options = for_large_products(dtype == "bfloat16") | cpu_threading(mesh)
    square = jax.jit(
        lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32), compiler_options=options
    )
    call = {"run": lambda: [square(placed).block_until_ready().shape for _ in range(times)]}
    return _warmed(call, operations=2 * side**3 * mesh.size * times)


def one() -> Job:
    tune(device_per_core=False)
    model = _model()
    plain = BatchedForward(model.scorer.encoder, ["embedding"], 1, local_mesh(1))
    return _warmed(
        {
            "plain": partial(plain, Images(_noise(1))),
            "one": partial(model.predict, _noise(1)),
        }
    )


def large_jpeg() -> Job:
    folder = tempfile.TemporaryDirectory()
    (path,) = write_photos(Path(folder.name), 1, (4000, 3000))
    ours = Preprocessing(SHAPE, "bicubic")
    return _warmed({"ours": lambda: (ours(path), folder), "full": lambda: Image.open(path).load()})


def in_onnxruntime(count: int, int8: bool) -> Job:
    """Our own export, exits and verdict included."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        model, path = _model(), Path(folder) / "model.onnx"
        export_onnx(model, path, thresholds(model.scorer.verdict, 6), int8=int8)
        session = onnxruntime.InferenceSession(path)
    batches = np.split(_noise(count), count // 4)
    calls = {"pixels": lambda: [session.run(None, {"pixels": each}) for each in batches]}
    return _warmed(
        calls, library=f"onnxruntime {onnxruntime.__version__}, {'int8' if int8 else 'float32'}"
    )
