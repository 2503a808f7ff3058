"""The main job, in an environment that has qwen_gdn. `run.py` sets one up and takes the same arguments.

    python scripts/demo.py                                   # train a small model, save it, reload it, stream text
    python scripts/demo.py Qwen/Qwen3.5-0.8B --prompt "Hi"   # generate with a Hub model or a folder

With no model named, nothing is downloaded: the text is Python's own documentation.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

import qwen_gdn
from harness import small
from harness.measure import DEVICE, ON_GPU
from qwen_gdn.checkpoint.end_of_turn import stop_at_end_of_turn
from qwen_gdn.checkpoint.hub import load_tokenizer
from qwen_gdn.cli.models import CausalLM, input_device, load_model
from qwen_gdn.cli.streamer import Streamer
from qwen_gdn.terminal import printable

ROWS, LENGTH = 8, 128
END = "<|endoftext|>"
OPENING = "The value of "
QUESTION = "Explain in two sentences what a recurrent neural network is."


class Progress(TrainerCallback):
    """Prints a line for each logged loss."""

    def __init__(self) -> None:
        self.start = time.perf_counter()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            elapsed = time.perf_counter() - self.start
            print(
                f"  step {state.global_step:4}/{state.max_steps}  loss {logs['loss']:.3f}  {elapsed:4.0f} s", flush=True
            )


def byte_tokenizer() -> PreTrainedTokenizerFast:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)


def train_and_save(steps: int, folder: Path) -> None:
    tokenizer, config = byte_tokenizer(), small.small_config()
    config.eos_token_id = config.pad_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    model = qwen_gdn.QwenGDNForCausalLM.from_config(config).to(DEVICE)
    small.prepare_for_training(model)
    tokens = torch.tensor(tokenizer(small.split_text()[0]).input_ids)
    samples: Any = [{"input_ids": row, "labels": row} for row in small.windows(tokens, steps * ROWS, LENGTH)]

    print(qwen_gdn.describe(model))
    print(f"\nTraining {model.num_parameters():,} parameters on {len(tokens):,} bytes of Python's documentation.")
    if ON_GPU:
        print("On the first run, the first step waits for the kernels to compile.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=ROWS,
            learning_rate=5e-3,
            adam_beta2=0.95,
            warmup_steps=steps // 10,
            bf16=ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False),
            use_cpu=not ON_GPU,
            logging_steps=max(steps // 12, 1),
            logging_first_step=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        settings._n_gpu = min(settings.n_gpu, 1)  # or Trainer would spread this small model over every GPU
        trainer = Trainer(model, settings, train_dataset=samples, processing_class=tokenizer, callbacks=[Progress()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    model.config.use_cache = True  # Trainer turns it off
    trainer.save_model(str(folder))


def load(name: str) -> tuple[CausalLM, PreTrainedTokenizerBase]:
    """A model and its tokenizer. It runs no code that came with them."""
    try:
        tokenizer = load_tokenizer(name)
        return load_model(name), tokenizer
    except (OSError, ValueError) as error:
        advice = "Name a Qwen3.5 model on the Hugging Face Hub, such as Qwen/Qwen3.5-0.8B, or a folder that holds one."
        raise SystemExit(f"Cannot load {name!r}: {printable(str(error))}\n{advice}") from None


def stream(model: CausalLM, tokenizer: PreTrainedTokenizerBase, prompt: str | None, count: int) -> None:
    if tokenizer.chat_template:
        prompt = prompt or QUESTION
        chat = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(str(text), add_special_tokens=False, return_tensors="pt")
        print(f"\n> {prompt}\n", flush=True)
    else:
        prompt = prompt or OPENING
        inputs = tokenizer(prompt, return_tensors="pt")
        print(f"\n{prompt}", end="", flush=True)
    if inputs["input_ids"].numel() == 0:
        raise SystemExit("The tokenizer gives no token for this prompt. Are its files beside the model?")
    stop_at_end_of_turn(model.generation_config, tokenizer)
    model.generate(
        input_ids=inputs["input_ids"].to(input_device(model)),
        attention_mask=inputs["attention_mask"].to(input_device(model)),
        max_new_tokens=count,
        do_sample=True,
        temperature=0.6,
        top_k=20,
        streamer=Streamer(tokenizer),
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a Hub name or a folder; by default, train a small model")
    parser.add_argument("--prompt", help="the text to continue, or the question for a chat model")
    parser.add_argument("--tokens", type=positive, default=300, help="the most tokens to generate")
    parser.add_argument("--steps", type=positive, default=240, help="training steps")
    parser.add_argument("--save", type=Path, default=Path(__file__).resolve().parents[1] / "demo-model")
    args = parser.parse_args()

    if args.model is not None:
        model, tokenizer = load(args.model)
        print(qwen_gdn.describe(model))
    else:
        train_and_save(args.steps, args.save)
        model = cast(
            CausalLM, AutoModelForCausalLM.from_pretrained(args.save, trust_remote_code=True, device_map=DEVICE)
        )
        tokenizer = AutoTokenizer.from_pretrained(args.save, trust_remote_code=True)
        print(f"\nSaved to {args.save}, and reloaded as {type(model).__module__}.{type(model).__name__}. It writes:")
    stream(model, tokenizer, args.prompt, args.tokens)


if __name__ == "__main__":
    main()
