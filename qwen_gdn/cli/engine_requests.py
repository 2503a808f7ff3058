"""Runs a command's prompts as requests of continuous batching."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import cast

from transformers import ContinuousBatchingConfig, PreTrainedTokenizerBase

from qwen_gdn.checkpoint.end_of_turn import stop_at_end_of_turn
from qwen_gdn.cli.models import check_weights, load_model, set_drafter, short_of_memory
from qwen_gdn.engine.manager import Manager
from qwen_gdn.engine.request import RequestOutput
from qwen_gdn.modeling.batching import ContinuousBatching


class Requests:
    """A running manager, with the command's flags for sampling. A request is known by its number."""

    def __init__(self, manager: Manager, tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace) -> None:
        self.manager, self._tokenizer, self._args = manager, tokenizer, args
        self.eos_ids = stop_at_end_of_turn(manager.generation_config, tokenizer)

    def add(self, number: int, ids: list[int], streaming: bool = False) -> None:
        """The answer ends with the context, if not before. Its seed depends on --seed and `number` alone."""
        self.manager.add_request(
            ids,
            str(number),
            min(self._args.max_new_tokens, self.manager.max_request_tokens - len(ids)),
            streaming,
            eos_token_id=self.eos_ids,
            temperature=self._args.temperature,
            seed=None if self._args.seed is None else self._args.seed * 2**32 + number,
            num_return_sequences=1,
            tokenizer=self._tokenizer,  # for the stop strings of the model's generation config
        )

    def next_result(self) -> RequestOutput:
        """Waits for a result of any request, of which one must be unfinished."""
        result = self.manager.get_result()
        if result is None or self.manager.fatal_error is not None:
            raise RuntimeError("The engine has stopped.")
        return result

    def answer(self, result: RequestOutput) -> str:
        """The text so far, without the token that ends the turn, even if that is not a special one."""
        tokens = [token for token in result.generated_tokens if token not in self.eos_ids]
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


@contextlib.contextmanager
def running(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, rows: int | None) -> Iterator[Requests]:
    """Loads the model and starts its engine, for at most `rows` requests at once."""
    with short_of_memory("Free some memory, or use a smaller model."):
        model = load_model(args.model, quantize=args.quantize)
        check_weights(model, args.model)
        set_drafter(model, args.draft)
        config = ContinuousBatchingConfig(max_requests_per_batch=rows, disable_nccl_graph_mixing=False)
        with cast(ContinuousBatching, model).continuous_batching_context_manager(
            continuous_batching_config=config, warmup=False
        ) as manager:
            try:
                yield Requests(manager, tokenizer, args)
            except RuntimeError as error:
                raise manager.fatal_error or error from None
