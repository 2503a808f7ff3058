"""From a file to its rows, read as they are asked for. What the rows mean is left to `records`."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from qwen_gdn.data.arrow import read_arrow
from qwen_gdn.data.files import read_text
from qwen_gdn.data.reading import MAX_SIZE, TOO_LARGE, Document, Reading, Row, decode_json
from qwen_gdn.data.tables import read_table

_NOT_A_GAP = re.compile(r"[^\s\ufeff]")  # files that were joined have a byte-order mark between them


def _read_document(path: Path, reading: Reading) -> Iterator[Row]:
    blocks = _stripped(read_text(path, reading))
    if first := next(blocks, ""):
        yield Row(str(path), Document(itertools.chain([first], blocks)), path.parent)


def _stripped(blocks: Iterator[str]) -> Iterator[str]:
    """The blocks without the white space at the start and the end of the whole text."""
    spaces: list[str] | None = None  # since the last other character, if there was one
    for block in blocks:
        if text := block.rstrip():
            yield from [text.lstrip()] if spaces is None else [*spaces, text]
            spaces = []
        if spaces is not None:
            spaces.append(block[len(text) :])


class _JsonText:
    """A position in a JSON file, of which only the text around that position is in memory."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._text, self._at = blocks, "", 0
        self.line = 1

    def peek(self) -> str:
        """Skips white space and returns the next character, which is empty at the end of the file."""
        while not (found := _NOT_A_GAP.search(self._text, self._at)):
            self.skip(len(self._text) - self._at)
            if not self._read_more():
                return ""
        self.skip(found.start() - self._at)
        return found[0]

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def value(self, place: str) -> object:
        while True:
            try:
                value, end = decode_json(self._text, self._at)
            except json.JSONDecodeError as error:
                # Text that stops too early fails in a string, or within one escape or literal of its end.
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and len(self._text) - self._at > MAX_SIZE:
                    raise ValueError(f"{place}: {TOO_LARGE}") from None
                line = self.line + self._text.count("\n", self._at, error.pos)
                if not (may_go_on and self._read_more()):
                    cause = f"{error.msg.removesuffix(' at')} in line {line}"
                    raise ValueError(f"{place}: not valid JSON ({cause}). Correct or remove that record.") from None
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            else:
                self.skip(end - self._at)
                return value

    def _read_more(self) -> bool:
        """Doubles the text that is left, so that a long record is not parsed again for each block."""
        parts, added = [self._text[self._at :]], 0
        for block in self._blocks:
            parts.append(block)
            if (added := added + len(block)) > len(parts[0]):
                break
        self._text, self._at = "".join(parts), 0
        return added > 0


def _read_json(path: Path, reading: Reading) -> Iterator[Row]:
    """Values one after another, or in lists: .json and .jsonl files are often each other."""
    text, folder, in_list = _JsonText(read_text(path, reading)), path.parent, False
    while character := text.peek():
        if character == ("]" if in_list else "["):
            in_list = not in_list
            text.skip(1)
            continue
        place = f"{path}, line {text.line}"
        yield Row(place, text.value(place), folder)
        if text.peek() == ",":
            text.skip(1)
    if in_list:
        raise ValueError(
            f"{path}, line {text.line}: the list never ends, so the file is cut short. Copy or write it again."
        )


READERS: dict[str, Callable[[Path, Reading], Iterator[Row]]] = {
    ".txt": _read_document,
    ".md": _read_document,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_arrow,
    ".arrow": read_arrow,
}
