"""A model and its optimizer, on one process or many: a step, a held-out loss, and the state to resume from."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from qwen_gdn.finetuning.batches import collate, fill, pack
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.images import ImageProcessor
from qwen_gdn.finetuning.mtp import count_head_labels
from qwen_gdn.finetuning.samples import Sample, Samples
from qwen_gdn.finetuning.weights import trained_parameters

_WARMUP, _FINAL_RATE = 0.05, 0.1  # fractions of the steps and of the peak
_MAX_GRADIENT_NORM = 1.0


def learning_rate(peak: float, step: int, steps: int) -> float:
    """A linear rise and a cosine fall. `step` counts from 0, and none has a rate of 0."""
    warmup = math.ceil(_WARMUP * steps)
    if step < warmup:
        return peak * (step + 1) / warmup
    fallen = (1 - math.cos(math.pi * (step + 1 - warmup) / (steps - warmup))) / 2
    return peak * (1 - (1 - _FINAL_RATE) * fallen)


class Losses(NamedTuple):
    """The mean losses of some samples. The MTP head has one only if it is trained."""

    model: float
    head: float | None = None

    def __str__(self) -> str:
        return f"{self.model:.4f}" + ("" if self.head is None else f" (MTP head {self.head:.4f})")

    def named(self, prefix: str) -> dict[str, float]:
        """For a tracker."""
        return {f"{prefix}loss": self.model} | ({} if self.head is None else {f"{prefix}mtp_loss": self.head})


class Trainer:
    """Every process makes the same calls with the same samples, and takes its part of the rows.

    The processes of a context-parallel group take the same rows, and each of them gets the whole loss of a row.
    """

    def __init__(
        self, model: nn.Module, config: FinetuneConfig, accelerator: Accelerator, images: ImageProcessor | None
    ) -> None:
        self._config, self._accelerator = config, accelerator
        self._images, self._groups = images, accelerator.num_processes // config.context_parallel
        # FSDP2 needs every process to run the same modules, and DDP a gradient for every trained parameter.
        always_runs_tower = accelerator.num_processes > 1 or config.train_vision
        self._blank_image = images.blank_sample() if images is not None and always_runs_tower else None
        trained = trained_parameters(model)
        fused = accelerator.device.type == "cuda"
        optimizer = torch.optim.AdamW(trained.values(), config.peak_rate, weight_decay=0.0, fused=fused)
        self._model, self._optimizer = accelerator.prepare(model, optimizer)
        self._training: bool | None = None  # the model's own flag may differ from those of its modules
        # Sharding and wrapping change the parameters and their names, but not their order.
        self._parameters = dict(zip(trained, optimizer.param_groups[0]["params"], strict=True))
        for parameter in self._parameters.values():  # AdamW would make these at its first step, too late to load into
            optimizer.state[parameter] = {
                "step": torch.zeros((), device=accelerator.device if fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def state(self) -> dict[str, object]:
        """The live tensors, to save or to load into."""
        return {
            "weights": {name: parameter.detach() for name, parameter in self._parameters.items()},
            "optimizer": {name: self._optimizer.state[parameter] for name, parameter in self._parameters.items()},
        }

    def step(self, batch: Samples, rate: float) -> Losses:
        """Take one optimizer step on the mean losses of the trained tokens, and return them."""
        accelerator, samples, counts = self._accelerator, list(batch), self._label_counts(batch)
        total = torch.zeros(len(counts), device=accelerator.device)
        self._set_mode(training=True)
        rows = self._own_rows(samples)
        for number, row in enumerate(rows, 1):
            # Under FSDP, putting off the reduction would keep every gradient whole on every process.
            waits = number < len(rows) and not accelerator.is_fsdp2
            with accelerator.no_sync(self._model) if waits else contextlib.nullcontext():
                losses = self._losses(row, samples, counts)
                accelerator.backward(losses.sum() * self._groups)  # gradients are averaged over the processes
            total += losses.detach()
        norm = self._clip_gradients()
        means = self._sum_over_groups(total)
        # A loss scaler expects gradients to overflow now and then, and skips those steps.
        if not math.isfinite(sum(means)) or (accelerator.scaler is None and not math.isfinite(norm.item())):
            raise FloatingPointError
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Losses(*means)

    @torch.no_grad()
    def evaluate(self, samples: Samples) -> Losses:
        """The mean losses of the trained tokens."""
        counts = self._label_counts(samples)
        total = torch.zeros(len(counts), device=self._accelerator.device)
        self._set_mode(training=False)
        for batch in fill(samples, 8 * self._config.max_length * self._groups):
            group = list(batch)
            for row in self._own_rows(group):
                total += self._losses(row, group, counts)
        return Losses(*self._sum_over_groups(total))

    def _set_mode(self, training: bool) -> None:
        """Walks through the modules only for a change, since the GPU is idle meanwhile."""
        if training is not self._training:
            self._model.train(training)
            self._training = training

    def _label_counts(self, samples: Samples) -> list[float]:
        """What the model's summed loss is divided by, and then the MTP head's."""
        return [samples.trained_tokens, *([count_head_labels(samples) or 1] if self._config.train_mtp else [])]

    def _clip_gradients(self) -> Tensor:
        """The MTP head's are clipped apart, so that they never shorten the model's step. Returns the norms' sum."""
        if not self._config.train_mtp:
            # Under FSDP, Accelerate finds the model by all of its parameters. Otherwise that walk is saved.
            parameters = self._model.parameters() if self._accelerator.is_fsdp2 else self._parameters.values()
            return self._accelerator.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
        self._accelerator.unscale_gradients()  # Accelerate's clipping does so at each call, which a scaler refuses
        head = [parameter for name, parameter in self._parameters.items() if name.startswith("mtp.")]
        others = [parameter for name, parameter in self._parameters.items() if not name.startswith("mtp.")]
        return clip_grad_norm_(others, _MAX_GRADIENT_NORM) + clip_grad_norm_(head, _MAX_GRADIENT_NORM)

    def _sum_over_groups(self, own: Tensor) -> list[float]:
        return [total / self._config.context_parallel for total in self._accelerator.reduce(own, "sum").tolist()]

    def _own_rows(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        group, groups = self._accelerator.process_index // self._config.context_parallel, self._groups
        return pack(samples, self._config.max_length, groups, self._config.packing)[group::groups]

    def _losses(self, row: list[Sample], samples: Sequence[Sample], counts: list[float]) -> Tensor:
        """The row's part of each mean. A process with an empty row still has to join in each forward and backward."""
        shown = row or [min(samples, key=lambda sample: len(sample.ids))]
        if self._blank_image is not None and not any(sample.images for sample in shown):
            shown = [*shown, self._blank_image]
        inputs = collate(shown, self._accelerator.device, self._images)
        forward = functools.partial(self._model, num_items_in_batch=counts[0], use_cache=False, return_logits=False)
        losses = forward(**inputs, head_labels=counts[1]) if self._config.train_mtp else [forward(**inputs).loss]
        return torch.stack(losses) * bool(row)
