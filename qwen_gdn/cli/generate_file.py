"""`qwen-gdn generate MODEL --input IN --output OUT`."""

import argparse
import collections
import os

from qwen_gdn.cli.answers import open_answers
from qwen_gdn.cli.messages import say
from qwen_gdn.cli.prompt_file import PromptFile

# The flags that shape an answer.
_SETTINGS = ("system", "thinking", "raw", "max_new_tokens", "temperature", "seed", "columns", "quantize")


def run(args: argparse.Namespace) -> None:
    output = args.output.expanduser()
    prompts, settings = PromptFile(args, output), _settings(args)
    with open_answers(output, prompts.source.name) as answers:
        checked = prompts.checked()
        answers.match(checked)
        collections.deque(checked, maxlen=0)
        if answers.count == prompts.count:
            say(f"{output} already answers all {prompts.count:,} records. Delete it to answer them again.")
        else:
            answers.check_settings(settings)
            for note in prompts.notes:
                say(note)
            if answers.count:
                say(f"Resuming after the {answers.count:,} answers in {output}.")

            # This import takes seconds, which a mistake in the data should not wait for.
            from qwen_gdn.cli.answering import answer_rest

            try:
                answer_rest(args, prompts, answers, settings)
            except KeyboardInterrupt:
                raise KeyboardInterrupt("Run the same command to resume.") from None
        answers.finish()


def _settings(args: argparse.Namespace) -> dict[str, object]:
    model = os.path.realpath(args.model) if os.path.exists(args.model) else args.model
    return {"MODEL": model} | {f"--{name.replace('_', '-')}": getattr(args, name) for name in _SETTINGS}
