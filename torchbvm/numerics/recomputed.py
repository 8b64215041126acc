"""A function that keeps no graph, and runs again for the backward pass.

``torch.utils.checkpoint`` keeps the graph's nodes, whose small allocations pin the freed blocks between them: the
process grew by 150 MB for each component of a large prediction.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """``function(*inputs)``, differentiable in those and in nothing that it has captured."""
    return _Recomputed.apply(function, *inputs)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        inputs, again = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            output = ctx.function(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        gradients = iter(torch.autograd.grad(output, wanted, slope, create_graph=again, materialize_grads=True))
        return None, *(next(gradients) if x.requires_grad else None for x in inputs)
