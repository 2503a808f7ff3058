"""`qwen-gdn serve`."""

import argparse
import dataclasses
import importlib.util
import signal
import sys

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.hub import load_tokenizer
from qwen_gdn.cli.models import check_weights, load_model, set_drafter, short_of_memory
from qwen_gdn.serving.config import ServerConfig


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "PIL") if importlib.util.find_spec(name) is None]:
        raise ImportError(f"The server needs {' and '.join(missing)}. Run: pip install 'qwen-gdn[serve]'")
    from qwen_gdn.serving.server import bind, serve

    args.served_model_name = args.served_model_name or args.model
    config = ServerConfig(**{field.name: getattr(args, field.name) for field in dataclasses.fields(ServerConfig)})
    with bind(config) as listener, short_of_memory("Lower --memory-share or --max-running, or use a smaller model."):
        tokenizer = load_tokenizer(args.model)
        with_images = not args.text_only and hasattr(load_config(args.model, {}), "vision_config")
        model = load_model(args.model, with_images, args.quantize)
        check_weights(model, args.model)
        set_drafter(model, args.draft)
        # Uvicorn raises the signal again once the requests have finished. That is a clean end.
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            serve(model, tokenizer, config, listener)
        finally:
            signal.signal(signal.SIGTERM, previous)
