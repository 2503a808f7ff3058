"""`qwen-gdn serve`."""

import argparse
import dataclasses
import importlib.util
import signal
import sys

import torch

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.hub import half_precision, load_tokenizer
from qwen_gdn.cli.models import CausalLM, load_model, short_of_memory
from qwen_gdn.modeling import QwenGDNForConditionalGeneration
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
        model = _load_multimodal(args.model) if with_images else load_model(args.model)
        # Uvicorn raises the signal again once the requests have finished. That is a clean end.
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            serve(model, tokenizer, config, listener)
        finally:
            signal.signal(signal.SIGTERM, previous)


def _load_multimodal(name: str) -> CausalLM:
    """As `load_model` does, but with the vision tower."""
    model, report = QwenGDNForConditionalGeneration.from_pretrained(
        name,
        dtype=torch.float16 if half_precision() == torch.float16 else "auto",
        device_map="auto" if torch.cuda.is_available() else None,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} has no weights for {missing[0]}. Check its files, or add --text-only.")
    return model
