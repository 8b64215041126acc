"""Find where a condition changes, elementwise."""

from collections.abc import Callable

import torch
from torch import Tensor


def last_true(holds: Callable[[Tensor], Tensor], inside: Tensor, outside: Tensor, steps: int = 100) -> Tensor:
    """Going from ``inside``, where the condition holds, towards ``outside``: the last point where it still does."""
    for _ in range(steps):
        middle = 0.5 * (inside + outside)
        held = holds(middle)
        inside, outside = torch.where(held, middle, inside), torch.where(held, outside, middle)
    return inside
