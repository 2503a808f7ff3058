"""The rows of CSV and TSV files. A table that can be read in two ways is refused, with the line."""

import collections
import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from qwen_gdn.data.fields import CONTENT_NAMES, field_name
from qwen_gdn.data.files import read_text, suffix_of
from qwen_gdn.data.reading import MAX_SIZE, TOO_LARGE, Purpose, Reading, Row, shown

_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\ud800"  # for a single column: decoded text never holds a surrogate
_TITLE_ROWS = 10  # the most that may stand above a header
_HEAD_LINES = 1000  # the header is looked for in these


class _Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    has_title: bool


class _Split(NamedTuple):
    """A row: its first line's number, its cells, and the lines that it was read from."""

    line: int
    cells: list[str]
    lines: list[str]


def read_table(path: Path, reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # MAX_SIZE is the limit
    lines, known = _lines(path, reading), CONTENT_NAMES | set(reading.columns.values())
    head = list(itertools.islice(lines, _HEAD_LINES))
    header = _find_header(path, head, known, reading.purpose)
    if header.has_title:
        reading.notes.append(f"{path}: the header is line {header.line}, and the title above it is not data.")
    names = _column_names(path, header, known)
    is_tsv = header.delimiter == "\t" or (header.delimiter == _NO_DELIMITER and suffix_of(path) == ".tsv")
    rows = _split(path, itertools.chain(head, lines), header.delimiter, header.spaced, is_tsv)
    first_ending: dict[bool, str] = {}  # the first row with, and the first without, a delimiter at its end
    for row in rows:
        if row.line <= header.line:
            continue
        place, cells = f"{path}, line {row.line}", row.cells
        if _repeats_header(place, cells, names):
            continue
        if _filled(cells[len(names) :]) and not header.spaced:  # a, "b, c"
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader(row.lines, delimiter=header.delimiter, skipinitialspace=True, strict=True))
        if _filled(cells[len(names) :]):
            raise ValueError(
                f"{place}: {len(cells)} fields, but the header has {len(names)}. Put quotes around text that holds "
                f"{header.delimiter!r}."
            )
        if is_tsv:
            _check_quotes(place, row.lines, names, known)
        elif _filled(cells[len(names) - 1 :]) and not row.lines[-1].rstrip().endswith(('"', f'"{header.delimiter}')):
            first_ending.setdefault(len(cells) > len(header.cells), place)
            if len(first_ending) == 2:
                raise ValueError(
                    f"{first_ending[True]}: unlike other rows, it ends with {header.delimiter!r}. Remove that, or put "
                    f"quotes around the text that it belongs to."
                )
        yield Row(place, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")), path.parent, True)


def _lines(path: Path, reading: Reading) -> Iterator[str]:
    start, count = "", 0
    for block in read_text(path, reading):
        *whole, start = (start + block).split("\n")
        yield from (f"{line}\n" for line in whole)
        count += len(whole)
        if len(start) > MAX_SIZE:
            raise ValueError(f"{path}, line {count + 1}: {TOO_LARGE}")
    if start:
        yield start


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _split(path: Path, lines: Iterator[str], delimiter: str, spaced: bool, is_tsv: bool) -> Iterator[_Split]:
    """The rows that are not blank. Many TSV writers never quote, so there a quote that encloses no cell is text."""
    line, unread = 1, collections.deque[str]()
    used: list[str] = []  # the lines of the row that is being read

    def feed() -> Iterator[str]:
        size = 0
        while (text := unread.popleft() if unread else next(lines, None)) is not None:
            size = len(text) + (size if used else 0)
            if size > MAX_SIZE:
                raise ValueError(f"{path}, line {line}: a quote is never closed, or {TOO_LARGE}")
            used.append(text)
            yield text

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                if _filled(cells):
                    yield _Split(line, cells, used)
                line, used = line + len(used), []
            return
        except csv.Error as error:
            if not is_tsv:
                cause = str(error).replace(f"'{_NO_DELIMITER}'", "the end of the line")
                remedy = 'Close each quote, and write a quote inside quotes as "".'
                raise ValueError(f"{path}, line {line}: broken quoting ({cause}). {remedy}") from None
        yield _Split(line, used[0].removesuffix("\n").split(delimiter), used[:1])
        unread.extendleft(reversed(used[1:]))
        line, used = line + 1, []


def _find_header(path: Path, head: list[str], known: frozenset[str], purpose: Purpose) -> _Header:
    """The first row that names a column of ours. Rows above it could be data, unless they are narrower or set off."""
    found = []
    for delimiter, spaced in itertools.product(_DELIMITERS, (False, True)):
        widest = 0
        with contextlib.suppress(ValueError):
            for row in itertools.islice(_split(path, iter(head), delimiter, spaced, False), _TITLE_ROWS + 1):
                if row.line == 1 and row.lines[0].strip('"').lower().startswith("sep="):  # Excel's
                    continue
                if known.intersection(map(field_name, row.cells)):
                    has_spaces = row.cells[1:] and all(cell.startswith(" ") for cell in row.cells[1:])
                    if (_filled(row.cells) > widest or _is_set_off(head, row.line)) and not has_spaces:
                        chosen = delimiter if row.cells[1:] else _NO_DELIMITER
                        found.append(_Header(row.line, row.cells, chosen, spaced, widest > 0))
                    break
                widest = max(widest, _filled(row.cells))
    if not found:
        line, first = next(((n, text.strip()) for n, text in enumerate(head, 1) if text.strip()), (1, ""))
        raise ValueError(
            f"{path}, line {line}: {shown(first)} is not a header that names {purpose.forms}. Make the header the "
            f"first line, and name other columns with --columns {purpose.columns}."
        )
    return min(found, key=lambda header: (header.line, -len(header.cells)))


def _is_set_off(head: list[str], line: int) -> bool:
    """Whether the lines above `line` are comments, or a blank line parts them from a table that has none."""
    lines = [text.strip(' \n"' + "".join(_DELIMITERS)) for text in head]  # a spreadsheet's blank row has those
    above, below = lines[: line - 1], "\n".join(lines[line - 1 :]).strip()
    if all(text.startswith("#") for text in above if text):
        return True
    return not above[-1] and "\n" in below and "\n\n" not in below


def _column_names(path: Path, header: _Header, known: frozenset[str]) -> list[str]:
    """A different name for each column, up to the last one that the header names."""
    last = max(number for number, cell in enumerate(header.cells, 1) if cell.strip())
    names: dict[str, str] = {}
    for number, cell in enumerate(header.cells[:last], 1):
        if (name := field_name(cell)) in names and name in known:
            raise ValueError(f"{path}, line {header.line}: the header has {cell!r} twice. Keep one of the two columns.")
        unique = cell if name and name not in names else f"column_{number}"
        names[field_name(unique)] = unique
    return list(names.values())


def _repeats_header(place: str, cells: list[str], names: list[str]) -> bool:
    """Files that were joined repeat the header. With a single column, that row could as well be a text."""
    if len(cells) < len(names) or _filled(cells[len(names) :]):
        return False
    if len(names) == 1 and cells[0].removeprefix("\ufeff") == names[0]:
        raise ValueError(
            f"{place}: {shown(cells[0])} may be a text, or the header again. Remove that line, or use JSON lines."
        )
    if len(names) == 1 or sum(map(len, cells)) > 2 * sum(map(len, names)):  # spares nearly every row the rest
        return False
    found = [field_name(cell.strip('\ufeff"')) or f"column_{number}" for number, cell in enumerate(cells, 1)]
    found, wanted = found[: len(names)], [field_name(name) for name in names]
    if found != wanted and sorted(found) == sorted(wanted):
        raise ValueError(f"{place}: the header is repeated in another order. Give each table its own file in a folder.")
    return found == wanted


def _check_quotes(place: str, lines: list[str], names: list[str], known: frozenset[str]) -> None:
    """Refuses a quoted cell of a TSV file whose lines would each be a whole row, if the quotes were text."""
    rows = [line.split("\t") for line in lines if line.strip()]
    if len(rows) < 2 or len(names) < 2 or any(len(cells) != len(names) for cells in rows):
        return
    needed = [number for number, name in enumerate(names) if field_name(name) in known]
    if all(_filled(cells[number] for number in needed) >= min(len(needed), 2) for cells in rows):
        raise ValueError(
            f"{place}: a quote opens here and closes {len(lines) - 1} lines below, so these lines may be one row or "
            f"{len(rows)}. Put a cell that starts with a quote in quotes, and double its own; or use JSON lines."
        )
