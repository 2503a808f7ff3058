"""What the reference offers beyond the other backends."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qwen_gdn.kernels.reference.packing import unpad
from tests.kernels.cases import Shape, dense, varlen
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    assert_close,
    assert_matches_oracle,
    expect,
    in_fp64,
    random_cotangents,
    run,
)

every_op = pytest.mark.parametrize("op", [RULE, MIXER, RECURRENT], ids=str)


@every_op
@pytest.mark.parametrize("batch", [dense(2, 150), varlen(70, 0, 3, 128, 1, 65, 4, 33)], ids=str)
def test_fp64_with_any_head_size(op, batch):
    inputs = in_fp64(op.inputs(Shape(torch.float64, 3, 6, 5, 11), batch))
    cotangents = None if op is RECURRENT else in_fp64(random_cotangents(op, inputs))
    got = run(op, "reference", inputs, cotangents)
    assert {result.dtype for result in got.values()} == {torch.float64}
    assert_close(got, expect(op, inputs, cotangents), 1e-12)


def test_long_keys_under_a_decay_that_tames_them():
    """An inverse taken without the gates would overflow, though the result is of ordinary size."""
    inputs = RULE.inputs(Shape(torch.float32, K=4, V=4), dense(1, 70))
    assert_matches_oracle(RULE, "reference", inputs | {"k": 10 * inputs["k"], "g": inputs["g"] - 5})


@every_op
def test_more_short_sequences_take_no_more_calls(op):
    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    counts = []
    for repeats in (2, 100):
        inputs = op.inputs(Shape(torch.float32, K=4, V=4), varlen(*[3, 63, 9] * repeats))
        with Counter() as counter:
            run(op, "reference", inputs)
        counts.append(counter.calls)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("bounds", [[-1, 6], [0, 7], [0, 5, 4]], ids=str)
def test_boundaries_are_checked_once_they_are_on_the_host(bounds):
    with pytest.raises(ValueError, match="cu_seqlens"):
        unpad([torch.zeros(1, 6)], torch.tensor(bounds))
