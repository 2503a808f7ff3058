"""Cold start on an empty kernel cache: the first generate() and the first training step of the 0.8B shape.

    python scripts/check_cold_start.py
    python scripts/check_cold_start.py --together   # both at once, given spare cores and an 80 GB GPU

Each runs in a fresh process whose caches are empty temporary folders. The clock covers the call alone, not the imports
or the building of the model. Fails beyond 30 s and 90 s. Writes cold_start.json and cold_start.md.
"""

import argparse
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import models
from harness.backend import forbid_fallback, observe_backend
from harness.measure import ON_GPU, seconds
from harness.processes import in_fresh_process
from harness.report import Report, make_parser, table

LIMITS = {"generate()": 30.0, "training step": 90.0}  # seconds
CACHES = ("TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "QWEN_GDN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
NEW_TOKENS = 16


def start_cold(job: str, args: argparse.Namespace) -> dict[str, Any]:
    models.hide_peers()
    forbid_fallback()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a compile may still be writing there
        os.environ.update({name: str(Path(folder, name)) for name in CACHES})
        model = models.random_model(models.read_config(args.config)["text_config"], ours=True)
        if job == "generate()":
            call = functools.partial(models.generate, model, models.random_tokens(model, 1, args.prompt), NEW_TOKENS)
        else:
            call = functools.partial(models.train_step, model, models.random_tokens(model, *args.batch))
        row = {"job": job, "first_s": seconds(call), "kernels": len(list(Path(folder).rglob("*.cubin")))}
        if ON_GPU and not row["kernels"]:
            raise RuntimeError(f"The first {job} compiled nothing into the empty cache, so it was not a cold start.")
        return row | {"second_s": seconds(call), "backend": observe_backend(call)}


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--prompt", type=int, default=models.PROMPTS[0], help="the prompt's length")
    parser.add_argument("--batch", nargs=2, type=int, default=models.TRAINING_BATCH, metavar=("ROWS", "TOKENS"))
    parser.add_argument("--together", action="store_true", help="run the two processes at the same time")
    parser.add_argument("--no-limits", dest="limited", action="store_false", help="report the times, and never fail")
    args = parser.parse_args()

    report = Report("cold_start", args.out)
    with ThreadPoolExecutor(len(LIMITS) if args.together else 1) as pool:
        for row in pool.map(lambda job: in_fresh_process(start_cold, job, args), LIMITS):
            report.add(**row, limit_s=LIMITS[row["job"]])
    forms = ("{job}", "{first_s:.1f}", "{limit_s:.0f}", "{second_s:.2f}", "{kernels}", "{backend}")
    header = ["", "First call, s", "Limit, s", "Second call, s", "Kernels compiled", "Backend"]
    rows = ([form.format(**row) for form in forms] for row in report.rows)
    report.finish(table(f"The shape of {args.config.stem} on an empty kernel cache:", header, rows))
    if late := [row["job"] for row in report.rows if args.limited and row["first_s"] > row["limit_s"]]:
        raise SystemExit(f"Too slow: the first {' and the first '.join(late)}.")


if __name__ == "__main__":
    main()
