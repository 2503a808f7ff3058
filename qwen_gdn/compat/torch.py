"""The private parts of torch that this package uses.

Most names here are torch's own functions, bound once, so calling one on a launch path costs nothing extra.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import _mode_utils, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., object])

dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph  # in a backward pass

autocast_disabled = torch._C._DisableAutocast  # a context manager for every device type
disabled_torch_function = torch._C._disabled_torch_function_impl
foreach_copy_ = torch._foreach_copy_
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_dispatch = _mode_utils.no_dispatch
tree_map_only = _pytree.tree_map_only


def _without_cuda(index: int = 0) -> int:
    raise RuntimeError(f"torch {torch.__version__} was built without CUDA.")


# The public functions check for lazy initialization and build a Stream object, which takes longer than a launch.
_HAS_CUDA = torch.backends.cuda.is_built()
current_device: Callable[[], int] = torch._C._cuda_getDevice if _HAS_CUDA else _without_cuda
current_stream: Callable[[int], int] = torch._C._cuda_getCurrentRawStream if _HAS_CUDA else _without_cuda


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode for code that is never compiled. Unlike its base class, it does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def assume_constant_result(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo, which in turn imports Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def storage_id(tensor: Tensor) -> int:
    """A number that two tensors share exactly when they share a storage, even an empty one."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """A counter that every in-place edit of the tensor increases. Inference tensors have none."""
    return tensor._version


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as checkpointing or offloading, takes over the tensors that autograd saves now."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def borrow(tensor: Tensor) -> Tensor:
    """A tensor at the same address that does not keep the memory allocated. That is safe in a CUDA graph's pool."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
