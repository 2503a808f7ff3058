"""The input of `generate --input`, which is read once for each check and once to answer it."""

import argparse
import collections
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from qwen_gdn.data.prompts import Prompt, read_prompts
from qwen_gdn.data.reading import GENERATION, Reading
from qwen_gdn.data.sources import open_source
from qwen_gdn.finetuning.inputs import SECONDS_BETWEEN_LINES
from qwen_gdn.terminal import printable

_TEXT = "Texts, which are continued without the chat template"
_ANSWERED = "Chats that end with an answer, which the model does not see"


def progress_bar(action: str, total: int, unit: str, initial: int = 0, delay: float = 0) -> tqdm:
    return tqdm(
        desc=printable(action),
        total=total,
        initial=initial,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay,
        smoothing=0,  # answers come in bursts
        mininterval=0.1 if sys.stderr.isatty() else SECONDS_BETWEEN_LINES,
        maxinterval=2 * SECONDS_BETWEEN_LINES,
    )


class PromptFile:
    def __init__(self, args: argparse.Namespace, output: Path) -> None:
        self._columns = {ours: theirs for ours, theirs in args.columns or () if ours != "ignore"}
        self._ignore = frozenset(theirs for ours, theirs in args.columns or () if ours == "ignore")
        self.source = open_source(args.input, args.split, args.subset, [output])
        self.count = 0  # these two are known once `checked` is exhausted
        self.notes: list[str] = []

    def checked(self) -> Iterator[Prompt]:
        """Every prompt, in a pass that needs no tokenizer."""
        reading, counts = self._reading(), collections.Counter[str]()
        with progress_bar(f"Checking {self.source.name}", self.source.size, "B", delay=1) as bar:
            reading.progress = bar.update
            for prompt in read_prompts(self.source, reading):
                self.count += 1
                counts[_TEXT] += isinstance(prompt.content, str)
                counts[_ANSWERED] += prompt.had_answer
                yield prompt
        if absent := sorted(self._columns.keys() - reading.seen):
            raise ValueError(f"{self.source.name} has no column {self._columns[absent[0]]}. Correct --columns.")
        self.notes = reading.notes + [f"{kind}: {count:,}." for kind, count in counts.items() if count]
        if reading.ignored:
            self.notes.append(f"Copied, but not shown to the model: {', '.join(sorted(reading.ignored)):.300}.")

    def prompts(self, start: int) -> Iterator[Prompt]:
        """The prompts that were checked, from number `start` on."""
        number = start
        for prompt in itertools.islice(read_prompts(self.source, self._reading()), start, self.count):
            number += 1
            yield prompt
        if number < self.count:
            raise ValueError(f"{self.source.name} has lost records since it was checked. Run the command again.")

    def _reading(self) -> Reading:
        return Reading(self._columns, self._ignore, purpose=GENERATION)
