"""Sobol points in independently shifted streams, whose spread measures the error of an average."""

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torchbvm.numerics.isolation import new_generator

_RESOLUTION = 2**SobolEngine.MAXBIT


def random_shifts(generator: torch.Generator, shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    """One for each of (..., streams, dimension), and the same on every device."""
    return torch.randint(_RESOLUTION, shape, generator=generator, device="cpu").to(device)


def sobol_points(shifts: Tensor, count: int, start: int = 0) -> Tensor:
    """(..., count, streams, dimension), strictly inside the unit cube. Each stream skips ``start`` points."""
    with torch.device("cpu"):
        digits = (SobolEngine(shifts.shape[-1]).draw(start + count, dtype=torch.float64)[start:] * _RESOLUTION).long()
    return ((digits.to(shifts.device)[:, None] ^ shifts.unsqueeze(-3)).double() + 0.5) / _RESOLUTION


def fixed_points(count: int, dimension: int, device: torch.device) -> Tensor:
    """(count, dimension) well-spread points of the unit cube, the same on every call."""
    return sobol_points(random_shifts(new_generator(0), (1, dimension), device), count)[:, 0]
