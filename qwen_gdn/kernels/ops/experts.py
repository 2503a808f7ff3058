"""The steps around a mixture's grouped products. They serve `qwen_gdn.modeling` alone, so nothing is checked.

A route is one token's visit to one expert. The products want a row for each route, sorted by expert. Each step takes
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
    keys = chosen.flatten().to(torch.int16 if count < 2**15 else torch.int32)  # a radix sort's passes follow the width
    keys, order = keys.sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    numbers = torch.arange(count, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
    return Routes(order, order // chosen.shape[1], places.view(chosen.shape), ends)


def spread(x: Tensor, routes: Routes) -> Tensor:
    """From a row for each token, [N, D], to one for each route."""
    return experts.Spread.apply(dispatch.choose(None, "norm", x.device, x.dtype), x, routes.tokens, routes.places)


def collect(rows: Tensor, routes: Routes) -> Tensor:
    """Sums each token's rows in fp32, in a fixed order."""
    backend = dispatch.choose(None, "norm", rows.device, rows.dtype)
    return experts.Collect.apply(backend, rows, routes.tokens, routes.places)


def weighted_swiglu(gate_up: Tensor, routing_weights: Tensor) -> Tensor:
    """weight silu(gate) up, for rows that hold gate and then up.

    With the routing_weights applied before the last product, a backward pass does not need that product's result.
    """
    return experts.weighted_swiglu(
        dispatch.choose(None, "norm", gate_up.device, gate_up.dtype), gate_up, routing_weights
    )
