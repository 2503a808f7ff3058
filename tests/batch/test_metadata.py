"""Packed and padded batches against each sequence run alone on the stock model."""

import itertools

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache

from qwen_gdn.kernels import decoder
from qwen_gdn.layers import attention
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, assert_close_gradients, error, gradients, make_pair, tokens

MASKS = {
    "left": ["000111111", "111111111", "000000011"],
    "right": ["111111000", "111111111", "100000000"],
    "middle": ["110001111", "010101010", "111111111"],
    "one row": ["011001110"],
    "empty row": ["000000000", "011111111"],
}


def bits(rows):
    return torch.tensor([[int(bit) for bit in row] for row in rows], device=DEVICE)


def marks(style, rows):
    """The keywords that tell where sequences of the lengths in `rows` lie."""
    if style == "cu_seq_lens_q":
        offsets = [0, *itertools.accumulate(itertools.chain(*rows))]
        return {style: torch.tensor(offsets + offsets[-1:] * 3, dtype=torch.int32, device=DEVICE)}  # as TRL pads it
    if style == "seq_idx":
        values = [[number for number, length in enumerate(row) for _ in range(length)] for row in rows]
    else:
        values = [[2 + place for length in row for place in range(length)] for row in rows]
    return {style: torch.tensor(values, device=DEVICE)}


def alone(model, sequences):
    return torch.cat([model(sequence[None]).logits[0] for sequence in sequences])


def assert_same_with_gradients(ours, got, stock, want):
    assert_close(got, want)
    weights = torch.randn_like(want)
    assert_close_gradients(gradients(ours, (got * weights).sum()), gradients(stock, (want * weights).sum()))


