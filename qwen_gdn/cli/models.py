"""Loads the model that a command names. No code that came with it is run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

import torch
from transformers import PreTrainedModel

from qwen_gdn.checkpoint.hub import half_precision
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.modeling import QwenGDNForCausalLM, QwenGDNForConditionalGeneration
from qwen_gdn.quantization.config import QuantizationConfig

_LOOKUP_DRAFTS = 7

if TYPE_CHECKING:

    class CausalLM(PreTrainedModel):
        """`PreTrainedModel` itself does not declare `generate`."""

        generate: Callable
        last_acceptance: Acceptance | None

else:
    CausalLM = PreTrainedModel


def load_model(name: str, with_images: bool = False, quantize: Literal["fp8", "int4"] | None = None) -> CausalLM:
    """A checkpoint, or an adapter on its base, in the stored dtype if the GPU has that.

    It goes on one GPU if it fits, and is otherwise spread over all of them and the host.
    """
    on_gpu = torch.cuda.is_available()
    dtype = torch.float16 if half_precision() == torch.float16 else "auto"
    model_class = QwenGDNForConditionalGeneration if with_images else QwenGDNForCausalLM
    model, report = model_class.from_pretrained(
        name,
        dtype=dtype,
        device_map="auto" if on_gpu else None,
        quantization_config=quantize and QuantizationConfig(quantize),
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # only an adapter's: a checkpoint that lacks one is refused
        raise ValueError(
            f"The adapter {name} has no weights for {missing[0]}, so it would not act as it was trained to. Check "
            f"that its adapter_config.json belongs to its weights and names the right base model."
        )
    return model


def set_drafter(model: PreTrainedModel, drafter: str) -> None:
    """Makes `--draft` the model's setting, in place of any in its generation config."""
    config = model.generation_config
    config.use_mtp, config.prompt_lookup_num_tokens = drafter == "mtp" or None, None
    if drafter == "lookup":
        config.prompt_lookup_num_tokens = _LOOKUP_DRAFTS


def check_weights(model: PreTrainedModel, name: str) -> None:
    """Takes about as long as one token, and needs no memory. Offloaded and quantized weights are not read."""
    for tensor_name, tensor in model.named_parameters():
        readable = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and not tensor.is_meta
        if readable and not torch.stack(tensor.detach().aminmax()).isfinite().all():
            raise ValueError(
                f"{tensor_name} of {name} holds NaN or infinity in {str(tensor.dtype).removeprefix('torch.')}. Copy "
                f"or download the model again; if you trained it, go back to a checkpoint from before it diverged."
            )


def input_device(model: PreTrainedModel) -> torch.device:
    """Where `model` takes its token ids. Accelerate moves them for an embedding that is offloaded."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


@contextlib.contextmanager
def short_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError(f"The GPU is out of memory. {remedy}") from None
