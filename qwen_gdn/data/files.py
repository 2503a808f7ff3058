"""From a file, which may be gzipped, to its bytes or its text."""

import codecs
import contextlib
import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from qwen_gdn.data.reading import Reading

BLOCK_BYTES = 2**20


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix_of(path: Path) -> str:
    """The extension that says what the file holds."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def read_bytes(path: Path, reading: Reading) -> Iterator[bytes]:
    done = 0
    with path.open("rb") as raw, gzip.open(raw) if is_gzipped(path) else contextlib.nullcontext(raw) as file:
        try:
            while block := file.read(BLOCK_BYTES):
                yield block
                reading.progress(raw.tell() - done)
                done = raw.tell()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file ({error}). Copy or write it again.") from None


def read_text(path: Path, reading: Reading) -> Iterator[str]:
    """The file's text in blocks, with every kind of line end as a newline."""
    blocks = read_bytes(path, reading)
    block, pending, line = next(blocks, b""), "", 1
    decoder = codecs.getincrementaldecoder(json.detect_encoding(block))()
    while block:
        following = next(blocks, b"")
        try:
            text = pending + decoder.decode(block, final=not following)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            found = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
            raise ValueError(f"{path}, line {line}: {found}. Save the file as UTF-8.") from None
        if following:  # a line end may go on in the next block
            end = max(len(text.rstrip("\r")), len(text) - 2)
            text, pending = text[:end], text[end:]
        else:
            text = text.removesuffix("\x1a")  # the end-of-file mark of DOS
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise ValueError(f"{path}, line {line}: a zero byte, which text does not have. Save the file as UTF-8.")
        yield text
        block, line = following, line + text.count("\n")
