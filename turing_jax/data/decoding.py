"""Many pictures, decoded in parallel."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from turing_jax.data.images.preprocess import Item, Preprocessing
from turing_jax.errors import TuringError
from turing_jax.runtime.process import usable_cores
from turing_jax.runtime.storage import private_cache
from turing_jax.runtime.tables import DiskTable

_AT_ONCE, _BYTES_AT_ONCE = 256, 2**26


def at_once(shape: Sequence[int]) -> int:
    """How many decoded samples of this shape to hold in memory."""
    return max(1, min(_AT_ONCE, _BYTES_AT_ONCE // math.prod(shape)))


def try_decoding(items: Sequence[Item], preprocessing: Preprocessing) -> list[Any]:
    """Return each item's pixels and own size, or its error."""

    def attempt(item: Item) -> Any:
        try:
            return preprocessing.decode(item)
        except TuringError as error:
            return TuringError(str(error))  # without the frames, which hold the picture
        except MemoryError:
            return TuringError(f"cannot read {item}: there is not enough memory to resize it")

    with ThreadPoolExecutor(usable_cores()) as pool:
        results = list(pool.map(attempt, items))
    # Tried again alone, since it may have been a neighbour that took all the memory.
    pairs = zip(items, results, strict=True)
    return [attempt(item) if isinstance(result, TuringError) else result for item, result in pairs]


def decode_all(items: Sequence[Item], preprocessing: Preprocessing) -> Iterator[Any]:
    """Yield what each decodes to; or, once all were tried, name the first that failed."""
    faults, remaining = [], iter(tqdm(items, "decoding", delay=2))
    while chunk := list(islice(remaining, at_once(preprocessing.shape))):
        results = try_decoding(chunk, preprocessing)
        faults += [result for result in results if isinstance(result, TuringError)]
        if not faults:
            yield from results
    if faults:
        others = f"; {len(faults) - 1} more files cannot be read either" if faults[1:] else ""
        raise TuringError(f"{faults[0]}{others}")


def decoded(items: Sequence[Item], preprocessing: Preprocessing) -> tuple[DiskTable, np.ndarray]:
    """Return their pixels, in a file that goes when they do, and their own sizes."""
    sizes = []
    # Not in the system's temporary folder, which may itself be memory.
    with tempfile.TemporaryFile(dir=private_cache()) as file:
        for pixels, size in decode_all(items, preprocessing):
            file.write(pixels.tobytes())
            sizes.append(size)
        file.flush()
        return DiskTable(file, (len(items), *preprocessing.shape)), np.array(sizes)
