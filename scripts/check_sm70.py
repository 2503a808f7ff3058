"""For the owner of a V100 or T4: checks the sm70 backend's answers on this GPU, then times it.

    python scripts/check_sm70.py
    python scripts/check_sm70.py --tokens 1x2048   # less memory

Answers are compared with the reference in fp64. The times are for fp16, beside the PyTorch code of stock Transformers,
and for quantized weights beside cuBLAS. A wrong answer ends the run. Writes sm70.json and sm70.md.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness import models
from harness.cases import HEAD_SIZE, Case, Shape, add_shape_options, grid, mixer_case, rule_case
from harness.contest import WAYS
from harness.measure import DEVICE, copy_bandwidth, eager_ms, kernel_times, relative_error
from harness.quantized import FORMATS, random_matrix, random_weight
from harness.report import MISSING, Report, cell, make_parser, ratio, summarize, table
from harness.turns import take_turn
from qwen_gdn import kernels
from qwen_gdn.kernels import reference, sm70
from qwen_gdn.kernels.sm70 import support

LIMITS = {torch.float16: 2e-3, torch.bfloat16: 6e-3, torch.float32: 1e-4}  # the mixer gets twice as much
CHECKED = Shape("16/32", "3x150")
POOL_ROWS = 64
GEMV_SHAPE, GEMV_ROWS = (12288, 4096), (1, 4, 32)  # the gate projection of the 9B


def mixer(backend: str, **inputs: Any) -> tuple[Tensor, ...]:
    return kernels.gated_delta_mixer(**inputs, backend=backend)[:1]


def chunked(backend: str, **inputs: Any) -> tuple[Any, ...]:
    return kernels.chunk_gated_delta_rule(**inputs, output_final_state=True, backend=backend)


def recurrent(backend: str, **inputs: Any) -> tuple[Any, ...]:
    return kernels.fused_recurrent_gated_delta_rule(**inputs, output_final_state=True, backend=backend)


def stock_mixer(
    x: Tensor, z: Tensor, a: Tensor, b: Tensor, conv_weight: Tensor, A_log: Tensor, dt_bias: Tensor,
    norm_weight: Tensor, cu_seqlens: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The stock layer between its projections. It takes no packed batch, so the equal sequences become rows."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

    rows, heads = len(cu_seqlens) - 1, z.shape[2]
    x, z, a, b = (tensor.reshape(rows, -1, *tensor.shape[2:]) for tensor in (x, z, a, b))
    key_width = (x.shape[2] - heads * HEAD_SIZE) // 2
    mixed = stock.causal_conv1d_fn(x.mT, conv_weight, activation="silu").mT
    q, k, v = (part.unflatten(2, (-1, HEAD_SIZE)) for part in mixed.split([key_width, key_width, heads * HEAD_SIZE], 2))
    q, k = (part.repeat_interleave(heads // part.shape[2], 2) for part in (q, k))
    g = -A_log.exp() * functional.softplus(a.float() + dt_bias)
    o, _ = stock.torch_chunk_gated_delta_rule(q, k, v, g, b.sigmoid(), use_qk_l2norm_in_kernel=True)
    y = torch.func.functional_call(stock.Qwen3_5RMSNormGated(HEAD_SIZE), {"weight": norm_weight}, (o, z))
    return (y.flatten(0, 1)[None],)


def recast(case: Case, dtype: torch.dtype) -> Case:
    """The case with its 16-bit tensors in `dtype`, or with all of them in fp64."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.element_size() == 2 or dtype == torch.float64 else tensor

    inputs, grads = ({name: cast(x) for name, x in group.items()} for group in (case.inputs, case.output_grads))
    return Case(case.shape, inputs, grads)


def pool_inputs(shape: Shape, rows: int, dtype: torch.dtype) -> dict[str, Tensor]:
    inputs = recast(mixer_case(Shape(shape.heads, f"1x{rows}")), dtype).inputs
    pool = {"mixed_qkv": inputs["x"][0], "a": inputs["a"][0], "b": inputs["b"][0]}
    pool |= {"A_log": inputs["A_log"], "dt_bias": inputs["dt_bias"]}
    pool["state"] = torch.randn(rows, shape.head_counts[1], HEAD_SIZE, HEAD_SIZE, device=DEVICE)
    return {name: x.detach() for name, x in pool.items()} | {"state_indices": torch.randperm(rows, device=DEVICE)}


