"""Piecewise linear functions along the last axis."""

import torch
from torch import Tensor


def segments(x: Tensor, knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The values and slopes at ``x`` (..., N) of the lines through knots (..., m), continued beyond the ends."""
    left = torch.searchsorted(knots.contiguous(), x.contiguous()).sub(1).clamp(0, knots.shape[-1] - 2)
    slopes = (values.diff() / knots.diff()).nan_to_num(0.0, 0.0, 0.0).gather(-1, left)
    return values.gather(-1, left) + slopes * (x - knots.gather(-1, left)), slopes


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """The same, but constant beyond the ends."""
    if knots.shape[-1] == 1:
        return values.expand_as(x)
    return segments(x.clamp(knots[..., :1], knots[..., -1:]), knots, values)[0]
