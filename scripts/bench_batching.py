"""Continuous batching on the 0.8B and 9B shapes, in bf16 with random weights.

    python scripts/bench_batching.py
    python scripts/bench_batching.py --shape 9B --works mixed steady
    python scripts/bench_batching.py --works soak rollouts

  mixed     `generate_batch` on prompts and answers of mixed lengths, with top-k and top-p; its graphs' capture included
  padded    the same requests through `generate()`, in padded batches
  steady    decoding after 512 tokens with a fixed number of rows, beside `generate()` and the bandwidth bound
  single    one request through a manager, beside `generate()`
  chat      the first token of a chat's next turn after 8,192 tokens, with and without the prefix cache
  soak      10,000 requests, a tenth of them cancelled: none may be lost, and nothing may grow or compile
  http      64 clients that stream from the server, beside `generate_batch` with 64 in flight; needs the extra `serve`
  rollouts  64 samples of 512 tokens from 8 prompts as GRPO asks for them, beside `generate()`

The tokens are checked first, as in bench_calls.py. Writes batching.json and batching.md.
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from bench_calls import CHECKED_TOKENS, Call, make_tokenizer, rates, shortfalls
from bench_generate import NINE_B, SAMPLING
from harness import models
from harness.backend import fill_kernel_cache, forbid_fallback
from harness.measure import DEVICE, ON_GPU, copy_bandwidth, seconds
from harness.report import Report, make_parser, table
from harness.turns import take_turn

models.hide_peers()
# ruff: noqa: E402
from transformers import ContinuousBatchingConfig, GenerationConfig

from qwen_gdn import QwenGDNForCausalLM, release_memory
from qwen_gdn.engine.manager import Manager
from qwen_gdn.generation.fallback import SlowPathWarning

Figure = tuple[str, float, str]  # what was measured, its value and its unit
RATE = "output tokens/s"
CLIENTS = Path(__file__).with_name("harness") / "clients.py"


class Setting(NamedTuple):
    model: QwenGDNForCausalLM
    is_large: bool
    shrink: int  # divides every length and count, for a dry run

    def size(self, full: int) -> int:
        return max(full // self.shrink, 2)

    def prompts(self, lengths: list[int], seed: int = 0) -> list[list[int]]:
        generator, size = torch.Generator().manual_seed(seed), self.model.config.vocab_size // 2
        return [torch.randint(1, size, (length,), generator=generator).tolist() for length in lengths]

    def manager(self, rows: int, **options: bool) -> Manager:
        """Warmed up, with room for `rows` requests of 1,024 tokens and for one long chat."""
        config = ContinuousBatchingConfig(max_requests_per_batch=rows, num_blocks=4 * rows + 80, **options)  # type: ignore[arg-type]
        manager = self.model.init_continuous_batching(GenerationConfig(eos_token_id=[]), config)
        manager.warmup()
        return manager


def check_tokens(setting: Setting, config: dict[str, object]) -> None:
    """Greedy tokens of hundreds of requests at once, with chunked prefills and a shared prefix."""
    generator = random.Random(0)
    prompts = setting.prompts([generator.randint(2, setting.size(600)) for _ in range(setting.size(256))])
    prompts[-1] = prompts[0] + prompts[-1]
    results = list(setting.model.generate_batch(prompts, max_new_tokens=CHECKED_TOKENS, eos_token_id=[]).values())
    chosen = {
        ("engine", index): torch.tensor([prompts[index] + results[index].generated_tokens], device=DEVICE)
        for index in (0, len(prompts) // 2, len(prompts) - 1)
    }
    found = shortfalls(models.random_model(config, ours=False).eval(), chosen)
    print("Worst token's gap, over stock's error in bf16:", [round(value, 2) for value in found.values()], flush=True)
    if not all(shortfall <= 1 for shortfall in found.values()):
        raise SystemExit("The engine gave wrong tokens.")
    models.release()


def mixed_requests(setting: Setting) -> tuple[list[list[int]], list[int]]:
    """The prompts, and each one's number of new tokens. Both are uniform."""
    count, inputs, outputs = (1000, (20, 660), (20, 540)) if setting.is_large else (512, (100, 1024), (100, 1024))
    generator = random.Random(0)
    lengths = [
        [setting.size(generator.randint(*span)) for _ in range(setting.size(count))] for span in (inputs, outputs)
    ]
    return setting.prompts(lengths[0]), lengths[1]


def mixed(setting: Setting) -> Iterator[Figure]:
    prompts, counts = mixed_requests(setting)
    start = time.perf_counter()
    results = setting.model.generate_batch(prompts, max_new_tokens=counts, eos_token_id=[], **SAMPLING)  # type: ignore[arg-type]
    elapsed = time.perf_counter() - start
    if [len(result.generated_tokens) for result in results.values()] != counts:
        raise SystemExit("A request has the wrong length.")
    yield f"{len(prompts):,} mixed requests, `generate_batch`", sum(counts) / elapsed, RATE


