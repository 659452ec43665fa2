"""Predictions as one Parquet file, whose types do not depend on what the rows hold."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from turing_jax.errors import TuringError, missing_extra
from turing_jax.report.verdicts import Columns, rows_of

_BYTES_IN_A_GROUP = 2**26


def _storable(value: Any) -> Any:
    """A file's name in another encoding is spelt out, as in CSV."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return list(map(_storable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _schema(columns: Columns, named: bool) -> Any:
    import pyarrow as pa

    of_a_class, number = pa.string() if named else pa.int64(), pa.float64()
    kinds = {
        "prediction": of_a_class,
        "flagged": pa.bool_(),
        "candidates": pa.list_(of_a_class),
        "nearest": pa.list_(pa.string()),
        "boxes": pa.list_(pa.list_(pa.int64())),
        "embedding": pa.list_(pa.float32()),
        **dict.fromkeys(("confidence", "uncertainty", "p_value", "exit_confidence"), number),
        **{n: number if "_" in n else of_a_class for n in columns if n.startswith("top")},
    }
    return pa.schema({name: kinds.get(name, pa.string()) for name in columns})


@contextlib.contextmanager
def parquet_writer(path: Path, named: bool) -> Iterator[Callable[[Columns], None]]:
    """`named` says whether the classes are texts."""
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter
    except ImportError as error:
        raise TuringError(missing_extra("writing Parquet", "ray")) from error

    with contextlib.ExitStack() as stack:
        file, waiting, size = None, list[Any](), 0

        def flush() -> None:
            nonlocal size
            if file and waiting:
                file.write_table(pa.concat_tables(waiting))
            waiting[:], size = [], 0

        def write(columns: Columns) -> None:
            nonlocal file, size
            file = file or stack.enter_context(ParquetWriter(path, _schema(columns, named)))
            rows = [{k: _storable(v) for k, v in row.items()} for row in rows_of(columns, False)]
            waiting.append(pa.Table.from_pylist(rows, file.schema))
            if (size := size + waiting[-1].nbytes) > _BYTES_IN_A_GROUP:
                flush()

        yield write
        flush()
