"""The data of a run, checked in a pass that needs no tokenizer, so that a mistake shows before the slow imports."""

import collections
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from qwen_gdn.data.reading import Reading
from qwen_gdn.data.records import Record, Text, read_records
from qwen_gdn.data.sources import Source, open_source
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.terminal import printable

_RANK_VARIABLES = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")  # those that Accelerate reads
_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
SECONDS_BETWEEN_LINES = 30  # of progress, where there is no terminal
_SECONDS_BEFORE_BAR = 1


def is_main_process() -> bool:
    """Known before the process group starts."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") in ("0", "-1")


def process_count(config: FinetuneConfig) -> int:
    """Known before the process group starts. A dry run without a launcher stands for one context-parallel group."""
    launched = int(next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), 1))
    return config.context_parallel if config.dry_run and launched == 1 else launched


def say(*lines: str) -> None:
    if lines and is_main_process():
        tqdm.write(printable("\n".join(lines)), file=sys.stderr)


class Inputs:
    """DATA, and the held-out data if there is a file or a folder of it."""

    def __init__(self, config: FinetuneConfig) -> None:
        self._columns = {ours: theirs for ours, theirs in config.columns or () if ours != "ignore"}
        self._ignore = frozenset(theirs for ours, theirs in config.columns or () if ours == "ignore")
        held_out = config.held_out if isinstance(config.held_out, Path) else None
        others = [config.out, *filter(None, [held_out])]
        self.training = open_source(config.data, config.split, config.subset, others)
        self.held_out = None if held_out is None else open_source(held_out, exclude=[config.out, Path(config.data)])
        self.first_image: str | None = None  # the place of the first record that has one
        self.notes: list[str] = []
        for source in filter(None, [self.training, self.held_out]):
            self._check(source)

    def records(self, source: Source, action: str, reading: Reading | None = None) -> Iterator[Record]:
        """The records of `source`, under a progress bar if they take a while."""
        reading = reading or Reading(self._columns, self._ignore)
        with tqdm(
            desc=printable(f"{action} {source.name}"),
            total=source.size,
            unit="B",
            unit_scale=True,
            delay=_SECONDS_BEFORE_BAR,
            mininterval=0.1 if sys.stderr.isatty() else SECONDS_BETWEEN_LINES,
            maxinterval=2 * SECONDS_BETWEEN_LINES,
            disable=not is_main_process(),
        ) as bar:
            reading.progress = bar.update
            yield from read_records(source, reading)

    def _check(self, source: Source) -> None:
        reading = Reading(self._columns, self._ignore)
        for record in self.records(source, "Checking", reading):
            if isinstance(record, Text):
                collections.deque(record.blocks, maxlen=0)
            elif record.images and self.first_image is None:
                self.first_image = record.place
        if source is self.training and (absent := sorted(self._columns.keys() - reading.seen)):
            raise ValueError(f"{source.name} has no column {self._columns[absent[0]]}. Correct --columns.")
        self.notes += reading.notes
        if reading.ignored:
            self.notes.append(f"Ignored fields of {source.name}: {', '.join(sorted(reading.ignored)):.300}.")
