"""Why a training step cannot take CUDA graphs. `describe` prints the reasons."""

import itertools
from typing import cast

import torch
from torch import Tensor, nn

from qwen_gdn import env, kernels
from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.compat.hooks import compiled_calls, interception, is_fsdp_managed, is_replica
from qwen_gdn.compat.modes import call_observer
from qwen_gdn.compat.torch import has_saved_tensor_hooks, is_in_backward
from qwen_gdn.compat.transformers import checkpoints_plainly, collected_outputs
from qwen_gdn.generation import support
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import INERT_IN_TRAINING, Snapshot
from qwen_gdn.generation.paths import INNER_OUTPUTS
from qwen_gdn.layers.attention import has_flash
from qwen_gdn.layers.decoder import DecoderLayer
from qwen_gdn.layers.moe import host_wait
from qwen_gdn.layers.types import MoEModule, TextBackbone

# Tokens times the hidden size squared. Beyond it, an H100 takes longer over a layer than the host does to queue it.
_MOST_WORK = 2**34
_MOST_TOKENS = 16384
_SHARDED = Fallback("FSDP or ZeRO-3 gathers the weights into new memory at each step")


def decoder_layers(backbone: TextBackbone) -> list[nn.Module]:
    return list(itertools.islice(backbone.layers, backbone.config.num_hidden_layers))


def max_tokens(backbone: TextBackbone) -> int:
    """The largest step that takes graphs."""
    return min(_MOST_WORK // backbone.config.hidden_size**2, _MOST_TOKENS)


def setting_fallback(backbone: TextBackbone) -> Fallback | None:
    """The reasons that are found without a walk through the model's modules."""
    layers = decoder_layers(backbone)
    if not env.flag(env.GRAPHS, True):
        return Fallback(f"{env.GRAPHS} is 0")
    if not (hasattr(backbone.norm, "weight") and all(isinstance(layer, DecoderLayer) for layer in layers)):
        return Fallback("a decoder layer or the final norm has been replaced")
    if backbone.norm.weight.device.type not in support.DEVICES:
        return support.NO_GPU
    if backbone.norm.weight.is_cuda and torch.cuda.get_allocator_backend() != "native":
        return Fallback("torch's allocator is not its native one, so the graphs' memory cannot be measured")
    if is_replica(layers[0]):
        return Fallback("DataParallel copies the model at each step", "Launch with torchrun or accelerate launch")
    is_hooked = interception(layers[0], INERT_IN_TRAINING) is not None
    if any(map(is_fsdp_managed, layers)) or (is_hooked and not interception(layers[0], ("deepspeed", "idle"))):
        return _SHARDED
    if backbone.config.attention_dropout:
        return Fallback("attention dropout is on", "Set attention_dropout to 0")
    checkpointed = [layer for layer in layers if layer.gradient_checkpointing]
    if checkpointed and not (len(checkpointed) == len(layers) and all(map(checkpoints_plainly, layers))):
        return Fallback("gradient checkpointing offloads, is selective or skips some layers")
    return None


def model_fallback(backbone: TextBackbone, snapshot: Snapshot) -> Fallback | None:
    """The other reasons that hold for every step. `snapshot` covers the decoder layers."""
    device = backbone.norm.weight.device
    if any(map(is_fsdp_managed, snapshot.modules)):
        return _SHARDED
    if fallback := snapshot.fallback():
        return fallback
    attributes = [vars(module) for module in snapshot.modules]
    if compiled_calls(attributes):
        return Fallback("some modules are compiled by torch.compile")
    has_loose = any(isinstance(value, Tensor) for own in attributes for value in own.values())
    if has_loose or any(tensor.requires_grad and type(tensor) is not nn.Parameter for tensor in snapshot.tensors):
        return Fallback("a module holds a tensor that is not an nn.Parameter or a constant buffer")
    if any(tensor.device != device for tensor in snapshot.tensors):
        return Fallback("the model is split over several devices")
    if device.type == "cuda" and support.mixer_backend(backbone, device) == "reference":
        return Fallback("the mixer runs on the reference backend")
    blocks = [cast(MoEModule, layer.mlp) for layer in backbone.layers if hasattr(layer.mlp, "experts")]
    reason = next(filter(None, (host_wait(block, None) for block in blocks)), None)
    return Fallback(reason) if reason else None


def call_fallback(
    backbone: TextBackbone, hidden: Tensor, cos: Tensor, mask: Tensor | None, metadata: BatchMetadata
) -> Fallback | None:
    """The reasons that lie in this call of the layers."""
    sequences, tokens = metadata.sequences, hidden.shape[0] * hidden.shape[1]
    if observer := call_observer(modes=True, device=hidden.device):
        return Fallback(f"the call runs under {observer}")
    if is_in_backward() or has_saved_tensor_hooks() or torch.is_anomaly_enabled():
        return Fallback("the whole model is checkpointed, its activations are offloaded, or anomaly detection is on")
    if collected_outputs():
        return INNER_OUTPUTS
    if metadata.cache is not None:
        return Fallback("the call fills a cache", "Pass use_cache=False")
    if metadata.shard is not None:
        return Fallback("context parallelism exchanges tensors within each layer")
    if mask is not None or not metadata.varlen:
        return Fallback("attention takes a T x T mask", "Pass a 2-D mask, and use attn_implementation='sdpa'")
    if type(hidden) is not Tensor or cos.requires_grad:
        return Fallback("the embeddings are a tensor subclass, or the positions need gradients")
    if not 0 < tokens <= max_tokens(backbone):
        return Fallback(f"its {tokens:,} tokens keep the GPU busy without them")
    if sequences is None:
        return None
    if sequences.real is not None and metadata.compacted is None:
        return Fallback("the padding has to pass through the layers")
    if hidden.is_cuda and not has_flash(hidden.device, kernels.decoder.matmul_dtype(hidden), backbone.config.head_dim):
        return Fallback("a padded or packed batch needs FlashAttention, which takes 16-bit inputs on SM80 or later")
    return None
