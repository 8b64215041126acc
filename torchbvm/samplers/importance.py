"""Adaptive importance sampling, from batches of density values alone.

Every point so far trains the next proposal, but the answer comes from the last proposal's points only. Those are
independent of the fit, so their error estimate is honest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from torchbvm.errors import require_count
from torchbvm.numerics.progress import progress_bar
from torchbvm.numerics.weighted import WeightedPoints, kish_size
from torchbvm.samplers.contract import Method, Run, Sketch, Target
from torchbvm.samplers.pool import STREAMS, Pool
from torchbvm.samplers.proposal import Proposal

_LARGEST_PARETO_K = 0.7
_LARGEST_DISAGREEMENT = 2.5  # in errors of the last round, which is part of what it is compared with


@dataclass(frozen=True)
class Importance(Method):
    """Adaptive importance sampling.

    Args:
        ess: run until every parameter's mean is as precise as that of this many independent draws.
        max_evaluations: stop after this many likelihood values; by default 100 times ``ess``.
        min_ess: what still counts as a pass if they run out; by default ``ess``.
    """

    ess: int = 1000
    max_evaluations: int | None = None
    min_ess: int | None = None

    def __post_init__(self) -> None:
        require_count("ess", self.ess, 50)
        for name, least in (("max_evaluations", 4 * STREAMS), ("min_ess", 50)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)

    def run(self, target: Target, generator: torch.Generator, sketch: Sketch | None, progress: bool) -> Run:
        pool = Pool(target, generator, sketch.proposal if sketch else Proposal.laplace(target.landmarks))
        with progress_bar("Importance", "likelihood values", progress) as bar:
            self._fill(pool, max(128, 16 * target.dimension), bar.update)
        points, least = pool.latest(), min(self.ess, self.min_ess or self.ess)
        if (achieved := _effective_size(points)) < least:
            failure: str | None = f"it reached an effective sample size of {achieved:.0f}, short of {least}"
        else:
            failure = _objection(pool, points)
        checks = {"pareto_k": pareto_k(points.log_weights[0]), "weights_ess": float(kish_size(points.log_weights[0]))}
        return Run(points, checks, failure, pool.sketch())

    def _fill(self, pool: Pool, smallest: int, report: Callable[[int], object]) -> None:
        """Draws and refits until the latest points suffice, or until they never will."""
        budget, count, best_efficiency = self.max_evaluations or 100 * self.ess, smallest, 0.0
        while True:
            pool.extend(min(count, budget - len(pool.points)), report)
            points, drawn, left = pool.latest(), pool.latest_count, budget - len(pool.points)
            achieved = _effective_size(points)
            objected = achieved >= self.ess and _objection(pool, points) is not None
            if (achieved >= self.ess and not objected) or left < STREAMS:
                return
            missing = drawn * (self.ess / max(achieved, 1.0) - 1)
            # Refitting discards the points drawn so far. It pays while the end is far and the fit is poor.
            untrained = not pool.earlier and pool.efficiency() < 0.5
            if not (objected or untrained or missing > max(1.5 * self.ess, len(pool.points))):
                count = int(min(max(0.9 * missing - 0.1 * drawn, 0.12 * drawn), 3 * drawn))
            elif left < 3 * drawn:
                count = left  # too few remain for a fresh start
            else:
                # A small round's efficiency flatters, so earlier ones count for less and less.
                best_efficiency = max(0.5 * best_efficiency, pool.efficiency())
                if len(pool.points) > budget / 5 and best_efficiency * left < self.ess:
                    return
                pool.refit()
                count = max(smallest, len(pool.points) // 2)


def _effective_size(points: WeightedPoints) -> float:
    """Quantiles and variances gain less from Sobol points than means do, hence the limit that the weights set."""
    if not len(points.points):
        return 0.0
    return min(float(points.effective_sizes.nan_to_num(0.0).min()), 2 * float(kish_size(points.log_weights[0])))


def pareto_k(log_weights: Tensor) -> float:
    """The shape of the weights' upper tail. Above 0.7, averages converge too slowly to be believed."""
    tail = min(len(log_weights) // 5, 3 * math.isqrt(len(log_weights)))
    if tail < 5:
        return math.inf
    largest = (log_weights.topk(tail + 1).values - log_weights.max()).exp().cpu()
    with torch.device("cpu"):
        shape = fit_generalized_pareto(largest[:-1] - largest[-1])[0]
    return math.inf if math.isnan(shape) else shape


def _objection(pool: Pool, latest: WeightedPoints) -> str | None:
    if (shape := pareto_k(latest.log_weights[0])) > _LARGEST_PARETO_K:
        return f"its weights have a heavy tail (Pareto k = {shape:.2f})"
    mean, error = latest.estimate(latest.means)
    if pool.earlier and ((pool.pooled_mean() - mean).abs() > _LARGEST_DISAGREEMENT * error).any():
        return "its last round disagrees with the earlier ones"
    return None
