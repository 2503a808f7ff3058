"""From a file to its rows, each with the place that an error should name. What the rows mean is left to `records`."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Rows = Iterator[tuple[str, Any]]

CONTENT_COLUMNS = {"text", "messages", "prompt", "completion"}
_DELIMITERS = (",", ";", "\t", "|")
_TITLE_ROWS = 10  # the most that may stand above a header
_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte-order mark between them


def read_rows(path: Path) -> Rows:
    kinds = ", ".join(_READERS)
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} {'is not a file' if path.exists() else 'does not exist'}. Give one of {kinds}."
        )
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"{path} is not of a known kind. Save it as, or rename it to, one of {kinds}.")
    return _READERS[path.suffix.lower()](path)


def column_name(name: object) -> str:
    return str(name).strip().lower()


def _decode(path: Path) -> str:
    """The file's text, with every kind of line end as a newline."""
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        found = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
        raise ValueError(f"{path}, line {line}: {found}. Save the file as UTF-8.") from None
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise ValueError(f"{path}, line {line}: a zero byte, which text does not have. Save the file as UTF-8 text.")
    return text


def _plain(path: Path) -> Rows:
    yield str(path), {"text": _decode(path).strip()}


def _json(path: Path) -> Rows:
    """Values one after another, or in lists: .json and .jsonl files are often each other."""
    text, decoder = _decode(path), json.JSONDecoder(strict=False)
    at, line, in_list = 0, 1, False

    def advance(to: int) -> None:
        nonlocal at, line
        end = _GAP.match(text, to).end()  # type: ignore[union-attr]
        at, line = end, line + text.count("\n", at, end)

    advance(0)
    while at < len(text):
        if text[at] == ("]" if in_list else "["):
            in_list = not in_list
            advance(at + 1)
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path}, line {line}: not valid JSON ({cause}). Correct or remove that record.") from None
        yield f"{path}, line {line}", value
        advance(end)
        if text.startswith(",", at):
            advance(at + 1)
    if in_list:
        raise ValueError(f"{path}, line {line}: the list never ends, so the file is cut short. Copy or write it again.")


def _delimited(path: Path) -> Rows:
    text = _decode(path)
    csv.field_size_limit(2**31 - 1)
    readings = []
    for delimiter, spaced in itertools.product(_DELIMITERS, (False, True)):
        rows = _split(path, text, delimiter, spaced)
        if found := _find_header(rows):
            readings.append((*found, rows, delimiter))
    # Under a wrong delimiter, a later line such as "audio, text, image" looks like a header too.
    first_line, errors = min((reading[0] for reading in readings), default=0), []
    for start, header, rows, delimiter in readings:
        if start > first_line:
            continue
        try:
            placed = ((f"{path}, line {line}", cells) for line, cells in rows)
            return iter([(place, _by_column(place, header, cells, delimiter)) for place, cells in placed])
        except ValueError as error:  # the header of a single column does not show the delimiter
            errors.append(error)
    first = text.strip().partition("\n")[0][:80]
    remedy = "Its first line must name a column text, or messages, or prompt and completion."
    raise errors[0] if errors else ValueError(f"{path}, line 1: {first!r} is not a known header. {remedy}")


def _find_header(rows: Iterator[tuple[int, list[str]]]) -> tuple[int, list[str]] | None:
    """Reads `rows` up to the header, and returns its line and its cells."""
    above = 0
    with contextlib.suppress(ValueError):
        for line, cells in itertools.islice(rows, _TITLE_ROWS + 1):
            known = CONTENT_COLUMNS.intersection(map(column_name, cells))
            filled = sum(bool(cell.strip()) for cell in cells)
            if known:
                is_record = len(known) == 1 and 1 < filled <= above  # of a table with other columns: "1,text,Hello"
                has_spaces = cells[1:] and all(cell.startswith(" ") for cell in cells[1:])  # after each delimiter
                return None if is_record or has_spaces else (line, cells)
            above = max(above, filled)
    return None


def _split(path: Path, text: str, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = 'Close each quote, and write a quote inside quotes as "".'
        raise ValueError(f"{path}, line {line}: broken quoting ({error}). {remedy}") from None


def _by_column(place: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise ValueError(
            f"{place}: {len(cells)} fields, but the header has {len(header)}. Put quotes around text that holds "
            f"{delimiter!r}."
        )
    if repeated := [name for name in header if column_name(name) in CONTENT_COLUMNS and header.count(name) > 1]:
        raise ValueError(f"{place}: the header has {repeated[0]!r} twice. Keep one of the two columns.")
    if cells == header:  # files were joined
        return {}
    return dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Copy or write it again.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


_READERS = {
    ".txt": _plain,
    ".md": _plain,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
}
