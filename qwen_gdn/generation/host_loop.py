"""The part of a `generate` loop that takes a token on the host, through Transformers' own processors and criteria."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.generation import BaseStreamer, LogitsProcessorList

from qwen_gdn.generation.cuda_graph import using_rng
from qwen_gdn.generation.plan import GenerationPlan
from qwen_gdn.generation.sampler import INVALID, draw


class Generated(NamedTuple):
    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None


class HostLoop:
    """It keeps the sequences of one call, and the scores and logits that were asked for. It draws on `device`."""

    _sequences: Tensor

    def __init__(self, plan: GenerationPlan, streamer: BaseStreamer | None, device: torch.device) -> None:
        self._plan, self._streamer, self._device = plan, streamer, device
        self._scores: tuple[Tensor, ...] | None = () if plan.keeps_scores else None
        self._logits: tuple[Tensor, ...] | None = () if plan.keeps_logits else None

    def _result(self) -> Generated:
        return Generated(self._sequences, self._scores, self._logits)

    def _next_token(
        self,
        logits: Tensor,
        processors: LogitsProcessorList,
        running: Tensor | None = None,
        sample: Callable[[Tensor], Tensor] = draw,
    ) -> tuple[Tensor, int]:
        """Returns which rows go on, and the number of scores. Without `running`, which is on the host, all did so far.

        `sample` draws a token from each row of probabilities.
        """
        plan, scores = self._plan, self._process(logits, processors)
        # All of a call's noise must come from one generator. `torch.manual_seed` gives each GPU's the same seed, so
        # the second token's noise would otherwise repeat the first's.
        scores = scores.to(self._device)
        with using_rng():
            tokens = sample(scores.softmax(-1)) if plan.params.sample else scores.argmax(-1, keepdim=True)
        if running is not None and plan.params.pad_id is not None and not running.all():
            tokens = tokens.where(running.to(tokens.device)[:, None], plan.params.pad_id)
        tokens, on_host = tokens.to(self._sequences.device), tokens[:, 0].cpu()
        ids, self._sequences = checked(on_host.tolist()), torch.cat([self._sequences, tokens], 1)
        going = torch.tensor([token not in plan.params.eos_ids for token in ids], device="cpu")
        for criterion in (*plan.stop_strings, *plan.host_criteria):
            going &= ~stopped(criterion(self._sequences, self._scores), going)
        if self._streamer is not None:
            self._streamer.put(on_host)
        return going if running is None else going & running, scores.shape[1]

    def _process(self, logits: Tensor, processors: LogitsProcessorList) -> Tensor:
        logits = logits.to(self._sequences.device, torch.float32, copy=True)
        with using_rng():
            scores = processors(self._sequences, logits)  # type: ignore[arg-type]
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits,)
        return scores


def stopped(answer: Tensor | bool, like: Tensor) -> Tensor:
    """A criterion's answer, for each row or for all, as booleans on the device of `like`."""
    return torch.full_like(like, answer) if isinstance(answer, bool) else torch.as_tensor(answer).to(like)


def checked(tokens: list[int]) -> list[int]:
    """`tokens`, one for each row, unless one of them is INVALID."""
    if INVALID in tokens:
        raise invalid_row(tokens.index(INVALID))
    return tokens


def invalid_row(row: int) -> RuntimeError:
    return RuntimeError(
        f"Cannot sample a token for row {row}: its probabilities contain nan or inf. Check the weights and the logits "
        f"processors; in float16, try bfloat16."
    )
