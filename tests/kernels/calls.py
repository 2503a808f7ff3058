"""One small, valid call of each public op, for the tests that treat all the ops alike."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from qwen_gdn import kernels
from tests.kernels.cases import BF16, dense, mixer_inputs, normal, pool_inputs, rule_inputs, tree_inputs
from tests.kernels.harness import is_floating


class Call(NamedTuple):
    name: str
    function: Callable
    inputs: Callable  # of (batch, seed)
    outputs: tuple[str, ...] = ("out",)
    trainable: bool = True
    takes_cu_seqlens: bool = True

    def __str__(self):
        return self.name

    def run(self, inputs, function=None, **options):
        """The results and, if the op has a backward, the gradients of the sum of their sines."""
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if self.trainable and is_floating(x)}
        returned = (function or self.function)(**inputs | leaves, **options)
        returned = returned if isinstance(returned, tuple) else (returned,)
        results = {name: x.detach() for name, x in zip(self.outputs, returned, strict=True)}
        if leaves:
            grads = torch.autograd.grad(returned, list(leaves.values()), [x.cos() for x in results.values()])
            results |= {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return results


def _rule(batch, seed=0):
    return rule_inputs(BF16, batch, seed=seed) | {"output_final_state": True}


def _mixer(batch, seed=0):
    return mixer_inputs(BF16, batch, seed=seed) | {"output_final_state": True}


def _step(batch, seed=0):
    return _mixer(dense(len(batch.lengths), 1), seed)


def _pool(batch, seed=0):
    tokens = sum(batch.lengths)
    return pool_inputs(BF16, [(row + seed) % (tokens + 1) for row in range(tokens)], tokens, seed=seed)


def _tree(batch, seed=0):
    N = len(batch.lengths)
    slots = [[2 * n, 2 * n + 1] for n in range(N)]
    return tree_inputs(BF16, batch.lengths, slots, [[-1, 0]] * N, [1 + seed % 2] * N, 2 * N, seed=seed)


def _cumsum(batch, seed=0):
    return {"g": normal(seed)(*batch.axes, 4), "cu_seqlens": batch.cu_seqlens}


def _group(batch, seed=0):
    return {"buffer": normal(seed)(*batch.axes, 4, 16), "Hg": 2}


def _norm(batch, seed=0):
    draw = normal(seed)
    return {"x": draw(*batch.axes, 256, dtype=torch.bfloat16), "weight": draw(256), "zero_centered": True}


def _norm_add(batch, seed=0):
    draw = normal(seed + 1)
    return _norm(batch, seed) | {"y": draw(batch.axes[0], 256), "bias": draw(256), "norm_type": "layer"}


_MIXED = ("y", "new_conv_state", "state")
CALLS = {
    call.name: call
    for call in [
        Call("rule", kernels.chunk_gated_delta_rule, _rule, ("o", "state")),
        Call("recurrent", kernels.fused_recurrent_gated_delta_rule, _rule, ("o", "state"), trainable=False),
        Call("mixer", kernels.gated_delta_mixer, _mixer, _MIXED),
        Call("step", kernels.gated_delta_mixer, _step, _MIXED, trainable=False, takes_cu_seqlens=False),
        Call("pool", kernels.gdn_decode_pool, _pool, trainable=False, takes_cu_seqlens=False),
        Call("tree", kernels.gdn_decode_tree, _tree, trainable=False),
        Call("cumsum", kernels.chunk_local_cumsum, _cumsum),
        Call("group", kernels.group_reduce_vector, _group, takes_cu_seqlens=False),
        Call("norm", kernels.norm, _norm, takes_cu_seqlens=False),
        Call("norm_add", kernels.norm_add, _norm_add, takes_cu_seqlens=False),
    ]
}
ON_SM70 = ("rule", "recurrent", "mixer", "step", "pool", "tree")


def launches_of(call, inputs, **options):
    """The (kernel, arguments, constants) that a call would launch, forward and backward. None of them runs."""
    from qwen_gdn.kernels.triton.runtime import tracing

    launches = []
    # On a GPU the backward would otherwise run in another thread, where nothing is traced.
    with torch.autograd.set_multithreading_enabled(False), tracing(lambda *launch: launches.append(launch)):
        call.run(inputs, **options)
    return launches


@functools.cache
def _binder_of(kernel):
    """Triton's own function from a launch's arguments to its variant. It needs no GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    if not isinstance(kernel, JITFunction):
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


def variant_of(kernel, args, constants):
    """Two launches with the same result share a compiled kernel."""
    return kernel, repr(_binder_of(kernel)(*args, **constants)[1:])
