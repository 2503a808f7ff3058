"""What `finetune --dry-run` prints."""

import itertools

from qwen_gdn.finetuning.preparing import Prepared
from qwen_gdn.finetuning.samples import Sample
from qwen_gdn.terminal import printable

_SAMPLES = 3
_LONGEST = 2000  # characters of a run of tokens that are shown whole


def preview(prepared: Prepared) -> str:
    """The first samples as the model sees them. The marks are text, so they survive a pipe."""
    lines = ["The loss is on the tokens between [[ and ]]."]
    for number, sample in enumerate(prepared.training[:_SAMPLES], 1):
        counts = f"{len(sample.ids):,} tokens, {sample.trained.sum():,} of them trained on"
        lines += ["", f"Sample {number} ({counts}):", _marked(sample, prepared).removesuffix("\n")]
    return printable("\n".join(lines))


def _marked(sample: Sample, prepared: Prepared) -> str:
    image = None if prepared.images is None else prepared.images.token
    tokens, marked = zip(sample.ids.tolist(), sample.trained.tolist(), strict=True), ""
    for (trained, is_image), run in itertools.groupby(tokens, key=lambda token: (token[1], token[0] == image)):
        ids = [token for token, _ in run]
        text = f"(an image of {len(ids):,} tokens)" if is_image else str(prepared.tokenizer.decode(ids))
        if len(text) > _LONGEST:
            text = f"{text[: _LONGEST // 2]} ({len(text) - _LONGEST:,} more characters) {text[-_LONGEST // 2 :]}"
        marked += f"[[{text}]]" if trained else text
    return marked
