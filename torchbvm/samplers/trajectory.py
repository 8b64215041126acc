"""How far plain HMC travels on a whitened density."""

import torch
from torch import Tensor

_MOST_STEPS = 128


def random_length() -> Tensor:
    """A fixed length can resonate with the posterior's own period, and return to where it began."""
    return 1.0 + 2.0 * torch.rand((), dtype=torch.float64, device="cpu")


def leapfrog_steps(length: Tensor, step_size: Tensor | float) -> Tensor:
    return (length / step_size).round().clamp(1, _MOST_STEPS)