@pytest.mark.parametrize("style", ["position_ids", "seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("rows", [[[5, 1, 66, 2]], [[4, 8], [12], [1, 1, 10]]], ids=["one row", "three rows"])
def test_packed_sequences_equal_their_runs_alone(style, rows):
    ours, stock = make_pair()
    ids = tokens(len(rows), sum(rows[0]))
    got = ours(ids, attention_mask=torch.ones_like(ids), **marks(style, rows)).logits.flatten(0, 1)
    assert_same_with_gradients(ours, got, stock, alone(stock, ids.flatten().split(list(itertools.chain(*rows)))))


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("everything", [False, True], ids=["positions", "all marks"])
def test_the_flattening_collator_needs_no_options(kind, everything):
    ours, stock = make_pair(kind)
    sequences = [tokens(length) for length in (7, 3, 9)]
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=everything, return_seq_idx=everything)
    batch = collator([{"input_ids": sequence.tolist()} for sequence in sequences])
    output = ours(**{name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()})
    assert_close(output.logits[0], alone(stock, sequences))
    losses = [stock(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in sequences]
    assert_close(output.loss, sum(losses) / 16)


@pytest.mark.parametrize(
    "marked",
    [
        {"position_ids": [[0, 1, 2, 0, 1, 0, 0], [0, 0, 0, 1, 0, 0, 1]]},
        {"cu_seq_lens_q": [0, 3, 7, 12, 14]},
        {"cu_seq_lens_q": [0, 3, 5, 7, 9]},
    ],
    ids=["positions", "offsets with padding", "offsets without"],
)
def test_rows_may_be_both_packed_and_padded(marked):
    ours, stock = make_pair()
    ids, mask = tokens(2, 7), bits(["1111100", "0011011"])
    got = ours(ids, attention_mask=mask, **{name: torch.tensor(v, device=DEVICE) for name, v in marked.items()})
    want = alone(stock, ids[mask.bool()].split([3, 2, 2, 2]))
    assert_same_with_gradients(ours, got.logits[mask.bool()], stock, want)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MASKS)
def test_padding_changes_nothing(name, implementation):
    ours, stock = make_pair()
    ours.set_attn_implementation(implementation)
    mask = bits(MASKS[name])
    ids, real = tokens(*mask.shape), mask.bool()
    logits = ours(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    want = alone(stock, [row[keep] for row, keep in zip(ids, real, strict=True) if keep.any()])
    assert_same_with_gradients(ours, logits[real], stock, want)


@torch.no_grad()
def test_padding_goes_round_the_layers_unless_they_are_hooked(monkeypatch):
    ours, mask, seen, gated = tiny.make_ours(), bits(MASKS["middle"]), [], decoder.gated
    monkeypatch.setattr(decoder, "gated", lambda *args: seen.append(tuple(args[0].shape[:2])) or gated(*args))
    ids = tokens(*mask.shape)
    compact = ours(ids, attention_mask=mask, output_hidden_states=True).logits
    ours.model.layers[2].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert_close(ours(ids, attention_mask=mask).logits[mask.bool()], compact[mask.bool()])
    assert seen == [(1, 19)] * 4 + [(3, 9)] * 4


def test_a_padded_training_step_costs_only_its_real_tokens(monkeypatch):
    monkeypatch.setenv("QWEN_GDN_GRAPHS", "0")  # they round the real tokens up
    ours, mask, seen, gated = tiny.make_ours().train(), bits(MASKS["middle"]), [], decoder.gated
    monkeypatch.setattr(decoder, "gated", lambda *args: seen.append(tuple(args[0].shape[:2])) or gated(*args))
    ids = tokens(*mask.shape)
    ours(ids, attention_mask=mask, labels=ids).loss.backward()
    assert seen == [(1, 19)] * 4


def test_the_optional_outputs_of_a_padded_batch_match_stock():
    pair, mask = make_pair("moe_text"), bits(MASKS["right"])
    ids, real = tokens(*mask.shape), mask.bool()
    batch = {"labels": ids.masked_fill(~real, -100), "output_hidden_states": True, "output_router_logits": True}
    got, want = (model.train()(ids, mask, **batch) for model in pair)
    for mine, theirs in zip(
        got.hidden_states + got.router_logits, want.hidden_states + want.router_logits, strict=True
    ):
        assert mine.shape == theirs.shape
        assert_close(mine.view(3, 9, -1)[real], theirs.view(3, 9, -1)[real])
    assert_close(got.aux_loss, want.aux_loss)
    assert_close_gradients(gradients(pair[0], got.loss), gradients(pair[1], want.loss))


@pytest.mark.parametrize("pieces", [(9, 1, 2), (2, 1, 1, 8)], ids=["after a prefill", "in pieces"])
@pytest.mark.parametrize("name", MASKS)
@torch.no_grad()
def test_padding_leaves_no_trace_in_the_cache(name, pieces):
    ours, stock = make_pair()
    mask = bits([row + "111" for row in MASKS[name]])
    ids, real, cache = tokens(*mask.shape), mask.bool(), DynamicCache(config=ours.config)
    steps = zip(ids.split(pieces, dim=1), itertools.accumulate(pieces), strict=True)
    logits = [ours(piece, attention_mask=mask[:, :end], cache=cache).logits for piece, end in steps]
    assert_close(torch.cat(logits, 1)[real], alone(stock, [row[keep] for row, keep in zip(ids, real, strict=True)]))


@pytest.mark.parametrize("additive", [False, True])
def test_padding_in_a_4d_mask_is_seen(additive):
    ours, stock = make_pair()
    ids, real = tokens(1, 9), bits(["111001111"]).bool()
    mask = real[:, None, None, :] & torch.ones(9, 9, dtype=torch.bool, device=DEVICE).tril()
    if additive:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    got = ours(ids, attention_mask=mask, position_ids=real.cumsum(1) - 1).logits
    assert_close(got[real], alone(stock, [ids[real]]))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("style", ["numbered", "blocks", "causal with positions"])
def test_packs_with_a_mask(style, implementation):
    ours, stock = make_pair()
    ours.set_attn_implementation(implementation)
    numbers = bits(["111223300", "001111111"])
    ids, real, options = tokens(2, 9), numbers > 0, {}
    mask = real[:, None, None, :] & torch.ones(9, 9, dtype=torch.bool, device=DEVICE).tril()
    if style == "blocks":
        mask &= numbers[:, None, :, None] == numbers[:, None, None, :]
    elif style == "causal with positions":
        options["position_ids"] = bits(["012010100", "000123456"])
    if implementation == "eager":
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    got = ours(ids, attention_mask=numbers if style == "numbered" else mask, **options).logits
    assert_same_with_gradients(ours, got[real], stock, alone(stock, ids[real].split([3, 2, 2, 7])))


@torch.no_grad()
def test_image_prompts_packed_by_their_three_position_axes():
    ours, stock = make_pair("multimodal")
    prompt, text = tiny.image_prompt(), tokens(1, 1)
    prompt.pop("attention_mask", None)
    image_positions = stock.model.get_rope_index(**prompt)[0]
    zero = torch.zeros_like(text)
    packed = {name: torch.cat([value, value]) for name, value in prompt.items()}
    for name, between in (("input_ids", text), ("mm_token_type_ids", zero)):
        packed[name] = torch.cat([prompt[name], between, prompt[name]], 1)
    got = ours(**packed, position_ids=torch.cat([image_positions, zero.expand(3, 1, 1), image_positions], 2)).logits
    want = stock(**prompt).logits
    assert_close(got, torch.cat([want, stock(text).logits, want], 1))


def test_packs_build_no_mask_and_return_no_cache():
    ours, masks = tiny.make_ours(), []
    layer = ours.model.layers[1].self_attn
    layer.register_forward_pre_hook(lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    assert list(ours(tokens(1, 9), **marks("position_ids", [[4, 5]]))) == ["logits"]
    assert masks == [None]


def test_packs_and_padding_on_the_triton_kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    ours, stock = make_pair()
    ids = tokens(1, 9)
    got = ours(ids, **marks("position_ids", [[4, 5]])).logits[0]
    assert_same_with_gradients(ours, got, stock, alone(stock, ids[0].split([4, 5])))

    mask, cache = bits(["01011", "00101"]), DynamicCache()
    ids, real = tokens(2, 5), mask.bool()
    with torch.no_grad():
        steps = [(0, 1), (1, 3), (3, 4), (4, 5)]
        logits = [ours(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for a, b in steps]
    assert_close(torch.cat(logits, 1)[real], alone(stock, ids[real].split([3, 2])))


def test_the_hidden_states_of_a_padded_batch_have_gradients():
    (ours, stock), ids, real = make_pair(), tokens(1, 9), bits(["000111111"]).bool()
    outputs = ours(ids, attention_mask=real, output_hidden_states=True), stock(ids[:, 3:], output_hidden_states=True)
    got, want = (torch.autograd.grad(x.logits[:, -6:].square().sum(), x.hidden_states[1])[0] for x in outputs)
    assert_close(got[:, 3:], want)


@pytest.mark.parametrize("eager", [True, False])
def test_the_call_of_varlen_attention_with_a_stand_in(monkeypatch, eager):
    """Torch's op has no CPU kernel. A compiler gets its public wrapper, which still runs and checks our arguments."""
    calls = []

    def stand_in(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, *rest):
        lengths = cu_q.diff().tolist()
        calls.append(lengths)
        assert (cu_q.dtype, cu_k.tolist(), max_q, max_k) == (torch.int32, cu_q.tolist(), max(lengths), max(lengths))
        assert (q.dtype, q.stride(-1), k.stride(-1), v.stride(-1)) == (v.dtype, 1, 1, 1)
        parts = zip(*(part.transpose(0, 1).split(lengths, dim=1) for part in (q, k, v)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [
            attend(*part, is_causal=is_causal, scale=scale, enable_gqa=True) for part in parts if part[0].numel()
        ]
        return torch.cat(outputs, dim=1).transpose(0, 1), None, None

    def kernel(q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale):
        assert not dropout and not debug
        return stand_in(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale)

    monkeypatch.setattr(attention, "has_flash", lambda *_: True)
    monkeypatch.setattr(attention, "is_eager", lambda: eager)
    if eager:
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    else:
        monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", stand_in)
    ours, stock = make_pair()
    ids, real = tokens(3, 6), bits(["011011", "000000", "111111"]).bool()
    got = ours(ids, attention_mask=real).logits[real]
    assert_same_with_gradients(ours, got, stock, alone(stock, ids[real].split([4, 6])))
    assert calls == [[4, 0, 6]]


@pytest.mark.parametrize(("length", "cudnn"), [(1024, True), (1000, False), (1, False)])
def test_cudnn_is_offered_only_lengths_that_come_again(length, cudnn, monkeypatch):
    offered, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, **kwargs):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(attention, "has_flash", lambda *_: True)
    monkeypatch.setattr(attention, "_may_use_cudnn", lambda _: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    ours, stock = make_pair()
    ids = tokens(1, length)
    got = ours(ids).logits
    assert offered == [cudnn] and torch.backends.cuda.cudnn_sdp_enabled()
    assert_close(got, stock(ids).logits)


@pytest.mark.parametrize("masked", [False, True], ids=["causal", "under a mask"])
def test_cards_without_bfloat16_attend_in_fp32(monkeypatch, masked):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(attention, "_must_widen", lambda device, dtype: dtype == torch.bfloat16)
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **kwargs: seen.append(attend(*args, **kwargs)) or seen[-1],
    )
    mask = torch.ones(1, 1, 5, 5, dtype=torch.bool, device=DEVICE).tril() if masked else None
    with torch.autocast(DEVICE, torch.bfloat16):
        assert tiny.make_ours()(tokens(1, 5), mask).logits.dtype == torch.bfloat16
    assert [output.dtype for output in seen] == [torch.float32]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("case", ["packed", "padded", "round length", "other length"])
def test_fused_attention_is_as_accurate_as_stock(case, autocast, monkeypatch):
    ours, stock = make_pair(head_dim=256)
    lengths = {"packed": [300, 1, 130, 69], "padded": [250, 101], "round length": [1024], "other length": [333]}[case]
    ids, options = tokens(1, sum(lengths)), {}
    real = torch.ones_like(ids, dtype=torch.bool)
    if case == "packed":
        options = marks("cu_seq_lens_q", [lengths])
    elif case == "padded":
        ids, real = tokens(3, 250), bits(["1" * 250, "0" * 250, "0" * 100 + "1" * 101 + "0" * 49]).bool()
        options = {"attention_mask": real}
    weights = torch.randn(sum(lengths), tiny.VOCABULARY, device=DEVICE)
    calls, varlen = [], torch.ops.aten._flash_attention_forward
    monkeypatch.setattr(
        torch.ops.aten, "_flash_attention_forward", lambda *args, **kwargs: calls.append(1) or varlen(*args, **kwargs)
    )

    def run(model, forward, half):
        if half and not autocast:
            model.bfloat16()
        with torch.autocast("cuda", torch.bfloat16, enabled=half and autocast):
            logits = forward()
        grads = gradients(model, (logits * weights).sum()).values()
        return logits, torch.cat([grad.flatten() for grad in grads])

    want, rival = (run(stock, lambda: alone(stock, ids[real].split(lengths)), half) for half in (False, True))
    got = run(ours, lambda: ours(ids, **options).logits[real], True)
    for mine, theirs, exact in zip(got, rival, want, strict=True):
        assert error(mine, exact) < 1.2 * error(theirs, exact)
    assert len(calls) == (case in ("packed", "padded"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seq_lens_q": [0, 4, 8]}, "cu_seq_lens_q must .* ends at the number of tokens in the batch, 9"),
        ({"cu_seq_lens_q": [0, 6, 4, 9]}, "cu_seq_lens_q must .* never falls"),
        ({"cu_seq_lens_q": [1, 9]}, "cu_seq_lens_q must .* starts at 0"),
        ({"seq_idx": [[0, 1]]}, r"seq_idx has shape \(1, 2\)"),
        ({"position_ids": [[0, 1]]}, r"position_ids has shape \(1, 2\)"),
        ({"attention_mask": [[1, 1]]}, r"attention_mask has shape \(1, 2\)"),
        ({"attention_mask": [[1] * 10]}, r"attention_mask has shape \(1, 10\)"),
        ({"seq_idx": [[0] * 4 + [1] * 5], "cache": DynamicCache()}, "packed.*Pass no cache"),
        ({"seq_idx": [[0] * 4 + [1] * 5], "output_attentions": True}, "packed.*attention weights"),
        ({"is_causal": False}, "is_causal=False"),
    ],
)
def test_bad_input_is_named(options, message):
    options = {name: torch.tensor(v, device=DEVICE) if isinstance(v, list) else v for name, v in options.items()}
    with pytest.raises(ValueError, match=message):
        tiny.make_ours()(tokens(1, 9), **options)
