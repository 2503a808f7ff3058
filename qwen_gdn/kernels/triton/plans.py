"""Launch plans, which repeat a function's allocations and launches without running its Python code.

On a short input, that code takes longer than the kernels. What a function of this backend does depends only on its
arguments' shapes, strides, dtypes and alignment, so the second call with the same signature is recorded. If it only
allocates, takes views and launches, then later calls follow its plan: they allocate the results and one workspace, fill
in the addresses, and launch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from qwen_gdn.compat.torch import EagerDispatchMode, current_device, storage_id
from qwen_gdn.kernels.triton import runtime

_Function = TypeVar("_Function", bound=Callable[..., list[Tensor]])

_LARGEST = 2**26  # elements of any argument. A workspace reuses no memory, and long kernels hide the host.
_MOST_SIGNATURES = 512
_ALIGNMENT = 512  # that of torch's allocator
_ALLOCATORS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class _Step(NamedTuple):
    variant: runtime.Variant
    programs: int
    values: list[Any]
    addresses: list[tuple[int, int, int]]  # (place in `values`, buffer, offset in bytes)


class _Plan(NamedTuple):
    """Its buffers are the arguments, then the results, then the workspace."""

    allocations: list[tuple[torch.Size | tuple[int], tuple[int, ...], torch.dtype]]
    steps: list[_Step]

    def follow(self, device: torch.device, buffers: list[int]) -> list[Tensor]:
        made = [torch.empty_strided(size, stride, dtype=kind, device=device) for size, stride, kind in self.allocations]
        buffers += [tensor.data_ptr() for tensor in made]
        for variant, programs, template, addresses in self.steps:
            values = template.copy()
            for place, buffer, offset in addresses:
                values[place] = buffers[buffer] + offset
            variant(programs, values)
        return made[:-1]


class _Recorder(EagerDispatchMode):
    """Traces every tensor back to an argument or an allocation, its root."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.roots = {id(tensor): tensor for tensor in arguments}
        self.views: list[Tensor] = []  # held, so that no id is used twice
        self.computed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, (list, tuple)) else [result]:
            if func.overloadpacket in _ALLOCATORS:
                self.roots[id(tensor)] = tensor
            elif func.is_view and id(args[0]) in self.roots and storage_id(tensor) == storage_id(args[0]):
                self.roots[id(tensor)] = self.roots[id(args[0])]
                self.views.append(tensor)
            else:
                self.computed = True
        return result


def _make_plan(
    recorder: _Recorder, arguments: list[Tensor], launches: list[runtime.Launch], results: list[Tensor]
) -> _Plan | None:
    launched = [arg for launch in launches for arg in launch.args if isinstance(arg, Tensor)]
    if recorder.computed or any(id(tensor) not in recorder.roots for tensor in (*launched, *results)):
        return None
    places = {id(tensor): (buffer, 0) for buffer, tensor in enumerate(arguments)}
    for result in results:
        root = recorder.roots[id(result)]
        if id(root) in places or result.nbytes != root.nbytes:
            return None
        places[id(root)] = len(places), 0
    workspace, size, steps = len(places), 0, []
    for launch in launches:
        values, addresses = list(launch.args), []
        for place, arg in enumerate(launch.args):
            if isinstance(arg, Tensor):
                root = recorder.roots[id(arg)]
                if id(root) not in places:
                    places[id(root)] = workspace, size
                    size += runtime.cdiv(root.nbytes, _ALIGNMENT) * _ALIGNMENT
                buffer, start = places[id(root)]
                values[place] = None
                addresses.append((place, buffer, start + (arg.data_ptr() - root.data_ptr() if arg.numel() else 0)))
        steps.append(_Step(runtime.variant_of(launch), launch.programs, values, addresses))
    layouts = [(result.shape, result.stride(), result.dtype) for result in results]
    return _Plan([*layouts, ((size,), (1,), torch.uint8)], steps)


def _detach_each(arg: Any, arguments: list[Tensor]) -> Any:
    """Makes each tensor argument a separate object, as one that is passed twice now may not be next time.

    Not a closure: a recursive one is a reference cycle, which would hold the arguments until it is collected.
    """
    if isinstance(arg, Tensor):
        arguments.append(arg := arg.detach())
    if isinstance(arg, (list, tuple)):
        parts = [_detach_each(part, arguments) for part in arg]
        return parts if isinstance(arg, list) else type(arg)(*parts)
    return arg


def _record(function: Callable[..., list[Tensor]], args: tuple[Any, ...]) -> tuple[list[Tensor], _Plan | None]:
    arguments: list[Tensor] = []
    separate = _detach_each(list(args), arguments)
    with runtime.logged() as launches, _Recorder(arguments) as recorder:
        results = function(*separate)
    return results, _make_plan(recorder, arguments, launches, results)


def _describe(args: Sequence[object], signature: list[object], buffers: list[int]) -> None:
    for arg in args:
        if isinstance(arg, Tensor):
            buffers.append(address := arg.data_ptr())
            signature += arg.shape, arg.stride(), arg.dtype, address % 16
        elif isinstance(arg, (list, tuple)):
            _describe(arg, signature, buffers)
        else:
            signature.append(arg)


def _is_short(signature: tuple[object, ...]) -> bool:
    return all(part.numel() <= _LARGEST for part in signature if isinstance(part, torch.Size))


def _may_plan(first: Tensor) -> bool:
    return not runtime.is_tracing() and first.is_cuda and first.get_device() == current_device()


def planned(function: _Function) -> _Function:
    """Decorates a function that returns a list of new tensors. Its arguments may include lists and named tuples.

    Its first argument, or the first field of that argument, must be a tensor.
    """
    seen: set[tuple[object, ...]] = set()
    plans: dict[tuple[object, ...], _Plan | None] = {}

    @functools.wraps(function)
    def call(*args: Any) -> list[Tensor]:
        first = args[0][0] if isinstance(args[0], tuple) else args[0]
        if not _may_plan(first):
            return function(*args)
        device, buffers = first.device, list[int]()
        _describe(args, parts := [device], buffers)
        if (plan := plans.get(signature := tuple(parts))) is not None:
            return plan.follow(device, buffers)
        if signature in seen and signature not in plans and _is_short(signature):
            results, plans[signature] = _record(function, args)
            return results
        if len(seen) >= _MOST_SIGNATURES:
            seen.clear()
            plans.clear()
        seen.add(signature)
        return function(*args)

    return cast(_Function, call)
