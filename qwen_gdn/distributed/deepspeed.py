"""Refuses DeepSpeed's Ulysses, which cuts each sequence but joins it again only for attention."""

import sys

from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from qwen_gdn.compat.hooks import defining_module
from qwen_gdn.compat.transformers import attention_implementation

_ULYSSES = "deepspeed.runtime.sequence_parallel.ulysses_sp"


def refuse_ulysses(config: PreTrainedConfig) -> None:
    """Ulysses registers itself with Transformers under the name of the model's attention implementation."""
    if _ULYSSES not in sys.modules:
        return
    if defining_module(ALL_ATTENTION_FUNCTIONS.get(attention_implementation(config))) == _ULYSSES:
        raise ValueError(
            "DeepSpeed's Ulysses sequence parallelism is on. It would restart the Gated DeltaNet state on every rank, "
            "and so give wrong results. Turn it off (sp_size=1). For Qwen3.5 and Qwen3-Next, "
            "qwen_gdn.enable_context_parallel shares sequences exactly."
        )
