"""The trapezoid rule on a lattice that is halved until it agrees with its own sublattices.

The density is smooth and vanishes far out in u, where the rule converges faster than any power of the spacing.
"""

import math
from dataclasses import dataclass

import torch

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.progress import progress_bar
from torchbvm.samplers.contract import Method, Run, Sketch, Target
from torchbvm.samplers.lattice import Lattice

MAX_DIMENSION = 3
_TOLERANCES = {1: 1e-9, 2: 1e-4, 3: 2e-3}
_ACCEPTABLE = 0.02  # as good as 2,500 independent draws
_LARGEST_WEIGHT = {1: 0.01, 2: 0.003, 3: 0.003}  # a node's share of the mass, which limits how well quantiles resolve


@dataclass(frozen=True)
class Grid(Method):
    """Deterministic quadrature over all of Θ, for up to three parameters.

    Args:
        tolerance: the error allowed in the mean and the covariance, in standard deviations, and in the log evidence.
            By default it aims at 1e-9, 1e-4 and 2e-3 for one, two and three parameters, and settles for 0.02 if the
            nodes run out. The true error is usually far less.
        max_nodes: give up after this many likelihood values.
    """

    tolerance: float | None = None
    max_nodes: int = 400_000

    def __post_init__(self) -> None:
        require_count("max_nodes", self.max_nodes, 1000)
        if self.tolerance is not None and not (isinstance(self.tolerance, float) and 0 < self.tolerance < 1):
            raise ArgumentError(f"tolerance must be a number between 0 and 1, not {self.tolerance!r}.")

    def require_dimension(self, dimension: int) -> None:
        if dimension > MAX_DIMENSION:
            raise ArgumentError(
                f"Grid serves up to {MAX_DIMENSION} parameters, and this problem has {dimension}. Hold some with "
                "Problem(model, fixed=[...]), or leave method= out."
            )

    def run(self, target: Target, generator: torch.Generator, sketch: Sketch | None, progress: bool) -> Run:
        tolerance = self.tolerance or _TOLERANCES[target.dimension]
        with progress_bar("Grid", "nodes", progress) as bar:
            lattice = Lattice(target, sketch, math.log(tolerance) - 7, self.max_nodes, bar.update)
            while True:
                complete = lattice.grow()
                points = lattice.weighted_points()
                error = max(points.largest_error, lattice.truncation_error(points))
                fine = error <= tolerance and points.weights[0].max() <= _LARGEST_WEIGHT[target.dimension]
                if fine or not complete or not lattice.halve():
                    break
        failure = None
        if not (error <= (self.tolerance or _ACCEPTABLE) and complete):
            failure = f"its error is {error:.2g} standard deviations after {len(lattice.keys):,} nodes"
        return Run(points, {"nodes": len(lattice.keys), "grid_error": error}, failure, sketch)