def padded(setting: Setting) -> Iterator[Figure]:
    (prompts, counts), rows, start = mixed_requests(setting), 128 if setting.is_large else 256, time.perf_counter()
    for first in range(0, len(prompts), rows):
        batch = [torch.tensor(prompt) for prompt in prompts[first : first + rows]]
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_side="left").to(DEVICE)
        options = {"max_new_tokens": max(counts[first : first + rows]), "eos_token_id": None, "pad_token_id": 0}
        setting.model.generate(ids, attention_mask=ids != 0, **options, **SAMPLING)
    yield (
        f"{len(prompts):,} mixed requests, `generate()` on {rows} rows",
        sum(counts) / (time.perf_counter() - start),
        RATE,
    )


def step_bytes(setting: Setting, rows: int, tokens: float) -> float:
    """What a step must move: the weights, each row's states there and back, and its keys and values."""
    model, config = setting.model, setting.model.config
    weights = sum(weight.nbytes for part in (model.model.layers, model.lm_head) for weight in part.parameters())
    state = 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    linear = config.layer_types.count("linear_attention")
    token = 4 * config.num_key_value_heads * config.head_dim * (config.num_hidden_layers - linear)
    return weights + rows * (2 * linear * state + tokens * token)


def steady(setting: Setting) -> Iterator[Figure]:
    length, count, bandwidth = setting.size(512), setting.size(128), 1e3 * copy_bandwidth()
    for rows in map(setting.size, (256,) if setting.is_large else (32, 256)):
        manager = setting.manager(rows)
        # The first requests decode while the last are prefilled, so the clock starts at the last one's first token.
        names = manager.add_requests(setting.prompts([length] * rows), count + rows // 2 + 2, record_timestamps=True)
        manager.start()
        manager.stop()
        times = {result.request_id: result.timestamps or [] for result in manager}
        last = times[names[-1]]
        if min(stamps[-1] for stamps in times.values()) < last[count]:
            raise SystemExit("A request ended while the clock ran.")
        yield f"{rows} rows, the engine", rows * count / (last[count] - last[0]), RATE
        prompts = models.random_tokens(setting.model, rows, length)
        yield f"{rows} rows, `generate()`", rates(Call(setting.model), prompts, count)[0], RATE
        yield (
            f"{rows} rows, the bandwidth bound",
            rows * bandwidth / step_bytes(setting, rows, length + count / 2),
            RATE,
        )
        release_memory(setting.model)


def single(setting: Setting) -> Iterator[Figure]:
    (prompt,), count = setting.prompts([setting.size(512)]), setting.size(256)
    manager, ids = setting.manager(1, allow_block_sharing=False), torch.tensor([prompt], device=DEVICE)
    manager.start()
    calls = {
        "the engine": lambda: manager.get_result(manager.add_request(prompt, max_new_tokens=count)),
        "`generate()`": lambda: models.generate(setting.model, ids, count),
    }
    runs = [{name: seconds(call) for name, call in calls.items()} for _ in range(4)][1:]
    manager.stop()
    for name in calls:
        yield f"One request with its prefill, {name}", count / statistics.median(run[name] for run in runs), RATE


def chat(setting: Setting) -> Iterator[Figure]:
    for shares in (True, False):
        manager, times = setting.manager(1, allow_block_sharing=shares), []
        manager.start()
        for seed in range(5):
            history, turn = setting.prompts([max(setting.size(8192), 300), 64], seed)
            manager.get_result(manager.add_request(history, max_new_tokens=16))
            time.sleep(0.02)  # the user reads the reply
            start = time.perf_counter()  # as with Qwen's template, the next prompt lacks the last one's last tokens
            result = manager.get_result(manager.add_request(history[:-4] + turn, max_new_tokens=1))
            times.append(time.perf_counter() - start)
            if result is None or bool(result.cached_tokens) != shares:
                raise SystemExit("The prefix cache did not serve as it was told to.")
        manager.stop()
        yield (
            f"A chat's next turn, {'with' if shares else 'without'} the prefix cache",
            1e3 * statistics.median(times),
            "ms",
        )


def http(setting: Setting) -> Iterator[Figure]:
    import uvicorn

    from qwen_gdn.serving.app import create_app
    from qwen_gdn.serving.config import ServerConfig

    clients, model = setting.size(64), setting.model
    prompts, counts = mixed_requests(setting)
    prompts, counts = prompts[: 3 * clients], counts[: 3 * clients]
    options = ContinuousBatchingConfig(max_requests_per_batch=clients)
    with model.continuous_batching_context_manager(continuous_batching_config=options, persistent_manager=True):
        pass  # so that this baseline too has its graphs before the clock starts
    settings = {"max_new_tokens": counts, "eos_token_id": [], **SAMPLING}
    elapsed = seconds(lambda: model.generate_batch(prompts, None, options, persistent_manager=True, **settings))  # type: ignore[arg-type]
    model.destroy_cached_continuous_batching_manager()
    yield f"{len(prompts)} requests, `generate_batch` with {clients} in flight", sum(counts) / elapsed, RATE

    app = create_app(model, make_tokenizer(model.config.vocab_size), ServerConfig(max_running=clients))  # type: ignore[arg-type]
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    sampling = {name: value for name, value in SAMPLING.items() if name != "do_sample"}
    bodies = [{"prompt": x, "max_tokens": n, **sampling} for x, n in zip(prompts, counts, strict=True)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            job = json.dumps({"port": listener.getsockname()[1], "clients": clients, "bodies": bodies})
            elapsed = float(subprocess.check_output([sys.executable, CLIENTS], input=job, text=True))
        finally:
            server.should_exit = True
            thread.join()
    yield f"{len(prompts)} requests, {clients} streaming HTTP clients", sum(counts) / elapsed, RATE


def soak(setting: Setting) -> Iterator[Figure]:
    from qwen_gdn.kernels.triton import runtime

    manager, generator, used = setting.manager(setting.size(256)), random.Random(0), []
    stems, variants, start = setting.prompts([setting.size(300)] * 8), len(runtime._variants), time.perf_counter()
    manager.start()
    for seed in range(10):
        wanted, cancelled = dict[str, int](), list[str]()
        for index, tail in enumerate(
            setting.prompts([generator.randint(1, 40) for _ in range(setting.size(1000))], seed)
        ):
            count, options = generator.randint(1, 16), SAMPLING if index % 2 else {}
            name = manager.add_request(generator.choice([[], *stems]) + tail, None, count, **options)  # type: ignore[arg-type]
            wanted[name], cancelled = count, [*cancelled, name] if index % 10 == 9 else cancelled
        for name, count in wanted.items():
            if cancelled:  # these are spread over the queue and the running requests
                manager.cancel_request(victim := cancelled.pop(generator.randrange(len(cancelled))))
                wanted[victim] = 0
            if (count := wanted[name]) and name not in cancelled:
                result = manager.get_result(name, timeout=60)
                if result is None or len(result.generated_tokens) != count:
                    raise SystemExit(f"Request {name} was lost.")
        used.append(torch.cuda.memory_reserved() if ON_GPU else 0)
    manager.stop()
    if list(manager):
        raise SystemExit("A cancelled request gave a result.")
    yield f"{10 * len(wanted):,} requests, a tenth cancelled, none lost", time.perf_counter() - start, "s"
    yield "Growth of the reserved memory after the first tenth", (used[-1] - used[0]) / 2**20, "MiB"
    yield "Kernels compiled after the warm-up", len(runtime._variants) - variants, "kernels"


def rollouts(setting: Setting) -> Iterator[Figure]:
    prompts = [prompt for prompt in setting.prompts([setting.size(200)] * 8) for _ in range(8)]
    ids, model = torch.tensor(prompts, device=DEVICE), setting.model
    settings: dict[str, object] = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": setting.size(512),
        "pad_token_id": 0,
    }
    calls = {
        "`generate_batch`": lambda: model.generate_batch(prompts, GenerationConfig(eos_token_id=[], **settings)),
        "`generate()`": lambda: model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None, **settings),
    }
    for name, call in calls.items():
        yield f"64 rollouts, {name}", min(seconds(call) for _ in range(2)), "s"
    release_memory(model)


