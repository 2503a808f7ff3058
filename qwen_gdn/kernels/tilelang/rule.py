"""The chunked gated delta rule. It saves its inputs, its schedule and the states at the splits."""

from torch import Tensor

from qwen_gdn.kernels.spec import RuleArgs
from qwen_gdn.kernels.tilelang import passes
from qwen_gdn.kernels.triton.plans import planned
from qwen_gdn.kernels.triton.rule import finish_backward, rule_operands


@planned
def _forward(args: RuleArgs, training: bool, cutoff: float) -> list[Tensor]:
    ops = rule_operands(args)
    o = ops.new_values()
    state, saved = passes.forward(ops, args.initial_state, args.output_final_state, cutoff, training, o)
    return [o, state, *(saved if training else ())]


@planned
def _backward(do: Tensor, dstate: Tensor | None, saved: list[Tensor], args: RuleArgs, cutoff: float) -> list[Tensor]:
    ops = rule_operands(args)
    dq, dk, dv = (x.new_empty(x.shape) for x in (args.q, args.k, args.v))
    sums, dinitial = passes.backward(ops, passes.Saved(*saved), do, args.initial_state, dstate, cutoff, dq, dk, dv)
    return [*finish_backward(args, ops, sums, dq, dk, dv), dinitial]


def rule_forward(args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    return _forward(args, True, passes.decay_cutoff())


def rule_infer(args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    return _forward(args, False, passes.decay_cutoff())


def rule_backward(do: Tensor, dstate: Tensor | None, saved: list[Tensor], args: RuleArgs) -> list[Tensor]:
    """See `spec`."""
    return _backward(do, dstate, saved, args, passes.decay_cutoff())
