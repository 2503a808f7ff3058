"""From a step's output to the next step's input on the device: head, logits processors, sampling and stopping."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import generation

from qwen_gdn.cache.pool import Pool
from qwen_gdn.generation.cuda_graph import CapturedGraph

_TIES = 32  # top-k also keeps tokens that tie with the k-th, up to this many

# In the order in which `generate` applies them.
_PROCESSORS = (
    generation.RepetitionPenaltyLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
)


class SamplingParams(NamedTuple):
    """How tokens are picked; the key of a graph."""

    sample: bool
    ends: tuple[int, ...] = ()
    pad: int = 0
    may_end: bool = True
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class GenerationPlan(NamedTuple):
    """The rules of a call, the length that sequences must reach before they may end, and the length that ends them."""

    rules: SamplingParams
    least: int
    most: int


def read_course(processors: list[Any], criteria: list[Any], config: Any) -> GenerationPlan | None:
    """None if the call has a processor or a criterion that only the stock loop can apply."""
    limits = [each.max_length for each in criteria if type(each) is generation.MaxLengthCriteria]
    enders = [each for each in criteria if type(each) is generation.EosTokenCriteria]
    kinds = [type(processor) for processor in processors]
    if not limits or len(limits) + len(enders) < len(criteria) or kinds != [x for x in _PROCESSORS if x in kinds]:
        return None
    if not all(isinstance(limit, int) for limit in limits) or (enders and config._pad_token_tensor is None):
        return None
    ends = tuple(token for each in enders for token in each.eos_token_id.flatten().tolist())
    rules, least = SamplingParams(bool(config.do_sample), ends, int(config._pad_token_tensor) if ends else 0), 0
    for processor in processors:
        settings = vars(processor)
        if settings.get("filter_value", -math.inf) != -math.inf or settings.get("min_tokens_to_keep", 1) != 1:
            return None
        if settings.get("prompt_ignore_length") is not None:
            return None
        if "eos_token_id" in settings:
            bound = settings.get("min_length", settings.get("prompt_length_to_skip", 0))
            if tuple(processor.eos_token_id.flatten().tolist()) != ends or not isinstance(bound, int):
                return None
            least = max(least, bound + settings.get("min_new_tokens", 0))
        rules = rules._replace(**{name: settings[name] for name in SamplingParams._fields[4:] if name in settings})
    return GenerationPlan(rules, least, min(limits))


def _draw(scores: Tensor, rules: SamplingParams) -> Tensor:
    """A token [rows, 1] from each row. It uses the generator as `torch.multinomial` does on the whole vocabulary."""
    noise, size, ids = torch.empty_like(scores, dtype=torch.float32).exponential_(), scores.shape[1], None
    if rules.top_k or rules.top_p < 1:
        scores, ids = scores.topk(min((rules.top_k or size) + _TIES, size))
        noise = noise.gather(1, ids)
    scores = scores.float() / rules.temperature
    if 0 < rules.top_k < size:
        scores.masked_fill_(scores < scores[:, rules.top_k - 1, None], -math.inf)
    shares = scores.softmax(1)
    if rules.top_p < 1:
        shares *= shares.cumsum(1) - shares < max(rules.top_p, 1e-30)
    if rules.min_p:
        shares *= shares >= rules.min_p * shares.amax(1, keepdim=True)
    choice = (shares / noise).argmax(1, keepdim=True)
    return choice if ids is None else ids.gather(1, choice)


class Sampler:
    """A graph that picks a token for each of a pool's first `rows` rows, and its buffers."""

    def __init__(self, rules: SamplingParams, rows: int, vocabulary: int, replay: CapturedGraph) -> None:
        self.rules, self.replay, device = rules, replay, replay.device
        self.tokens = torch.zeros((rows, 1), dtype=torch.int64, device=device)
        self.running = torch.ones((rows, 1), dtype=torch.bool, device=device)
        self.ends = torch.tensor(rules.ends, dtype=torch.int64, device=device)
        self.banned = torch.tensor(
            [end for end in rules.ends if 0 <= end < vocabulary], dtype=torch.int64, device=device
        )
        # The last column takes the ids that the head does not have.
        self.seen = self.running.new_zeros((rows, vocabulary + 1)) if rules.penalty != 1 else None
        self.inbox = torch.zeros((2, rows, 1), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")

    def start(self, sequences: Tensor, running: Tensor) -> None:
        self.running[:, 0] = running
        if self.seen is not None:
            self.seen.zero_().scatter_(1, sequences.long().clamp_max(self.seen.shape[1] - 1), True)

    def pick(self, pool: Pool, head: nn.Module, embedding: nn.Module) -> None:
        self.replay.run(lambda: self._work(pool, head, embedding))

    def _work(self, pool: Pool, head: nn.Module, embedding: Any) -> None:
        rules, rows = self.rules, len(self.tokens)
        scores = head(pool.outputs[:rows])
        if self.seen is not None:
            scores = scores.float()
            scores = scores.where(
                ~self.seen[:, :-1], (scores * rules.penalty).where(scores < 0, scores / rules.penalty)
            )
        if not rules.may_end:
            scores.index_fill_(1, self.banned, -math.inf)
        tokens = _draw(scores, rules) if rules.sample else scores.argmax(1, keepdim=True)
        if rules.ends and rules.may_end:
            tokens = tokens.where(self.running, rules.pad)
            self.running &= (tokens != self.ends).all(1, keepdim=True)
            pool.live[:rows] = self.running.any()  # a step that was queued past the end then changes nothing
        self.tokens.copy_(tokens)
        if rules.ends and rules.may_end:  # such a step is fed too, and the pad or the end may have no embedding
            tokens = tokens.clamp(0, embedding.weight.shape[0] - 1)
        if self.seen is not None:
            self.seen.scatter_(1, tokens.clamp_max(self.seen.shape[1] - 1), True)
        pool.inputs[:rows] = embedding(tokens[:, 0])
