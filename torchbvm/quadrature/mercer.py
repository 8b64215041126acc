"""A kernel's eigenvalues and eigenfunctions under a measure, by Nyström's method."""

import math
from dataclasses import dataclass, field
from typing import Any

import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.conditioning import EPSILON
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.sobol import fixed_points
from torchbvm.quadrature.measures import Measure, Uniform, require_measure
from torchbvm.quadrature.points import as_points, require_few


@dataclass(frozen=True)
class Mercer:
    """k(x, x') is about the sum of eigenvalue * eigenfunction(x) * eigenfunction(x') over J terms."""

    eigenvalues: Tensor  # (J,), descending
    error: Tensor  # (J,): how far each is from its value on half as many nodes
    _kernel: PrivateKernel = field(repr=False)
    _nodes: Tensor = field(repr=False)
    _coefficients: Tensor = field(repr=False)

    def eigenfunctions(self, x: Any) -> Tensor:
        """(m, J), orthonormal under the measure."""
        points = as_points(x, "x", self._nodes.shape[1], self._nodes.device)

        def some(points: Tensor) -> Tensor:
            return self._kernel(points, self._nodes) @ self._coefficients

        return in_chunks(some, points, entries=len(self._nodes), threads=False)


@autograd_available()
def mercer(kernel: Any, measure: Measure, terms: int = 10, nodes: int = 1024) -> Mercer:
    """The leading ``terms``, less any that are lost in rounding."""
    require_count("terms", terms, 1)
    require_count("nodes", nodes, 2 * terms)
    require_few(nodes, require_measure(measure).mean.device)
    (points, roots), (fewer, their_roots) = (_rule(measure, count) for count in (nodes, nodes // 2))
    private = PrivateKernel(kernel, points)
    values, vectors = torch.linalg.eigh(private(points, points) * roots.outer(roots))
    if values[0] < -1e-8 * values[-1] or not values[-1] > 0:
        raise ArgumentError("The kernel is not positive definite here. Check that it is valid in this dimension.")
    rougher = torch.linalg.eigvalsh(private(fewer, fewer) * their_roots.outer(their_roots))
    count = min(terms, len(rougher), int((values > 100 * EPSILON * values[-1]).sum()))
    values, vectors, rougher = (part[..., -count:].flip(-1) for part in (values, vectors, rougher))
    signs = vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    return Mercer(values, (values - rougher).abs(), private, points, roots[:, None] * vectors * signs / values)


def _rule(measure: Measure, count: int) -> tuple[Tensor, Tensor]:
    """Points (N, d), and the roots of their weights: Gauss's rule on an interval, and otherwise Sobol's."""
    like = measure.mean
    if isinstance(measure, Uniform) and measure.dimension == 1:
        nodes, weights = (torch.from_numpy(part).to(like) for part in scipy.special.roots_legendre(count))
        return measure.from_unit((nodes[:, None] + 1) / 2), (weights / 2).sqrt()
    points = measure.from_unit(fixed_points(count, measure.dimension, like.device))
    return points, like.new_full((count,), 1 / math.sqrt(count))
