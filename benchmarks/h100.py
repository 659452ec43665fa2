"""Compile every method's step and every recipe's verdict for H100s, with no GPU.

  pip install --no-deps --target cuda/ jax-cuda12-plugin==V jax-cuda12-pjrt==V nvidia-cuda-nvcc-cu12
  python -m benchmarks.h100 cuda/ --gpus 1 8

V is the version of jaxlib. XLA's GPU compiler finds what does not compile, and plans the memory.
It runs nothing. Attention is compiled unfused, which needs more memory, since cuDNN needs a GPU.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from turing_jax.config import RECIPES, load_config, override
from turing_jax.runtime.process import Parser, run_command

# The card as NVIDIA specifies its SXM5 form, in the fields of XLA's GpuTargetConfigProto.
_CARD = {
    **{"core_count": 132, "fpus_per_core": 128, "clock_rate_ghz": 1.98, "threads_per_warp": 32},
    **{"threads_per_block_limit": 1024, "threads_per_core_limit": 2048},
    **{"registers_per_block_limit": 2**16, "registers_per_core_limit": 2**16},
    **{"shared_memory_per_block": 48 * 2**10, "shared_memory_per_block_optin": 227 * 2**10},
    **{"shared_memory_per_core": 228 * 2**10, "l2_cache_size": 50 * 2**20},
    **{"block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 65535, "block_dim_limit_z": 65535},
    **{"memory_bandwidth": 3_350_000_000_000, "device_memory_size": 79 * 2**30},
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in _CARD.items())} "
    'cuda_compute_capability { major: 9 } } platform_name: "CUDA" '
    'dnn_version_info { major: 9 minor: 10 } device_description_str: "H100"'
)
_STEPS = RECIPES | {"ensemble": "cifar10_ensemble"}
# By name: the recipe, and the side of its pictures.
_VERDICTS = {
    **{name: (name, 224) for name in ("photos", "photos_large", "folder", "pretrained")},
    **{"inspect": ("inspect", 448), "inspect at 1,148": ("inspect", 1148)},
    "cifar10": ("cifar10", 32),
}
_FITTED_ON = 24


def _like(tree: Any, mesh: Any, *axes: str | None) -> Any:
    import jax

    sharding = jax.NamedSharding(mesh, jax.P(*axes))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def _step(recipe: str, backbone: str) -> Any:
    from turing_jax.data.readers import Pictures
    from turing_jax.heads.scorer import Description
    from turing_jax.training.feed import Augmentation
    from turing_jax.training.step import initial_state, make_optimiser, make_step

    config, moments = override(load_config(recipe), {"model.backbone": backbone}), ((0.5,) * 3,) * 2
    method = Description(config, [*range(10)], Pictures((32, 32, 3)), *moments).build_method()
    optimiser = make_optimiser(config, 100)
    batches = np.zeros((2, 128, 32, 32, 3), np.uint8), np.zeros((2, 128), np.int32)

    def lowered(mesh: Any) -> Any:
        step: Any = make_step(method, optimiser, Augmentation(True, 4, 16, *moments), 0, mesh)
        state = _like(initial_state(method, optimiser), mesh)
        return step.lower(state, *_like(batches, mesh, None, "batch"))

    return lowered


def _scorer(recipe: str, side: int, backbone: str) -> Any:
    """With random weights. Heads are fitted on noise, since a verdict needs their arrays."""
    from turing_jax.data.dataset import load_dataset
    from turing_jax.data.readers import Pictures
    from turing_jax.data.samples import Images, Samples, Source
    from turing_jax.heads.scorer import Description
    from turing_jax.kinds import build_scorer, kind_of

    config, rng = load_config(recipe), np.random.default_rng(0)
    config.model.backbone = backbone if recipe == "cifar10" else config.model.backbone
    config.update_from_flattened_dict({"data.name": "noise", "inspect.turns": "no"})
    kind, classes = kind_of(config), 1 if recipe == "inspect" else 3
    reader, moments = Pictures((side, side, 3)), ((0.5,) * 3,) * 2
    description = Description(config, [*range(classes)], reader, *moments, kind.dtype(config))
    scorer = build_scorer(description)
    if "network" in kind.spec_sections:  # which answers before it is fitted
        return scorer
    pixels = rng.integers(0, 256, (5 if classes == 1 else _FITTED_ON, side, side, 3), np.uint8)
    samples = Samples(Images(pixels), np.arange(len(pixels)) % classes)
    dataset = load_dataset(config, Source({"train": samples}.get, reader=reader))
    width = _width(scorer.encoder, pixels[:1])
    scorer.fit(dataset, config, lambda each, _: Images(rng.random((len(each), width), np.float32)))
    return scorer


def _width(encoder: Any, pixels: np.ndarray) -> int:
    import jax
    from flax import nnx

    return jax.eval_shape(lambda x: nnx.clone(encoder)(x), pixels)["embedding"].shape[1]


def _verdict(recipe: str, side: int, backbone: str) -> Any:
    from turing_jax.heads.forward import BatchedForward

    scorer = _scorer(recipe, side, backbone)

    def lowered(mesh: Any) -> Any:
        with (
            mock.patch("turing_jax.heads.encoders.local_mesh", lambda: mesh),
            mock.patch("turing_jax.runtime.devices.replicate", _like),
        ):
            size = scorer.encoder.batch_size(32)
            run = BatchedForward(scorer, ("p_value", "prediction", "probabilities"), size, mesh)
        pixels = np.broadcast_to(np.uint8(0), (run.batch_size, side, side, 3))
        return run.forward.lower(run.arrays, _like(pixels, mesh, "batch"))

    return lowered


def plans(gpus: list[int], backbone: str, only: list[str]) -> Iterator[tuple[str, int, float]]:
    """Each program's name, the number of GPUs, and the GB that each needs for it."""
    import jax
    from jax.experimental import topologies

    from turing_jax.runtime.devices import make_mesh

    jax.devices()  # loads the plugin
    for name in only or [*_STEPS, *_VERDICTS]:
        lowered = (
            _step(_STEPS[name], backbone)
            if name in _STEPS
            else _verdict(*_VERDICTS[name], backbone)
        )
        for count in gpus:
            cards = topologies.get_topology_desc(
                "h100", "cuda", target_config=_TARGET, topology=f"1x1x{count}"
            )
            with mock.patch("jax.default_backend", lambda: "gpu"):
                plan = lowered(make_mesh(cards.devices)).compile().memory_analysis()
            needs = plan.temp_size_in_bytes + plan.argument_size_in_bytes
            yield name, count, (needs + plan.output_size_in_bytes - plan.alias_size_in_bytes) / 1e9


def main() -> None:
    parser = Parser("benchmarks.h100", __doc__)
    parser.add_argument("packages", type=Path, help="the folder that has the compiler")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--backbone", default="resnet50", help="of the methods' networks")
    parser.add_argument("--only", nargs="+", choices=[*_STEPS, *_VERDICTS], default=[])
    flags = parser.parse_args()
    sys.path.append(str(flags.packages))
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={flags.packages}/nvidia/cuda_nvcc"
    warnings.simplefilter("ignore")
    for name, count, needs in plans(flags.gpus, flags.backbone, flags.only):
        print(f"{name} on {count}: {needs:.3f} GB", flush=True)


if __name__ == "__main__":
    run_command(main)
