"""The trapezoid rule on a lattice that is halved until it agrees with its own sublattices.

The density is smooth and vanishes far out in u, where the rule converges faster than any power of the spacing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.batching import how_many_fit
from torchbvm.numerics.progress import progress_bar
from torchbvm.samplers.contract import MOST_POINTS, Job, Method, Outcome, Run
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
        require_count("max_nodes", self.max_nodes, 1000, MOST_POINTS)
        if self.tolerance is not None and not (isinstance(self.tolerance, float) and 0 < self.tolerance < 1):
            raise ArgumentError(f"tolerance must be a number between 0 and 1, not {self.tolerance!r}.")

    def require_dimension(self, dimension: int) -> None:
        if dimension > MAX_DIMENSION:
            raise ArgumentError(
                f"Grid serves up to {MAX_DIMENSION} parameters, and this problem has {dimension}. Hold some with "
                "Problem(model, fixed=[...]), or leave method= out."
            )

    def run(self, job: Job) -> Iterator[Run]:
        dimension = job.target.dimension
        tolerance = self.tolerance or _TOLERANCES[dimension]
        with progress_bar("Grid", "nodes", job.progress) as bar:
            pending = [Lattice(job, math.log(tolerance) - 7, self.max_nodes, bar.update)]
            while pending:
                lattice = pending.pop()
                complete, points = lattice.grow(), lattice.weighted_points()
                errors = points.largest_error.fmax(lattice.truncation_error(points))
                fine = (errors <= tolerance) & (points.weights[0].amax(1) <= _LARGEST_WEIGHT[dimension])
                going_on = ~fine & complete & lattice.can_halve()
                if len(rows := (~going_on).nonzero()[:, 0]):
                    done = lattice.select(rows)
                    outcomes = [self._outcome(error, len(done.keys), complete) for error in errors[rows].tolist()]
                    yield Run(done.data, points[rows].without_empty_points(), outcomes, done.sketch)
                most = how_many_fit(len(lattice.keys) * 6**dimension, rows.device)  # of the next one's tilts
                pending += [lattice.select(rows).halved() for rows in going_on.nonzero()[:, 0].split(most) if len(rows)]

    def _outcome(self, error: float, nodes: int, complete: bool) -> Outcome:
        passed = error <= (self.tolerance or _ACCEPTABLE) and complete
        failure = None if passed else f"its error is {error:.2g} standard deviations after {nodes:,} nodes"
        return Outcome({"nodes": nodes, "grid_error": error}, failure)
