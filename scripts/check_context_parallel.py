"""Context parallelism gives the loss and the gradients of one process, and divides its activations.

    python scripts/check_context_parallel.py

One process, and beside it a group of processes that share one GPU over gloo, take a training step on the same packed
row. The model has the 0.8B's layers, with random weights, in bf16. Its vocabulary is small, because the loss's block of
logits and the head's gradient have the same size on every rank. Without a GPU, a tiny model runs in fp32.

Fails if an error is above the limit, or if a rank's peak activation memory is above 1.15 / ranks of one process's.
On a CPU that memory is only reported: the profiler misses what gloo's threads free, so it is an upper bound. The time
of a step means nothing here, since gloo goes through the host. Writes context_parallel.json and .md.
"""

import argparse
import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from harness import models, small
from harness.backend import forbid_fallback, observe_backend
from harness.measure import DEVICE, ON_GPU
from harness.report import Report, make_parser, table

MEMORY_LIMIT = 1.15
# Relative L2. Each run may be off by the mixer's limit in its dtype, and two runs differ by twice that.
ERROR_LIMIT = 2.4e-2 if ON_GPU else 4e-4


class Step(TypedDict):
    loss: float
    gradients: dict[str, Tensor]
    peak: int
    backend: str


def text_config(args: argparse.Namespace) -> dict[str, object]:
    if not ON_GPU:
        heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_attention_heads"), 4)
        return small.small_config().to_dict() | heads | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    config = models.read_config(args.config)["text_config"]
    layers = config["layer_types"][: args.layers]
    sizes = {"num_hidden_layers": len(layers), "layer_types": layers, "vocab_size": args.vocabulary}
    return config | sizes | {"eos_token_id": None}


def packed_row(ids: Tensor, ranks: int) -> dict[str, Tensor]:
    """One document crosses the first cut, one is shorter than the convolution, and the last rank's part is padded."""
    length = ids.shape[1]
    offsets = torch.tensor(
        [0, length // (3 * ranks), length // (3 * ranks) + 2, length - length // (5 * ranks), length]
    )
    labels = ids.index_fill(1, offsets[:-1].to(ids.device), -100)
    return {"input_ids": ids, "labels": labels, "cu_seq_lens_q": offsets.int()}


@contextlib.contextmanager
def noting_peak(peaks: list[int]) -> Iterator[None]:
    """Appends the most bytes that were allocated inside, beyond those at the start."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        peaks.append(torch.cuda.max_memory_allocated() - before)
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        yield
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    peaks.append(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))))


def take_step(args: argparse.Namespace, ranks: int) -> Step:
    """The first step compiles the kernels and allocates the gradients. The second is measured."""
    models.hide_peers()
    forbid_fallback()
    from qwen_gdn import enable_context_parallel

    model = models.random_model(text_config(args), ours=True).train()
    if not ON_GPU:
        model.float()
    models.set_activation_checkpointing(model, args.checkpointing)
    enable_context_parallel(model, ranks)
    batch = packed_row(models.random_tokens(model, 1, args.tokens), args.ranks)
    losses, peaks = list[float](), list[int]()

    def step() -> None:
        loss = model(**batch, return_logits=False).loss
        loss.backward()
        losses.append(loss.item())

    backend = observe_backend(step)
    model.zero_grad(set_to_none=False)
    with noting_peak(peaks):
        step()
    gradients = {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}
    return Step(loss=losses[-1], gradients=gradients, peak=peaks[0], backend=backend)


def run_rank(rank: int, args: argparse.Namespace, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=args.ranks)
    torch.save(take_step(args, args.ranks), folder / f"{rank}.pt")
    dist.destroy_process_group()


def gradient_errors(ranks: list[Step], alone: Step) -> dict[str, float]:
    """For each parameter, the relative L2 error of the ranks' mean gradient, which is what DDP and FSDP2 take."""
    errors = {}
    for name, gradient in alone["gradients"].items():
        want = gradient.to(DEVICE).float()
        got = torch.stack([rank["gradients"][name].to(DEVICE).float() for rank in ranks]).mean(0)
        errors[name] = ((got - want).norm() / want.norm()).item()
    return errors


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=16383 if ON_GPU else 1023)
    parser.add_argument("--layers", type=int, default=8, help="how many of the config's layers to keep, on a GPU")
    parser.add_argument("--vocabulary", type=int, default=8192, help="on a GPU")
    parser.add_argument("--checkpointing", action="store_true", help="with gradient checkpointing")
    args = parser.parse_args()
    report = Report("context_parallel", args.out)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        group = torch.multiprocessing.spawn(run_rank, (args, folder), args.ranks, join=False)
        try:
            alone = take_step(args, 1)
        finally:
            while not group.join():
                pass
        ranks: list[Step] = [torch.load(folder / f"{rank}.pt") for rank in range(args.ranks)]

    errors = gradient_errors(ranks, alone)
    worst, peak = max(errors, key=errors.__getitem__), max(rank["peak"] for rank in ranks)
    loss_error = max(abs(rank["loss"] / alone["loss"] - 1) for rank in ranks)
    report.add(loss_error=loss_error, gradient_errors=errors, peak=peak, peak_alone=alone["peak"])
    rows = [
        ["Relative error of the loss", f"{loss_error:.1e}", f"{ERROR_LIMIT:.1e}"],
        [f"Largest relative error of a gradient ({worst})", f"{errors[worst]:.1e}", f"{ERROR_LIMIT:.1e}"],
        ["Peak activations of one process, MiB", f"{alone['peak'] / 2**20:,.0f}", ""],
        ["Peak activations of a rank, MiB", f"{peak / 2**20:,.0f}", ""],
        ["Their ratio", f"{peak / alone['peak']:.3f}", f"{MEMORY_LIMIT / args.ranks:.3f}"],
    ]
    title = f"{args.ranks} ranks against one process, {args.tokens:,} tokens in {'bf16' if ON_GPU else 'fp32'}:"
    report.finish(table(title, ["Figure", "Measured", "Limit"], rows), f"Backend of a rank: {ranks[0]['backend']}.")
    if not all(error <= ERROR_LIMIT for error in (loss_error, *errors.values())):
        raise SystemExit("The ranks' loss or gradients differ from those of one process.")
    if ON_GPU and peak > MEMORY_LIMIT / args.ranks * alone["peak"]:
        raise SystemExit(f"A rank's activations are above {MEMORY_LIMIT} / {args.ranks} of one process's.")


if __name__ == "__main__":
    main()
