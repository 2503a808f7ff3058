"""The mixer. The gated norm is fused into the scan. The convolution and the norm's backward are Triton kernels.

As in the Triton backend, o is computed without its factor of K^-0.5, and eps is multiplied by K.
"""

from torch import Tensor

from qwen_gdn.kernels.spec import MixerArgs
from qwen_gdn.kernels.tilelang import passes
from qwen_gdn.kernels.triton.conv import conv
from qwen_gdn.kernels.triton.gated_norm import gated_norm_backward
from qwen_gdn.kernels.triton.mixer import finish_backward, mixer_operands, norm_of
from qwen_gdn.kernels.triton.plans import planned


@planned
def _forward(args: MixerArgs, training: bool, cutoff: float) -> list[Tensor]:
    qkv = args.x.new_empty(args.x.shape)
    ops = mixer_operands(args, qkv)
    conv_state = conv(ops, args.x, args.conv_weight, args.conv_state, args.output_final_state)
    y, o = ops.new_values(), ops.new_values() if training else None
    initial, final = args.initial_state, args.output_final_state
    state, saved = passes.forward(ops, initial, final, cutoff, training, o, norm_of(args), y)
    return [y, conv_state, state, *(() if o is None else (qkv, o, *saved))]


@planned
def _backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, saved: list[Tensor], args: MixerArgs, cutoff: float
) -> list[Tensor]:
    qkv, o, *rest = saved
    ops = mixer_operands(args, qkv)
    do, dz, norm_sums = gated_norm_backward(ops, o, norm_of(args), dy)
    dqkv = qkv.new_empty(qkv.shape)
    grads = dqkv.split_with_sizes((ops.q.shape[2], ops.k.shape[2], ops.v.shape[2]), 2)
    sums, dinitial = passes.backward(ops, passes.Saved(*rest), do, args.initial_state, dstate, cutoff, *grads)
    del do
    return [*finish_backward(args, ops, sums, norm_sums, dqkv, dz, dconv_state), dinitial]


def mixer_forward(args: MixerArgs) -> list[Tensor]:
    """See `spec`."""
    return _forward(args, True, passes.decay_cutoff())


def mixer_infer(args: MixerArgs) -> list[Tensor]:
    """See `spec`."""
    return _forward(args, False, passes.decay_cutoff())


def mixer_backward(
    dy: Tensor, dconv_state: Tensor | None, dstate: Tensor | None, saved: list[Tensor], args: MixerArgs
) -> list[Tensor]:
    """See `spec`."""
    return _backward(dy, dconv_state, dstate, saved, args, passes.decay_cutoff())
