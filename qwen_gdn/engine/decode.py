"""Runs one token of each running request through the decode step, with a graph for each round number of rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.engine.context import Sample, StepContext, StepOutput
from qwen_gdn.engine.inputs import StepInputs
from qwen_gdn.engine.pages import pages_for
from qwen_gdn.engine.request import Request
from qwen_gdn.engine.storage import PagedCache
from qwen_gdn.generation.decode_modules import step_mask
from qwen_gdn.generation.runner import GraphRunner
from qwen_gdn.kernels.descriptors import RowMetadata

_GATHERED_PAGES = 256  # the most that the modules' step copies out of the KV cache for one layer
SAMPLED_ROWS = 64  # with more, a step is long enough for the host, and a graph would keep the memory of their logits


class _Rows:
    """The metadata of up to `rows` rows with `width` pages each, on one device. Unused rows have slot and page 0."""

    def __init__(self, context: StepContext, device: torch.device, rows: int, width: int) -> None:
        fields = {
            "active": (torch.bool, (rows,)),
            "slots": (torch.int32, (rows,)),
            "lengths": (torch.int64, (rows,)),
            "positions": (torch.int64, (3, rows)),
            "pages": (torch.int32, (rows, width)),
        }
        self._inputs = StepInputs(device, fields)
        self.metadata = metadata = RowMetadata(**{name: self._inputs[name] for name in fields}, token_mask=None)
        self.cache = PagedCache(context.backbone, context.storage, metadata.slots, metadata.lengths, metadata.pages)

    def fill(self, requests: Sequence[Request]) -> None:
        count = len(requests)
        with self._inputs.filling() as host:
            host["active"][:count] = True
            host["slots"][:count] = [request.slot for request in requests]
            host["lengths"][:count] = [request.computed for request in requests]
            host["positions"][:] = host["lengths"]
            for pages, request in zip(host["pages"], requests, strict=False):
                pages[: len(request.pages)] = request.pages


class _Bucket:
    """The graphs of one step, one for each stage. `report` takes the sampler's result, if a graph holds the sampler."""

    def __init__(self, context: StepContext, runner: GraphRunner, rows: int, width: int) -> None:
        backbone, self.stages = context.backbone, []
        for stage, stores in zip(context.storage.stages, context.storage.stores, strict=True):
            inputs = _Rows(context, stage.device, rows, width)
            residual, self.output = (
                torch.zeros((rows, backbone.config.hidden_size), dtype=dtype, device=stage.device)
                for dtype in (torch.float32, backbone.norm.weight.dtype)
            )
            step = runner.new_step(backbone, stage, stores, inputs.cache, inputs.metadata, residual, self.output)
            self.stages.append((inputs, residual, step, context.new_graph(stage.device)))
        self.report = residual.new_zeros((rows, 2))


class Decoder:
    """With a `runner`, it replays that one's kind of step. Without, it runs the layers from the host.

    With `sample`, the graph of a small batch also holds the embedding and that function. The host would take longer to
    launch them than the GPU takes for the step. It needs a model of one stage.
    """

    def __init__(self, context: StepContext, runner: GraphRunner | None, sample: Sample | None) -> None:
        self._context, self._runner, self._sample = context, runner, sample
        self._fused = runner is not None and runner.support.fused is None
        self.buckets: dict[tuple[int, int], _Bucket] = {}

    def batches(self, requests: list[Request]) -> Iterator[list[Request]]:
        """Divides the rows among steps. The modules' step pads every row's keys to the longest row's."""
        if self._fused:
            yield requests
            return
        requests = sorted(requests, key=lambda request: -request.computed)
        while requests:
            count = max(_GATHERED_PAGES // self._width(requests), 1)
            yield requests[:count]
            requests = requests[count:]

    def run(self, requests: Sequence[Request], last_tokens: Tensor) -> StepOutput | Tensor:
        """Queues one step, and returns the result of `sample` if that was part of it. The next step overwrites that.

        `last_tokens` holds each slot's newest token, which the host may not have read yet.
        """
        count, width = len(requests), self._width(requests)
        if self._runner is None:
            return self._run_layers(requests, width, last_tokens)
        result = self._replay(self._runner, round_rows(count), width, requests, last_tokens)
        return result[:count] if isinstance(result, Tensor) else StepOutput(*(tensor[:count] for tensor in result))

    def warm_up(self, last_tokens: Tensor) -> None:
        """Captures the graph of every number of rows, for rows of one page if the step depends on their length."""
        if self._runner is not None:
            for rows in sorted(set(map(round_rows, range(1, self._context.capacity.rows + 1))), reverse=True):
                self._replay(self._runner, rows, self._width([]), [], last_tokens)

    def _width(self, requests: Sequence[Request]) -> int:
        if self._fused:
            return pages_for(self._context.capacity.max_length)
        longest = max((len(request.pages) for request in requests), default=1)
        return longest if self._runner is None else 1 << (longest - 1).bit_length()

    def _embed(self, rows: RowMetadata, last_tokens: Tensor) -> Tensor:
        return self._context.embed(last_tokens.index_select(0, rows.slots.to(last_tokens.device)))[0]

    def _replay(
        self, runner: GraphRunner, rows: int, width: int, requests: Sequence[Request], last_tokens: Tensor
    ) -> StepOutput | Tensor:
        if (rows, width) not in self.buckets:
            self.buckets[rows, width] = _Bucket(self._context, runner, rows, width)
        bucket, before = self.buckets[rows, width], None
        if self._sample is not None and rows <= SAMPLED_ROWS:
            return self._replay_whole(bucket, self._sample, requests, last_tokens)
        for inputs, residual, step, graph in bucket.stages:
            inputs.fill(requests)
            residual.copy_(self._embed(inputs.metadata, last_tokens) if before is None else before)
            graph.run(step.run)
            before = residual
        return StepOutput(bucket.output, inputs.metadata.slots, inputs.metadata.lengths)

    def _replay_whole(self, bucket: _Bucket, sample: Sample, requests: Sequence[Request], tokens: Tensor) -> Tensor:
        ((inputs, residual, step, graph),) = bucket.stages

        def work() -> None:
            residual.copy_(self._embed(inputs.metadata, tokens))
            step.run()
            bucket.report.copy_(sample(StepOutput(bucket.output, inputs.metadata.slots, inputs.metadata.lengths)))

        inputs.fill(requests)
        graph.run(work)
        return bucket.report

    def _run_layers(self, requests: Sequence[Request], width: int, last_tokens: Tensor) -> StepOutput:
        context = self._context
        inputs = _Rows(context, context.device, len(requests), width)
        inputs.fill(requests)
        rows = inputs.metadata
        hidden, mask = self._embed(rows, last_tokens)[:, None], step_mask(rows, context.storage.dtype)
        hidden = context.backbone.run_layers(hidden, rows.lengths[:, None], mask, BatchMetadata(inputs.cache, None))
        return StepOutput(hidden[:, 0], rows.slots, rows.lengths)


def round_rows(rows: int) -> int:
    """Powers of two, and above 32 the sizes halfway between them. An unused row costs only its share of the GEMMs."""
    step = 1 << max((rows - 1).bit_length() - (0 if rows <= 32 else 2), 0)
    return -(-rows // step) * step
