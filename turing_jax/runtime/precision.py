"""Whether this machine multiplies faster in bfloat16, and the compiler's options for each."""

import platform
import re
from functools import cache
from pathlib import Path
from typing import Any

import jax

from turing_jax.runtime.devices import on_cpu

# As Linux names them. The last is Arm's.
_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16")
_OTHER_VECTORS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
_FIRST_CUDA_WITH_BFLOAT16 = 8.0


@cache
def instructions() -> tuple[str, ...]:
    """Those of the processor that speed up products. Only Linux tells."""
    path = Path("/proc/cpuinfo")
    listed = (
        re.search(r"^(?:flags|Features)\s*:(.*)", path.read_text(), re.M) if path.exists() else None
    )
    return tuple(
        name for name in _OTHER_VECTORS + _BFLOAT16 if listed and name in listed[1].split()
    )


def in_bfloat16(dtype: str) -> bool:
    """Resolve the setting `model.dtype` for a frozen backbone's products."""
    if dtype != "auto":
        return dtype == "bfloat16"
    if on_cpu():
        return any(name in _BFLOAT16 for name in instructions())
    device = jax.devices()[0]
    if "NVIDIA" in device.device_kind or "Tesla" in device.device_kind:
        return float(device.compute_capability) >= _FIRST_CUDA_WITH_BFLOAT16
    return True


def for_large_products(bfloat16: bool) -> dict[str, Any]:
    """Compiler options. On x86, XLA's older product beats its default, but knows only float32."""
    if not on_cpu() or platform.machine() != "x86_64":
        return {}
    older = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return {"xla_cpu_prefer_vector_width": 512} | ({} if bfloat16 else older)
