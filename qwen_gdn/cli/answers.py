"""The output of `generate --input`: a line of JSON for each record, in order.

Lines are only ever appended, and each repeats its record. So the file itself shows which input it belongs to and how
far a run got, and a kill can damage only its last line.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from qwen_gdn.data.fields import field_name, is_blank
from qwen_gdn.data.prompts import Prompt
from qwen_gdn.data.reading import shown

_OTHER_FORMATS = (".gz", ".csv", ".tsv", ".parquet", ".arrow")
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers split lines there too
_CUT_STRING = re.compile(rb'"[^"\\]*(\\.[^"\\]*)*["\\]?')
_LONGEST_LINE = 2**30  # bytes; an unrelated file need not have any line end


def line_start(prompt: Prompt) -> bytes:
    """A record's line, up to the value of its completion."""
    return _encode(_kept(prompt.record) | {"completion": ""}).removesuffix(b'""}')


def line_end(completion: str) -> bytes:
    return _encode(completion) + b"}\n"


def _encode(value: object) -> bytes:
    """Half of a surrogate pair, in a field that is only copied, is written as JSON's escape for it."""
    return json.dumps(value, ensure_ascii=False).translate(_LINE_ENDS).encode(errors="backslashreplace")


def _kept(record: dict[str, object]) -> dict[str, object]:
    """The fields that are copied. A completion that the record came with gets a name that is free."""
    kept: dict[str, object] = {}
    for name, value in record.items():
        if field_name(name) == "completion":
            if is_blank(value):
                continue
            name = "original_completion"
            while name in record or name in kept:
                name = f"original_{name}"
        kept[name] = value
    return kept


class Answers:
    """Get one from `open_answers`. Show it the input with `match`, and then add to it with `appending`."""

    def __init__(self, path: Path, settings_path: Path) -> None:
        self.path, self._settings_path = path, settings_path
        self.count = 0  # of the answers that earlier runs left
        self._end, self._lacks_newline = 0, False  # of the last of those

    def match(self, prompts: Iterator[Prompt]) -> None:
        """Takes the prompts that the file has begun to answer, and refuses a file that holds anything else."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                if line.isspace():
                    continue
                prompt = next(prompts, None)
                if prompt is not None and _answers(line, prompt):
                    self.count, self._end, self._lacks_newline = self.count + 1, file.tell(), not line.endswith(b"\n")
                elif prompt is None or not _is_cut_short(line, prompt):
                    cause = "comes after the last record" if prompt is None else f"does not answer {prompt.place}"
                    raise FileExistsError(
                        f"{self.path}, line {number} {cause}, so that file is not this input's output. It was left "
                        f"as it is. Give another --output, or delete it to start again."
                    )

    def check_settings(self, settings: Mapping[str, object]) -> None:
        """Refuses to finish a run with other settings than it began with."""
        if not (self.count and self._settings_path.is_file() and (text := self._settings_path.read_bytes())):
            return
        try:
            earlier = dict(json.loads(text))
        except (ValueError, TypeError):
            raise ValueError(f"{self._settings_path} is damaged. Delete it.") from None
        for name, value in json.loads(json.dumps(settings)).items():
            if earlier.get(name) != value:
                began = f"without {name}" if earlier.get(name) is None else f"with {name} {shown(earlier[name])}"
                raise ValueError(
                    f"{self.path} was begun {began}. Use the same settings, or give another --output. To mix "
                    f"settings in one file, delete {self._settings_path}."
                )

    @contextlib.contextmanager
    def appending(self, settings: Mapping[str, object]) -> Iterator[BinaryIO]:
        """The file, without the torn line of a killed run. `settings` are kept beside it until `finish`."""
        self._settings_path.write_text(json.dumps(settings))
        with self.path.open("ab") as file:
            file.truncate(self._end)
            file.write(b"\n" * self._lacks_newline)
            yield file
            file.flush()
            os.fsync(file.fileno())

    def finish(self) -> None:
        if self._lacks_newline and self.path.stat().st_size == self._end:
            with self.path.open("ab") as file:
                file.write(b"\n")
        self._settings_path.unlink(missing_ok=True)


def _answers(line: bytes, prompt: Prompt) -> bool:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(found, dict) and isinstance(found.pop("completion", None), str) and found == _kept(prompt.record)


def _is_cut_short(line: bytes, prompt: Prompt) -> bool:
    start = line_start(prompt)
    if line.endswith(b"\n"):
        return False
    return start.startswith(line) or (line.startswith(start) and bool(_CUT_STRING.fullmatch(line, len(start))))


@contextlib.contextmanager
def open_answers(path: Path, source: str) -> Iterator[Answers]:
    """Keeps other runs out of the file. The system releases the lock of a killed process."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise ValueError(f"{path} is not a file, which a later run could resume. Give one, such as answers.jsonl.")
    if path.exists() and os.path.exists(source) and path.samefile(source):
        raise ValueError(f"{path} is the input. Give another --output.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only. Give another --output.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"The output is plain JSON lines, which {path} would hide. Give a name that ends in .jsonl.")
    real = Path(os.path.realpath(path))  # so that a link to it takes the same lock
    lock_path = real.with_name(f".{real.name}.qwen_gdn.lock")
    lock = FileLock(lock_path)
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"{path} is in use by another run. Stop that run, or give another --output.") from None
    except (OSError, NotImplementedError) as error:
        raise OSError(f"{path} cannot be written to or locked ({error}). Give another --output.") from None
    try:
        yield Answers(path, real.with_name(f".{real.name}.qwen_gdn.json"))
    finally:
        with contextlib.suppress(OSError):  # Windows deletes no open file, and filelock does it there
            lock_path.unlink()
        lock.release()
