import pytest
import torch

from qwen_gdn.kernels import varlen
from tests.kernels.cases import DEVICE

POSITIONS, SEQUENCES = [0, 1, 2, 0, 1, 2, 3, 4], [0, 0, 0, 1, 1, 1, 1, 1]
# (helper, further arguments, result, its dtype if that is not the input's, whether it takes a host copy)
TABLES = [
    (varlen.prepare_lens, (), [3, 0, 5], None, False),
    (varlen.prepare_position_ids, (), POSITIONS, None, True),
    (varlen.prepare_sequence_ids, (), SEQUENCES, torch.int64, True),
    (varlen.prepare_token_indices, (), [list(row) for row in zip(SEQUENCES, POSITIONS, strict=True)], None, True),
    (varlen.prepare_chunk_indices, (2,), [[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]], None, True),
    (varlen.prepare_chunk_offsets, (2,), [0, 2, 2, 5], torch.int64, False),
]


def bounds(*values, dtype=torch.int32):
    return torch.tensor(values or (0, 3, 3, 8), dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("helper", "arguments", "want", "want_dtype", "takes_copy"), TABLES)
def test_tables(helper, arguments, want, want_dtype, takes_copy, dtype):
    got = helper(bounds(dtype=dtype), *arguments)
    assert (got.tolist(), got.dtype, got.device) == (want, want_dtype or dtype, DEVICE)
    if takes_copy:  # the values come from the copy alone
        assert helper(bounds(0, 0, 0, 0), *arguments, cu_seqlens_cpu=bounds().cpu()).tolist() == want


def test_no_tokens():
    assert varlen.prepare_position_ids(bounds(0, 0)).shape == (0,)
    assert varlen.prepare_token_indices(bounds(0, 0)).shape == (0, 2)
    assert varlen.prepare_chunk_indices(bounds(0), 2).shape == (0, 2)
    assert varlen.get_max_num_splits(bounds(0), 2) == 0


def test_most_chunks():
    count = varlen.get_max_num_splits(bounds(), 2)
    assert (type(count), count) == (int, 3)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_masks(dtype):
    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]], dtype=dtype, device=DEVICE)
    lens = varlen.prepare_lens_from_mask(mask)
    assert (lens.tolist(), lens.dtype) == ([2, 0, 3], torch.int32)
    for helper, source in [(varlen.prepare_cu_seqlens_from_lens, lens), (varlen.prepare_cu_seqlens_from_mask, mask)]:
        assert (helper(source).tolist(), helper(source).dtype) == ([0, 2, 2, 5], torch.int32)
        assert helper(source, dtype=torch.int64).dtype == torch.int64


def test_splits():
    split = varlen.prepare_split_cu_seqlens
    got = split(9, 9, 2, cu_seqlens=bounds())
    assert (got.tolist(), got.dtype, got.device.type) == ([0, 2, 3, 5, 7, 8], torch.int32, "cpu")
    got = split(2, 5, 3, dtype=torch.int64, device=DEVICE)
    assert (got.tolist(), got.dtype, got.device) == ([0, 3, 5, 8, 10], torch.int64, DEVICE)
    with pytest.raises(TypeError, match="split_size"):
        split(2, 5)
    with pytest.raises(TypeError, match="seq_len"):
        split(batch_size=2, split_size=3)


def test_results_are_remembered_until_an_edit():
    cu_seqlens = bounds()
    first = varlen.prepare_chunk_offsets(cu_seqlens, 2)
    assert varlen.prepare_chunk_offsets(cu_seqlens, 2) is first
    assert varlen.prepare_chunk_offsets(cu_seqlens, 3).tolist() == [0, 1, 1, 3]
    first.zero_()
    assert varlen.prepare_chunk_offsets(cu_seqlens, 2).tolist() == [0, 2, 2, 5]
    cu_seqlens[1] = 1
    assert varlen.prepare_chunk_offsets(cu_seqlens, 2).tolist() == [0, 1, 2, 5]


def test_edits_are_seen_in_inference_mode():
    outside = bounds()
    with torch.inference_mode():
        for cu_seqlens in (outside, bounds()):
            assert varlen.prepare_lens(cu_seqlens).tolist() == [3, 0, 5]
            cu_seqlens[1] = 1
            assert varlen.prepare_lens(cu_seqlens).tolist() == [1, 2, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: varlen.prepare_lens(bounds()[None]), "cu_seqlens has shape"),
        (lambda: varlen.prepare_lens(bounds().float()), "cu_seqlens has dtype"),
        (lambda: varlen.prepare_lens_from_mask(bounds()), "mask has shape"),
        (lambda: varlen.prepare_position_ids(bounds(0, 5, 3)), "never decrease"),
        (lambda: varlen.prepare_position_ids(bounds(), bounds(0, 8).cpu()), "cu_seqlens_cpu has 2"),
        (lambda: varlen.prepare_chunk_indices(bounds(), 0), "chunk_size is 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
