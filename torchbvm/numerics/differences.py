"""Derivatives of a model's mean and covariance by central differences, which work on every route and to any order."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.likelihood import Model

_STEPS = {1: 1e-5, 2: 2e-4, 3: 3e-4}  # for each order: about nine, seven and five digits are then right


def derivative(moments: Model, x: Tensor, moves: Tensor, axes: Sequence[int], data: Tensor | None = None) -> Moments:
    """At points (B, p), once along each of these axes. ``moves`` (B, p) are large but not wild."""
    steps, weights = _STEPS[len(axes)] * moves, Counter[tuple[int, ...]]()
    for signs in itertools.product((1, -1), repeat=len(axes)):
        offset = [sum(sign for sign, axis in zip(signs, axes, strict=True) if axis == i) for i in range(x.shape[1])]
        weights[tuple(offset)] += math.prod(signs)
    total = None
    for offset_key, weight in weights.items():
        with torch.no_grad():
            parts = moments(x + x.new_tensor(offset_key) * steps, data)
        if total is None:
            total = Moments(parts.mean * weight, parts.covariance.mul_(weight))
        else:
            total = Moments(*(part.add_(more, alpha=weight) for part, more in zip(total, parts, strict=True)))
    assert total is not None
    volume = (2 * steps[:, list(axes)]).prod(1)[:, None, None]
    return Moments(total.mean / volume, total.covariance.div_(volume[..., None]))
