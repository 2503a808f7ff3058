"""The rows of Parquet files, Arrow files and Arrow tables."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from qwen_gdn.data.files import is_gzipped, read_bytes, suffix_of
from qwen_gdn.data.reading import MAX_DEPTH, MAX_SIZE, TOO_LARGE, Reading, Row, check_depth, decode_json

if TYPE_CHECKING:
    import pyarrow

BATCH_ROWS = 256


def read_arrow(path: Path, reading: Reading) -> Iterator[Row]:
    import pyarrow

    kind = "Parquet" if suffix_of(path) == ".parquet" else "Arrow"
    with contextlib.ExitStack() as stack:
        if is_gzipped(path):  # both formats need to seek
            file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(read_bytes(path, Reading()))
        else:
            file = stack.enter_context(path.open("rb"))
        batches = _parquet_batches(file) if kind == "Parquet" else _arrow_batches(file)
        try:
            yield from rows_of(_reporting(batches, path.stat().st_size, reading), str(path), path.parent)
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a whole {kind} file ({error}). Copy or write it again.") from None


def _parquet_batches(file: IO[bytes]) -> Iterator[tuple["pyarrow.RecordBatch", float]]:
    """Each batch, and the fraction of the file that it ends at."""
    import pyarrow.parquet

    table, done = pyarrow.parquet.ParquetFile(file), 0
    for batch in table.iter_batches(BATCH_ROWS, use_threads=False):
        done += len(batch)
        yield batch, done / max(table.metadata.num_rows, 1)


def _arrow_batches(file: IO[bytes]) -> Iterator[tuple["pyarrow.RecordBatch", float]]:
    import pyarrow.ipc

    size = file.seek(0, 2)
    file.seek(0)
    has_footer = file.read(6) == b"ARROW1"  # `datasets` writes the streaming format, which has none
    file.seek(0)
    if has_footer:
        table = pyarrow.ipc.open_file(file)
        for number in range(table.num_record_batches):
            yield table.get_batch(number), (number + 1) / table.num_record_batches
    else:
        for batch in pyarrow.ipc.open_stream(file):
            yield batch, file.tell() / size


def _reporting(
    batches: Iterable[tuple["pyarrow.RecordBatch", float]], size: int, reading: Reading
) -> Iterator["pyarrow.RecordBatch"]:
    done = 0
    for batch, fraction in batches:
        yield batch
        reading.progress(round(size * fraction) - done)
        done = round(size * fraction)


def rows_of(batches: Iterable["pyarrow.RecordBatch | pyarrow.Table"], name: str, folder: Path) -> Iterator[Row]:
    import pyarrow

    number = 0
    for batch in batches:
        row_type = pyarrow.struct(batch.schema)
        layout = str(row_type)
        is_encoded, is_large = "map<" in layout or "arrow.json" in layout, batch.nbytes > MAX_SIZE
        may_be_deep = layout.count("<") > MAX_DEPTH
        for start in range(0, len(batch), BATCH_ROWS):
            for index, value in enumerate(batch.slice(start, BATCH_ROWS).to_pylist(), start):
                number += 1
                place = f"{name}, row {number}"
                try:
                    if is_large and batch.take([index]).nbytes > MAX_SIZE:
                        raise ValueError(TOO_LARGE)
                    if may_be_deep:
                        check_depth(value)
                    value = _decoded(value, row_type) if is_encoded else value
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from None
                yield Row(place, value, folder)


def _decoded(value: object, kind: "pyarrow.DataType") -> object:
    """Arrow gives a map as a list of pairs, and a value of its JSON type as a string."""
    import pyarrow

    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return decode_json(value.strip())[0]
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _decoded(inner, kind.item_type) for key, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(inner, kind.value_type) for inner in value]
    return value
