"""Numbers from a user, as tensors."""

from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError


def as_numbers(values: Any, name: str, device: torch.device | None) -> Tensor:
    """In float64, and still attached to any graph."""
    try:
        return torch.as_tensor(values, dtype=torch.float64, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be a tensor, an array or a list of numbers, not {values!r:.80}.") from error
