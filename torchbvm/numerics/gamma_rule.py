"""Averages over a gamma distribution, by the trapezoid rule in its logarithm, which is exact to rounding."""

import math

import torch
from torch import Tensor

_DEPTH = 37.0  # how far the log density has fallen where the nodes stop


def gamma_nodes(least: float, greatest: float, device: torch.device) -> Tensor:
    """(J,) evenly spaced logarithms that serve every shape between these two."""
    below, above = (_DEPTH / shape + math.sqrt(2 * _DEPTH / shape) for shape in (least, greatest))
    first, last = math.log(least) - below, math.log(greatest) + math.log1p(above)
    return torch.arange(first, last + 0.1, min(0.22, 0.55 / math.sqrt(greatest)), dtype=torch.float64, device=device)


def gamma_log_weights(nodes: Tensor, shape: Tensor | float) -> Tensor:
    """(..., J), for shapes (..., 1)."""
    return (shape * nodes - nodes.exp()).log_softmax(-1)
