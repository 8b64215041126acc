"""What the kernels have in common: they work a column at a time, so that no temporary is larger than the result."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError


def column_pairs(x1: Tensor, x2: Tensor, diag: bool, options: dict[str, Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each column of both inputs, shaped to broadcast to (..., n, m), or with ``diag`` to (..., n, 1)."""
    if options.get("last_dim_is_batch"):
        raise ArgumentError("This kernel does not take last_dim_is_batch. Sum kernels with active_dims instead.")
    for first, second in zip(x1.unbind(-1), x2.unbind(-1), strict=True):
        yield first.unsqueeze(-1), second.unsqueeze(-1 if diag else -2)


def product(factors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.mul, factors)


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """From the constant term up, of degree one or more."""
    value = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        value = value * x + coefficient
    return value