def decode(op: Callable[..., Tensor], inputs: dict[str, Tensor], backend: str) -> dict[str, Tensor]:
    wide = backend == "reference"
    copies = {name: x.double() if wide and x.is_floating_point() else x.clone() for name, x in inputs.items()}
    return {"output": op(**copies, backend=backend), "pool": copies["state"]}


def quantized_answers(dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    generator, got, want = torch.Generator(DEVICE).manual_seed(0), dict[str, Tensor](), dict[str, Tensor]()
    for format in FORMATS:
        codes, _, quantization = random_weight((130, 1152), format, dtype, generator)
        assert quantization is not None
        got[format] = sm70.dequantize(codes, quantization, dtype)
        want[format] = reference.dequantize(codes, quantization, torch.float32).double()
        for rows in (1, 5):
            x, name = torch.randn(rows, 1152, generator=generator, device=DEVICE).to(dtype), f"{format}, {rows} rows"
            got[name], want[name] = sm70.quantized_linear(x, codes, quantization), x.double() @ want[format].T
    return got, want


def answers(shape: Shape, dtype: torch.dtype) -> Iterator[tuple[str, dict[str, Tensor], dict[str, Tensor]]]:
    """Each op's name, our results and the reference's."""
    for op, maker, way in (
        (mixer, mixer_case, WAYS[1]),
        (chunked, rule_case, WAYS[1]),
        (recurrent, rule_case, WAYS[0]),
    ):
        case = recast(maker(shape), dtype)
        got = getattr(case, way)(functools.partial(op, "sm70"))
        yield op.__name__, got, getattr(recast(case, torch.float64), way)(functools.partial(op, "reference"))
    pool = pool_inputs(shape, 6, dtype)
    tree = pool | {"state_indices": pool["state_indices"].view(2, 3)}
    columns = {"parent_ids": [[-1, 0, 0], [-1, 0, 1]], "num_accepted_tokens": [3, 1], "cu_seqlens": [0, 3, 6]}
    tree |= {name: torch.tensor(values, device=DEVICE) for name, values in columns.items()}
    yield "pool", decode(kernels.gdn_decode_pool, pool, "sm70"), decode(kernels.gdn_decode_pool, pool, "reference")
    yield "tree", decode(kernels.gdn_decode_tree, tree, "sm70"), decode(kernels.gdn_decode_tree, tree, "reference")
    yield "quantized", *quantized_answers(dtype)


def check(report: Report, shape: Shape) -> str:
    rows = []
    for dtype, limit in LIMITS.items():
        label, worst = str(dtype).removeprefix("torch."), {}
        for op, got, want in answers(shape, dtype):
            errors = {name: relative_error(got[name], want[name]) for name in want}
            report.add(op=op, dtype=label, errors=errors)
            worst[op] = max(errors.values())
            if worst[op] > (2 * limit if op == "mixer" else limit):
                raise SystemExit(f"The {op} op is wrong in {label} on this GPU; {report.path} has every error.")
        rows.append([label, *(f"{error:.1e}" for error in worst.values())])
    return table("Worst relative L2 error of any result or gradient; all are within their limits:", ["", *worst], rows)


def time_stock(report: Report, case: Case, way: str) -> float | None:
    """None where it does not fit in memory, or cannot run a ragged batch."""
    if len(set(case.shape.lengths)) > 1:
        return None
    try:
        return eager_ms(functools.partial(getattr(case, way), stock_mixer), calls=1, rounds=3)
    except torch.OutOfMemoryError as error:
        report.add(stack="stock", shape=str(case.shape), failure=summarize(error))
        return None


def time_shape(report: Report, shape: Shape) -> list[str]:
    case = recast(mixer_case(shape), torch.float16)
    ours = [eager_ms(functools.partial(getattr(case, way), functools.partial(mixer, "sm70"))) for way in WAYS]
    stock = [time_stock(report, case, way) for way in WAYS]
    case = recast(rule_case(shape), torch.float16)
    rules = [eager_ms(functools.partial(case.forward, functools.partial(op, "sm70"))) for op in (chunked, recurrent)]
    report.add(shape=str(shape), mixer_ms=ours, stock_ms=stock, chunked_ms=rules[0], recurrent_ms=rules[1])
    gains = cell(map(ratio, stock, ours), "{:.1f}x")
    return [*shape, cell(ours), cell(stock, "{:.1f}"), gains, cell(rules), f"{rules[1] / rules[0]:.1f}x"]


def time_if_it_fits(report: Report, shape: Shape) -> list[str]:
    try:
        return time_shape(report, shape)
    except torch.OutOfMemoryError as error:
        report.add(stack="sm70", shape=str(shape), failure=summarize(error))
        return [*shape, *[MISSING] * 5]


def time_pool(report: Report, shape: Shape) -> str:
    inputs = pool_inputs(shape, POOL_ROWS, torch.float16)
    times = kernel_times(lambda: kernels.gdn_decode_pool(**inputs, backend="sm70"))  # type: ignore[arg-type]
    ms = sum(kernel["ms"] for kernel in times.values())
    fraction = 2 * inputs["state"].nbytes / ms / copy_bandwidth()
    report.add(heads=shape.heads, pool_ms=ms, share_of_copy=fraction)
    return f"Pool decode of {POOL_ROWS} rows, heads {shape.heads}: {ms:.3f} ms, {fraction:.0%} of copy bandwidth."


def time_gemv(report: Report, shape: tuple[int, int]) -> str:
    generator = torch.Generator(DEVICE).manual_seed(0)
    matrix, lines = random_matrix(shape, torch.float16, generator), []
    calls: dict[str, Callable[[Tensor], Tensor]] = {"fp16, cuBLAS": lambda x: functional.linear(x, matrix)}
    for format in FORMATS:
        codes, _, quantization = random_weight(shape, format, torch.float16, generator)
        assert quantization is not None
        calls[format] = functools.partial(sm70.quantized_linear, codes=codes, quantization=quantization)
    for name, call in calls.items():
        inputs = [random_matrix((rows, shape[1]), torch.float16, generator) for rows in GEMV_ROWS]
        times = [sum(kernel["ms"] for kernel in kernel_times(functools.partial(call, x)).values()) for x in inputs]
        report.add(weights=name, rows=GEMV_ROWS, gemv_ms=times)
        lines.append([name, *(cell([time]) for time in times)])
    title = f"Device time in ms of a product with a {shape[0]:,} x {shape[1]:,} matrix, by the number of rows:"
    return table(title, ["Weights", *map(str, GEMV_ROWS)], lines)


def main() -> None:
    parser = make_parser(__doc__)
    add_shape_options(parser, ["1x8192", "8x4096"])
    parser.set_defaults(heads=[CHECKED.heads])
    args = parser.parse_args()
    if reason := support.unusable(DEVICE):  # before a kernel of torch's own fails with "no kernel image"
        raise SystemExit(f"The sm70 backend cannot run on {DEVICE}: {reason}")
    models.hide_peers()

    report, shapes = Report("sm70", args.out), grid(args.heads, args.tokens)
    print("Compiling the kernels and checking their answers.", flush=True)
    sections = [check(report, CHECKED)]
    take_turn()
    try:
        header = ["Heads", "Tokens", "Mixer", "Stock", "Speed-up", "Rule, chunked / recurrent", "Speed-up"]
        title = "Wall time in ms in fp16. The mixer's are forward / forward + backward; the delta rule's are forward:"
        sections.append(table(title, header, [time_if_it_fits(report, shape) for shape in shapes]))
        sections += [time_pool(report, shape) for shape in grid(args.heads, args.tokens[:1])]
        sections.append(time_gemv(report, GEMV_SHAPE))
    finally:
        report.finish(*sections)


if __name__ == "__main__":
    main()
