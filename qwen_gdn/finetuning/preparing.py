"""From the inputs of a run to its samples, none of them longer than --max-length."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.files import ADAPTER_CONFIG
from qwen_gdn.checkpoint.hub import load_tokenizer
from qwen_gdn.checkpoint.quantizer import already_quantized, stored_settings
from qwen_gdn.data.messages import Image
from qwen_gdn.data.records import Record, Text
from qwen_gdn.data.sources import Source
from qwen_gdn.distributed.context_parallel import check_group_size
from qwen_gdn.finetuning import tokenizing
from qwen_gdn.finetuning.batches import hold_out
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.images import ImageProcessor
from qwen_gdn.finetuning.inputs import Inputs, process_count
from qwen_gdn.finetuning.mtp import check_trainable_head
from qwen_gdn.finetuning.samples import Sample, Samples
from qwen_gdn.finetuning.tokenizing import Tokenized
from qwen_gdn.quantization.formats import REMEDY, check_settings, is_ours

Tokenize = Callable[[Iterable[Record], PreTrainedTokenizerBase], Iterator[Tokenized]]

_SPLIT, _TRUNCATED, _DROPPED = (
    "split into several samples, with nothing lost",
    "cut at the end",
    "left out, as the answer starts too late",
)


class Prepared(NamedTuple):
    training: Samples
    held_out: Samples
    tokenizer: PreTrainedTokenizerBase
    images: ImageProcessor | None  # if the data has any
    report: list[str]

    def checksum(self) -> str:
        digest = hashlib.sha256(repr([len(self.training), len(self.held_out)]).encode())
        for samples in (self.training, self.held_out):
            for sample in samples:
                digest.update(sample.ids.tobytes() + sample.trained.tobytes())
                for image in sample.images:
                    digest.update(image.read_bytes() if isinstance(image, Path) else image)
        return digest.hexdigest()[:16]


def prepare(config: FinetuneConfig, inputs: Inputs, tokenize: Tokenize = tokenizing.tokenize) -> Prepared:
    """Of the model, this reads the config, the tokenizer and the image processor, and no weights."""
    tokenizer, model_config = load_tokenizer(config.model), load_config(config.model, {})
    _check_trainable(config, stored_settings(model_config))
    if config.train_mtp and (folder := Path(config.model).expanduser()).is_dir():
        check_trainable_head(folder, config.model)
    check_group_size(model_config, config.context_parallel, process_count(config))
    if tokenizer.eos_token is None:
        raise ValueError(f"The tokenizer of {config.model} has no eos_token. Set it in tokenizer_config.json.")
    if config.train_vision and inputs.first_image is None:
        raise ValueError(f"--train-vision needs images, but {config.data} has none. Drop that flag.")
    images = None if inputs.first_image is None else ImageProcessor(config.model, model_config, inputs.first_image)
    builder = SampleBuilder(config.max_length, model_config.get_text_config().vocab_size, images)

    def samples_of(source: Source) -> Samples:
        samples = Samples.store(builder.build(tokenize(inputs.records(source, "Tokenizing"), tokenizer)))
        if not samples:
            raise ValueError(
                f"{source.name}: no record has an answer that starts within {config.max_length} tokens. Raise "
                f"--max-length."
            )
        return samples

    training = samples_of(inputs.training)
    if inputs.held_out is not None:
        held = samples_of(inputs.held_out)
    else:
        training, held = hold_out(training, config.held_out_fraction, config.seed)
    summary = (
        f"{len(training):,} samples of {training.tokens:,} tokens, with the loss on {training.trained_tokens:,}; "
        f"{len(held):,} more are held out."
    )
    return Prepared(training, held, tokenizer, images, [*inputs.notes, summary, *builder.report()])


class SampleBuilder:
    """Fits sequences to a length, and counts those that were longer."""

    def __init__(self, limit: int, vocabulary: int, images: ImageProcessor | None = None) -> None:
        self._limit, self._vocabulary, self._images = limit, vocabulary, images
        self._overlong = collections.Counter[str]()
        self._first_overlong: dict[str, str] = {}

    def build(self, sequences: Iterable[Tokenized]) -> Iterator[Sample]:
        for sequence in sequences:
            yield from self._split(sequence) if isinstance(sequence.record, Text) else self._truncate(sequence)

    def report(self) -> list[str]:
        return [
            f"Longer than --max-length {self._limit} and {fate}: {count:,} (the first is {self._first_overlong[fate]})."
            for fate, count in self._overlong.items()
        ]

    def _count(self, fate: str, place: str) -> None:
        self._overlong[fate] += 1
        self._first_overlong.setdefault(fate, place)

    def _split(self, sequence: Tokenized) -> Iterator[Sample]:
        """Neighbouring samples share one token, so that every token but the first is predicted once."""
        place, limit, is_split = sequence.record.place, self._limit, False
        ids: list[int] = []
        for part in sequence.parts:
            self._check_image_tokens(part.ids, 0, place)
            ids += part.ids
            while len(ids) > limit:
                yield self._sample(ids[:limit], bytearray(b"\1" * limit), place)
                del ids[: limit - 1]
                is_split = True
        if len(ids) > 1:
            yield self._sample(ids, bytearray(b"\1" * len(ids)), place)
        if is_split:
            self._count(_SPLIT, place)

    def _truncate(self, sequence: Tokenized) -> Iterator[Sample]:
        place, images, limit = sequence.record.place, sequence.images, self._limit
        ids: list[int] = []
        trained = bytearray()
        for part in sequence.parts:
            if len(ids) <= limit or images:
                ids += part.ids
                trained += part.trained
        self._check_image_tokens(ids, len(images), place)
        starts = self._expand_images(ids, trained, images, place)
        last_trained = trained.rfind(1, 1, limit)
        if len(ids) > limit:
            self._count(_DROPPED if last_trained < 0 else _TRUNCATED, place)
            limit = last_trained + 1 if images else limit  # an image cannot be cut
        if last_trained > 0:
            yield self._sample(ids[:limit], trained[:limit], place, images[: sum(start < limit for start in starts)])

    def _check_image_tokens(self, ids: list[int], images: int, place: str) -> None:
        if self._images is not None and (found := ids.count(self._images.token)) != images:
            raise ValueError(
                f"{place}: {images} images, but {found} image tokens. Remove such tokens from the text, and check "
                f"that the model's chat template writes one for each image."
            )

    def _expand_images(self, ids: list[int], trained: bytearray, images: tuple[Image, ...], place: str) -> list[int]:
        """Repeats each image's token once for each of its embeddings. Returns where the images start."""
        starts, end = [], 0
        if self._images is not None:
            for image in images:
                start, count = ids.index(self._images.token, end), self._images.count_tokens(image, place)
                ids[start : start + 1], trained[start : start + 1] = [self._images.token] * count, bytes(count)
                starts.append(start)
                end = start + count
        return starts

    def _sample(self, ids: list[int], trained: bytearray, place: str, images: tuple[Image, ...] = ()) -> Sample:
        if (largest := max(ids)) >= self._vocabulary:
            raise ValueError(
                f"{place}: the tokenizer gives token {largest}, but the model has only {self._vocabulary}. Check that "
                f"they belong together."
            )
        trained[0] = 0
        return Sample(np.array(ids, np.int32), np.frombuffer(trained, bool), images)


def _check_trainable(config: FinetuneConfig, quantization: object) -> None:
    if quantization and config.quantize:
        raise already_quantized(config.model)
    if is_ours(quantization):
        check_settings(quantization, config.model)
        if not config.lora:
            raise ValueError(
                f"{config.model} is quantized, so its weights cannot be trained. Add --lora RANK, or use its 16-bit "
                f"original."
            )
    elif quantization:
        raise ValueError(f"{config.model} is quantized in a format that this command cannot train on. {REMEDY}")
    if quantization and Path(config.model, ADAPTER_CONFIG).is_file():
        raise ValueError(
            f"{config.model} holds an unmerged adapter, which a new run would not start from. Give its base model, or "
            f"merge the adapter into a 16-bit copy first."
        )
