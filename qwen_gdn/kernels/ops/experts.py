"""The ops around an MoE layer's grouped GEMMs. Only this package's layers call them, so nothing is checked.

A route is one token's assignment to one expert. The GEMMs take a row for each route, sorted by expert. Each op runs on
the backend of `norm`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd import experts


class Routes(NamedTuple):
    """The routes of N tokens that choose k experts each."""

    order: Tensor  # [N k]: the route in each row
    tokens: Tensor  # [N k]: its token
    places: Tensor  # [N, k]: the row of each route
    ends: Tensor  # [experts], int32: where each expert's rows end


def sort_routes(chosen: Tensor, count: int) -> Routes:
    """Sorts the choices [N, k] among `count` experts. Never waits for the device."""
    keys = chosen.flatten().to(torch.int16 if count < 2**15 else torch.int32)  # narrow keys sort faster
    keys, order = keys.sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    numbers = torch.arange(count, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
    return Routes(order, order // chosen.shape[1], places.view(chosen.shape), ends)


def spread(x: Tensor, routes: Routes) -> Tensor:
    """Copies each token's row of x [N, D] to each of its routes."""
    return experts.Spread.apply(dispatch.choose(None, "norm", x.device, x.dtype), x, routes.tokens, routes.places)


def collect(rows: Tensor, routes: Routes) -> Tensor:
    """Sums each token's rows in fp32, in a fixed order."""
    backend = dispatch.choose(None, "norm", rows.device, rows.dtype)
    return experts.Collect.apply(backend, rows, routes.tokens, routes.places)


def weighted_swiglu(gate_up: Tensor, routing_weights: Tensor) -> Tensor:
    """routing_weights silu(gate) up, for rows that hold gate and then up.

    Applying the routing weights before the last GEMM means that the backward pass does not need that GEMM's result.
    """
    backend = dispatch.choose(None, "norm", gate_up.device, gate_up.dtype)
    return experts.weighted_swiglu(backend, gate_up, routing_weights)
