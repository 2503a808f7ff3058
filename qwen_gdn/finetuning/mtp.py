"""Trains the MTP head beside the model, in one pass over the row for each draft d of a round:

    m_d[t] = head(embed(token[t + d + 1]), m_(d-1)[t])    predicts token[t + d + 2] of the same sample

The first pass reads the model's hidden states. A head that learns only that pass cannot read its own output, and its
later drafts are seldom right. Each pass attends to its own keys, so all are ordinary packed rows.

The hidden states, the embedding and lm_head are detached, so the head's loss changes nothing but the head.
"""

from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from qwen_gdn import kernels
from qwen_gdn.batch.inputs import default_positions
from qwen_gdn.batch.metadata import BatchMetadata, find_sequences
from qwen_gdn.batch.shard import TokenShard, all_gather
from qwen_gdn.batch.transfer import fetch
from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.mtp import check_head
from qwen_gdn.finetuning.batches import IGNORED
from qwen_gdn.finetuning.samples import Samples
from qwen_gdn.layers.mtp import MTPHead, rotary_tables
from qwen_gdn.layers.quantized import Quantized, expand
from qwen_gdn.modeling.mtp import backbone_of, empty_head, quantization_settings
from qwen_gdn.quantization.layouts import Header

DRAFT_WEIGHTS = (1.0, 0.6, 0.36)  # in the loss. A later draft counts only if those before it are accepted


def check_trainable_head(folder: Path, source: object) -> None:
    """Refuse a checkpoint whose head cannot be trained. It reads the config and the shards' headers alone."""
    config, stored = load_config(folder, {}), files.read_headers(files.find_shards(folder))
    headers = {name: Header(entry.dtype, entry.shape) for name, entry in stored.items()}
    if check_head(empty_head(config), headers, quantization_settings(config), source).weights:
        raise ValueError(
            f"The MTP head of {source} is quantized, so it cannot be trained. Drop --train-mtp, or give the 16-bit "
            f"original and add --quantize."
        )


def count_head_labels(samples: Samples) -> float:
    """The total weight of the tokens that the head learns. A sample's first tokens come too early to be drafted."""
    drafts = list(enumerate(DRAFT_WEIGHTS))
    return sum(weight * int(sample.trained[draft + 2 :].sum()) for sample in samples for draft, weight in drafts)


class ModelWithHead(nn.Module):
    """Runs both in one forward, as DDP and FSDP2 require. It has the model's attributes, by which Accelerate shards."""

    def __init__(self, model: nn.Module, head: MTPHead) -> None:
        super().__init__()
        self.target, self.mtp = model, head

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("target"), name)

    def forward(
        self, input_ids: Tensor, labels: Tensor, cu_seq_lens_q: Tensor, head_labels: float, **options: object
    ) -> tuple[Tensor, Tensor]:
        """The model's loss on one packed row, and the head's weighted sum of losses divided by `head_labels`."""
        backbone, seen = backbone_of(self.target), dict[str, Tensor | None]()
        targets = torch.cat([_ahead(labels, cu_seq_lens_q, draft + 2) for draft in range(len(DRAFT_WEIGHTS))])
        fetched = fetch(targets)

        def note_embeddings(module: nn.Module, args: tuple, output: Tensor) -> None:
            seen.setdefault("embeddings", output.detach())

        def note_states(module: nn.Module, args: tuple, kwargs: dict, output: BaseModelOutputWithPast) -> None:
            seen.update(hidden=output.last_hidden_state, positions=kwargs.get("position_ids"))
            if (merged := kwargs.get("inputs_embeds")) is not None:  # it holds the images' features, as in decoding
                seen["embeddings"] = merged.detach()

        # Under FSDP2 a second call of the embedding would gather it again, and the model returns no hidden states.
        with (
            backbone.embed_tokens.register_forward_hook(note_embeddings),
            backbone.register_forward_hook(note_states, with_kwargs=True),
        ):
            loss = self.target(input_ids=input_ids, labels=labels, cu_seq_lens_q=cu_seq_lens_q, **options).loss
        embeddings, hidden = cast(Tensor, seen["embeddings"]), cast(Tensor, seen["hidden"]).detach()
        sequences, positions = find_sequences(hidden, None, cu_seqlens=cu_seq_lens_q), seen["positions"]
        if positions is None:
            positions = default_positions(hidden, 0, sequences, None)
        cos, sin = rotary_tables(backbone, hidden, positions[-3:])  # of four axes, the first only counts tokens
        parallel = backbone.context_parallel
        shard = None if parallel is None else TokenShard(parallel.group, *labels.shape)

        def own(row: Tensor, fill: int = 0) -> Tensor:
            return row if shard is None else shard.take(row, fill)

        states, total = own(hidden), hidden.new_zeros((), dtype=torch.float32)
        metadata = BatchMetadata(None, sequences, varlen=True, shard=shard)
        for draft, weight in enumerate(DRAFT_WEIGHTS):
            # A sample's last tokens get the next sample's first. They have no label, and no labelled token sees them.
            tables = own(cos.roll(-draft, 1)), own(sin.roll(-draft, 1))
            states = self.mtp(own(embeddings.roll(-draft - 1, 1)), states, tables, metadata)
            on_host = fetched()[draft, None] if fetched and shard is None else None
            total = total + weight * self._summed_loss(states, own(targets[draft, None], IGNORED), on_host)
        return loss, (total if shard is None else all_gather(total, shard.group).sum()) / head_labels

    def _summed_loss(self, states: Tensor, targets: Tensor, on_host: Tensor | None) -> Tensor:
        lm_head = cast(PreTrainedModel, self.target).get_output_embeddings()
        if isinstance(lm_head, Quantized):
            weight = expand(lm_head.descriptor("weight"), kernels.decoder.matmul_dtype(states))
        else:
            weight = lm_head.weight.detach()  # Accelerate has FSDP2 keep it whole until the backward pass
        return kernels.fused_linear_cross_entropy(states, weight, targets, reduction="sum", labels_cpu=on_host)


def _ahead(labels: Tensor, offsets: Tensor, places: int) -> Tensor:
    """For each token of the row `labels` [1, T], the label so many places on, if that is in the same sample."""
    ends = offsets[1:].repeat_interleave(offsets.diff())
    outside = torch.arange(len(ends), device=ends.device) + places >= ends
    return labels.roll(-places, 1).masked_fill(outside.to(labels.device, non_blocking=True), IGNORED)
