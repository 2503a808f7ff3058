"""Tokenized samples, which are kept in a temporary file. Memory holds a few numbers for each."""

import array
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qwen_gdn.data.messages import Image


class Sample(NamedTuple):
    """The first token is never `trained`: nothing predicts it."""

    ids: np.ndarray  # int32
    trained: np.ndarray  # bool
    images: tuple[Image, ...] = ()


class _SampleFile:
    """Each sample is its ids, its mask and its pickled images. The file has no name, so even a kill removes it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self.lengths, self.trained_counts = array.array("q", [0]), array.array("q"), array.array("q")

    def append(self, sample: Sample) -> None:
        stored = sample.ids.astype(np.int32, copy=False).tobytes() + sample.trained.tobytes()
        if sample.images:
            stored += pickle.dumps(sample.images)
        try:
            self._file.write(stored)
        except OSError as error:
            raise OSError(
                f"Cannot keep the tokens in {tempfile.gettempdir()} ({error}). Set TMPDIR to a folder with room for 5 "
                f"bytes a token."
            ) from None
        self._offsets.append(self._offsets[-1] + len(stored))
        self.lengths.append(len(sample.ids))
        self.trained_counts.append(int(np.count_nonzero(sample.trained)))

    def read(self, number: int) -> Sample:
        start, length = self._offsets[number], self.lengths[number]
        self._file.seek(start)
        stored = self._file.read(self._offsets[number + 1] - start)
        images = pickle.loads(stored[5 * length :]) if len(stored) > 5 * length else ()
        return Sample(np.frombuffer(stored, np.int32, length), np.frombuffer(stored, bool, length, 4 * length), images)


class Samples:
    """Some samples of a file, in some order."""

    __slots__ = ("_file", "_numbers")

    def __init__(self, file: _SampleFile, numbers: np.ndarray) -> None:
        self._file, self._numbers = file, numbers

    @classmethod
    def store(cls, samples: Iterable[Sample]) -> "Samples":
        file = _SampleFile()
        for sample in samples:
            file.append(sample)
        return cls(file, np.arange(len(file.lengths)))

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._file.read, self._numbers)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Samples":
        return Samples(self._file, self._numbers[chosen])

    @property
    def lengths(self) -> np.ndarray:
        return np.frombuffer(self._file.lengths, np.int64)[self._numbers]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def trained_tokens(self) -> int:
        return int(np.frombuffer(self._file.trained_counts, np.int64)[self._numbers].sum())