WORKS: dict[str, Callable[[Setting], Iterator[Figure]]] = {
    work.__name__: work for work in (mixed, padded, steady, single, chat, http, soak, rollouts)
}


def load(args: argparse.Namespace) -> Setting:
    """The model, checked and with its kernels compiled."""
    config = models.read_config(args.config)["text_config"] | (NINE_B if args.shape == "9B" else {})
    fill_kernel_cache()
    setting = Setting(models.random_model(config, ours=True).eval(), args.shape == "9B", args.shrink)  # type: ignore[arg-type]
    check_tokens(setting, config)
    setting.manager(setting.size(512)).stop()
    for rows in (1, 32, 64, 256):
        models.generate(setting.model, models.random_tokens(setting.model, rows, setting.size(16)), 3)
    release_memory(setting.model)
    models.release()
    return setting


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--shape", choices=("0.8B", "9B"), default="0.8B", help="9B widens and deepens the config")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--shrink", type=int, default=1, help="divides every length and count, for a dry run")
    args = parser.parse_args()
    forbid_fallback()
    warnings.simplefilter("error", SlowPathWarning)
    setting, report, lines = load(args), Report("batching", Path(args.out)), list[list[str]]()
    take_turn()
    try:
        for work in args.works:
            for what, value, unit in WORKS[work](setting):
                report.add(shape=args.shape, work=work, what=what, value=value, unit=unit)
                lines.append([what, f"{value:,.0f} {unit}" if value >= 100 or not value else f"{value:.3g} {unit}"])
                print(*lines[-1], sep=": ", flush=True)
            models.release()
    finally:
        report.finish(table(f"The {args.shape} shape:", ["Work", "Result"], lines))


if __name__ == "__main__":
    main()
