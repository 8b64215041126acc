"""The function of least norm through exact data, and bounds on its error."""

import math
from collections.abc import Callable
from typing import Any

import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.sobol import fixed_points
from torchbvm.quadrature.measures import Uniform
from torchbvm.quadrature.points import as_nodes, as_points, as_values, informative

_CANDIDATES = 2**15


class Interpolant:
    """Call it on points (m, d). It is the mean of a Gaussian process with this kernel and no noise.

    Attributes:
        nodes: (n, d), without repeats, and without those at which the kernel vanishes.
        norm: in the kernel's space. It bounds that of the true function from below only.
        jitter: the share of each variance that had to be added to it. Unless it is 0, the data are not met exactly.
    """

    def __init__(self, kernel: PrivateKernel, nodes: Tensor, values: Tensor) -> None:
        rows = informative(nodes, values, kernel.diagonal(nodes))
        self._kernel, self.nodes = kernel, nodes[rows]
        self._given = Conditioning.of(kernel(self.nodes, self.nodes))
        self._given.require_met(values[rows])
        self._coefficients = self._given.weights(values[rows, None])[:, 0]
        self.norm, self.jitter = self._given.whitened(values[rows, None]).norm(), self._given.jitter

    def __call__(self, x: Any) -> Tensor:
        return self._at(x, lambda _, cross: self._coefficients @ cross)

    def cardinal(self, x: Any) -> Tensor:
        """(m, n): the interpolants of data that are 1 at one node and 0 at the others."""
        count = len(as_points(x, "x"))
        require_room(2 * count * len(self.nodes), self.nodes.device, f"The weights at {count:,} points")
        return self._at(x, lambda _, cross: self._given.weights(cross).T)

    def power(self, x: Any) -> Tensor:
        """(m,): the largest error at each point over the functions of norm 1, and the process's standard deviation."""
        return self._at(x, lambda points, cross: self._given.remaining(self._kernel.diagonal(points), cross).sqrt())

    def error_bound(self, x: Any, norm: float) -> Tensor:
        """(m,): holds for every function through the data whose norm is at most ``norm``."""
        if not (isinstance(norm, int | float | Tensor) and self.norm * (1 - 1e-9) <= norm < math.inf):
            raise ArgumentError(
                f"norm must be a number of at least {self.norm:.6g}, that of the interpolant, not {norm}."
            )
        return self.power(x) * (norm**2 - self.norm.square()).clamp_min(0).sqrt()

    def _at(self, x: Any, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        points = as_points(x, "x", self.nodes.shape[1], self.nodes.device)
        return in_chunks(
            lambda some: function(some, self._kernel(self.nodes, some)), points, entries=len(self.nodes), threads=False
        )


@autograd_available()
def interpolate(kernel: Any, nodes: Any, values: Any) -> Interpolant:
    """For a GPyTorch kernel, nodes (n, d) and values (n,)."""
    nodes = as_nodes(nodes)
    return Interpolant(PrivateKernel(kernel, nodes), nodes, as_values(values, "The values", len(nodes), nodes.device))


def power_function(kernel: Any, nodes: Any, x: Any) -> Tensor:
    """(m,): see `Interpolant.power`. It does not depend on the values."""
    nodes = as_nodes(nodes)
    return interpolate(kernel, nodes, torch.zeros_like(nodes[:, 0])).power(x)


def fill_distance(nodes: Any, box: Uniform) -> Tensor:
    """The farthest that a point of the box is from the nodes. In more than one dimension it is a close lower bound."""
    if not isinstance(box, Uniform):
        raise ArgumentError(f"A fill distance needs a box, such as quadrature.Uniform([0], [1]), not {box!r:.80}.")
    nodes = as_points(nodes, "The nodes", box.dimension)
    cpu = torch.device("cpu")
    box, tree = box.to(cpu), scipy.spatial.KDTree(nodes.cpu().numpy())

    def distances(points: Tensor) -> Tensor:
        return torch.from_numpy(tree.query(points.numpy())[0])

    if box.dimension == 1:
        ordered = nodes.cpu().sort(0).values
        candidates = torch.cat([(ordered[1:] + ordered[:-1]) / 2, box.lower[None], box.upper[None]])
        return distances(candidates.clamp(box.lower, box.upper)).max().to(nodes.device)
    # Stretched and clipped, so that faces and corners get their share.
    unit = fixed_points(_CANDIDATES, box.dimension, cpu)
    best, steps = (
        box.from_unit((1.2 * unit - 0.1).clamp(0, 1)),
        (unit[:64] - 0.5) * box.width * _CANDIDATES ** (-1 / box.dimension),
    )
    for shrink in range(12):
        best = best[distances(best).topk(32).indices]
        best = torch.cat([best, (best[:, None] + 4 * 0.5**shrink * steps).flatten(0, 1).clamp(box.lower, box.upper)])
    return distances(best).max().to(nodes.device)
