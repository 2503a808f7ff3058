"""`qwen-gdn doctor`."""

import argparse
import contextlib
import time
import warnings

import torch

from qwen_gdn.checkpoint.hub import check_source, half_precision
from qwen_gdn.cli.models import input_device, load_model, short_of_memory
from qwen_gdn.cli.selfcheck import FUSED_DECODE, checks_for
from qwen_gdn.kernels.dispatch import choose
from qwen_gdn.report import describe

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_BATCH_SIZES = (1, 2, 32)  # the decode step has kernels for one row, for a few and for many
_TOKENS = 160


def run(args: argparse.Namespace) -> None:
    if args.warm is not None:
        check_source(args.warm)
    dtype = half_precision() or torch.float32
    # Compiles TileLang's kernels where they are used. The report and the checks then say whatever stands in the way.
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")
        choose(None, "gated_delta_mixer", DEVICE, dtype, 128, 128, training=True)
    print(describe())
    print(
        f"\nRelative error of results and gradients in {str(dtype).removeprefix('torch.')}, against fp64:", flush=True
    )
    failed: dict[str, None] = {}
    for backend, name, limit, measure in checks_for(DEVICE, dtype):
        try:
            error = measure()
            verdict = f"{error:.1e}  {'ok' if error < limit else f'FAILED: the limit is {limit:.1e}'}"
        except Exception as crash:  # a compiler or a driver may raise anything, and the other checks still tell a lot
            verdict = f"FAILED: {type(crash).__name__}: {' '.join(str(crash).split())[:500]}"
        print(f"  {backend:<12}{name:<30}{verdict}", flush=True)
        if "FAILED" in verdict:
            failed[backend] = None
    if failed:
        settings: dict[tuple[str, ...], str] = {
            ("tilelang",): "QWEN_GDN_BACKEND=triton",
            (FUSED_DECODE,): "QWEN_GDN_GRAPHS=0",
        }
        setting = settings.get(tuple(failed), "QWEN_GDN_BACKEND=reference")
        remedy = "Reinstall torch." if "reference" in failed else f"Until then, set {setting}."
        raise ValueError(f"The self-check failed for {' and '.join(failed)}. Please report the output above. {remedy}")
    if args.warm is not None:
        with short_of_memory("Warm the cache with a smaller model that has the same heads."):
            _warm(args.warm)


def _warm(name: str) -> None:
    """Generate, and take a plain and a packed training step. Kernels are compiled for head sizes, never for lengths."""
    model = load_model(name)
    print(f"\n{describe(model)}", flush=True)
    start = time.perf_counter()
    ids = torch.randint(model.config.vocab_size, (1, _TOKENS), device=input_device(model))
    for rows in _BATCH_SIZES:
        batch = ids.repeat(rows, 1)
        model.generate(batch, attention_mask=torch.ones_like(batch), min_new_tokens=8, max_new_tokens=8, pad_token_id=0)
    print(f"Warmed generation in {time.perf_counter() - start:.1f} s.", flush=True)
    if any(parameter.is_meta for parameter in model.parameters()) or getattr(model, "is_quantized", False):
        print("Training is not warmed, as the model is quantized or partly offloaded.")
        return

    start = time.perf_counter()
    model.train().requires_grad_(False)
    kinds = model.config.layer_types
    for module in (model.model.norm, *(model.model.layers[kinds.index(kind)] for kind in set(kinds))):
        module.requires_grad_(True)  # the others run the same kernels, and their gradients might not fit
    for positions in (None, torch.arange(_TOKENS, device=ids.device)[None] % 100):
        model(input_ids=ids, labels=ids, position_ids=positions).loss.backward()
    print(f"Warmed training in {time.perf_counter() - start:.1f} s.")
