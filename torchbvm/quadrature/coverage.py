"""How often an integral's interval holds the true value, over a family of integrands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchbvm.errors import ArgumentError, require_count, require_level
from torchbvm.numerics.progress import progress_bar
from torchbvm.quadrature.designs import sobol
from torchbvm.quadrature.integrate import integrate
from torchbvm.quadrature.measures import Measure, require_measure


@dataclass(frozen=True, repr=False)
class Coverage:
    """Over T trials."""

    level: float
    truth: Tensor  # (T,)
    estimate: Tensor  # (T,)
    intervals: Tensor  # (T, 2)

    @property
    def covered(self) -> Tensor:
        """(T,) booleans."""
        return (self.intervals[:, 0] <= self.truth) & (self.truth <= self.intervals[:, 1])

    @property
    def error(self) -> Tensor:
        """(T,), in size."""
        return (self.estimate - self.truth).abs()

    @property
    def interval_score(self) -> Tensor:
        """(T,): the width, plus 2 / (1 - level) times any miss. Lower is better, and honesty is the best policy."""
        lower, upper = self.intervals.T
        return upper - lower + 2 / (1 - self.level) * (self.truth - self.truth.clamp(lower, upper)).abs()

    def __repr__(self) -> str:
        return (
            f"{int(self.covered.sum())} of {len(self.truth)} intervals of {100 * self.level:g}% cover. The median "
            f"error is {self.error.median():.2g}, and the median interval score {self.interval_score.median():.2g}."
        )


def coverage(
    family: Callable[[int], tuple[Callable[[Tensor], Any], float]],
    measure: Measure,
    n: int,
    trials: int = 100,
    level: float = 0.95,
    integrator: Callable[[tuple[Tensor, Tensor], Measure], Any] = integrate,
    seed: int = 0,
    progress: bool = True,
) -> Coverage:
    """Each trial integrates a function of the family from its values at n freshly scrambled Sobol points.

    Args:
        family: from a seed to a function and its true integral, as ``functools.partial(genz, "gaussian", 2)``.
        integrator: from the evaluations and the measure to anything with a ``mean`` and an ``interval(level)``.
    """
    require_count("trials", trials, 1, 1_000_000)
    require_count("seed", seed, 0)
    require_level(level)
    if not callable(family):
        raise ArgumentError("family must be a function from a seed to an integrand and its true integral.")
    rows = []
    with progress_bar("Coverage", "trials", progress, trials) as bar:
        for number in range(seed * trials, (seed + 1) * trials):
            (function, truth), nodes = family(number), sobol(require_measure(measure), n, number)
            result = integrator((nodes, function(nodes)), measure)
            rows.append([float(each) for each in (truth, result.mean, *result.interval(level))])
            bar.update()
    table = measure.mean.new_tensor(rows)
    return Coverage(level, table[:, 0], table[:, 1], table[:, 2:])
