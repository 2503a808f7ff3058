"""The kernels of a round of speculative decoding compile for GPUs that are not here, and fit them.

python -m tests.kernels.test_round_compiles CAPABILITY DTYPE ROWS WIDTH HIDDEN    # prints what each needs
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.compile_targets import SHARED_BYTES, print_decode_resources

MAY_SPILL = {"_verify", "_attend", "_attend_tokens", "_merge", "_append"}
OTHERS = {"_begin_round", "_look_up", "_join", "_project_chosen", "_score", "_draw", "_accept", "_commit"}
OTHERS |= {"_convolve_tokens"}
VARIANTS = [
    (capability, *sizes)
    for capability in SHARED_BYTES
    for sizes in [("bfloat16", 1, 4, 1024), ("float16", 32, 8, 4096), ("float32", 2, 16, 1024)]
]


@pytest.mark.full
@pytest.mark.parametrize(
    "variant",
    VARIANTS,
    ids=lambda variant: "-".join(map(str, variant)),
)
def test_a_round_fits_its_gpu(variant):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", __name__, *map(str, variant)], Path(__file__).resolve().parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} >= MAY_SPILL | OTHERS
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[variant[0]]] == []
    assert [kernel for kernel in kernels if kernel["kernel"] not in MAY_SPILL and kernel["stack"]] == []
    assert [kernel for kernel in kernels if kernel["races"]] == []


def main(capability, dtype, rows, width, hidden):
    from qwen_gdn.kernels import decode
    from qwen_gdn.kernels.descriptors import Progress, Records, RowMetadata, SamplingTables, Weight

    def new(*shape, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(shape, dtype=dtype)

    def workload():
        count, vocabulary, is_next = rows * width, 248_320, hidden > 1024
        inputs, slots = decode.RoundInputs.zeros(rows, torch.device("cpu")), new(rows, dtype=torch.int32)
        mask = None if is_next else new(rows, 256, dtype=torch.bool)
        metadata = inputs.at_depth(0, RowMetadata(None, slots, None, None, new(rows, 1, dtype=torch.int32), mask))
        tokens, floats, outputs = inputs.tokens(width), new(count, 8224, dtype=torch.float32), new(count, hidden)
        tables, texts = SamplingTables.zeros(1, vocabulary, torch.device("cpu")), new(rows, 257, dtype=torch.int32)
        progress, norm = Progress(inputs.ids, texts, outputs), (new(hidden), 1e-6)
        decode.begin_round(progress, tables, metadata, width, inputs)
        decode.look_up(texts, slots, inputs.counts, inputs.lengths, inputs.ids, 5)
        embeddings = decode.Embeddings(outputs, None if is_next else inputs.ids)
        decode.join(embeddings, outputs, None if is_next else slots, outputs, width, norm, norm, outputs)
        logits = new(1, vocabulary).expand(rows, -1)
        decode.project_chosen(outputs[:rows], new(1, hidden).expand(vocabulary, -1), texts.new_empty(37_376), logits)
        decode.sample_draft(logits, slots, inputs.lengths, tables, inputs.ids, 1)

        heads = 32 if is_next else 16
        channels, states = 4096 + heads * 128, new(1, 1, heads, 128, 128, dtype=torch.float32)
        convolution = decode.Convolution(new(channels, 4), new(1, channels, 4), slots, metadata.active)
        records, gates = Records(new(1, count, channels), floats), (new(heads), new(heads), new(128), 1e-6)
        projected = new(count, channels + heads * 130, dtype=torch.float32)
        decode.convolve_tokens(projected, slots if is_next else None, convolution, tokens, records.inputs, projected)
        decode.verify(projected, states[0], *gates, slots, tokens, floats, outputs)

        keys, rotary = new(1, 2, 256, 256), decode.Rotary(new(32, dtype=torch.float32), 1.0, 11, 10)
        queries, norms, following = new(count, 2048), (new(256), new(256), 1e-6), Weight(new(1, 2048))
        for wanted in (queries, None):
            decode.append(floats, *norms, rotary, wanted, keys, keys, metadata, tokens)
        scratch = decode.attention_scratch(keys, metadata, 8, width)
        decode.attend_tokens(floats, queries, 0.06, keys, keys, metadata, tokens, scratch, following, floats, queries)
        decode.attend(floats, *norms, 0.06, rotary, keys, keys, metadata, scratch[:rows], following, floats, queries, 1)

        decode.sample_after_drafts(logits, slots, inputs.lengths, tables, inputs.ids, floats)
        decode.accept(progress, tables, slots, inputs, floats, outputs, slots, floats)
        decode.commit(convolution.history[None], states, records, slots, slots, width)

    print_decode_resources(capability, workload)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
