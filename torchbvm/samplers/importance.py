"""Adaptive importance sampling, from batches of density values alone.

Every point so far trains the next proposal, but the answer comes from the last proposal's points only. Those are
independent of the fit, so their error estimate is honest.
"""

import math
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


@dataclass(frozen=True)
class Importance(Method):
    """Adaptive importance sampling.

    Args:
        ess: run until every parameter's mean is as precise as that of this many independent draws.
        max_evaluations: give up after this many likelihood values; by default 100 times ``ess``.
    """

    ess: int = 1000
    max_evaluations: int | None = None

    def __post_init__(self) -> None:
        require_count("ess", self.ess, 50)
        if self.max_evaluations is not None:
            require_count("max_evaluations", self.max_evaluations, 4 * STREAMS)

    def run(self, target: Target, generator: torch.Generator, sketch: Sketch | None, progress: bool) -> Run:
        budget = self.max_evaluations or 100 * self.ess
        pool = Pool(target, generator, sketch.proposal if sketch else Proposal.laplace(target.landmarks))
        count = smallest = max(128, 16 * target.dimension)
        with progress_bar("Importance", "likelihood values", progress) as bar:
            while True:
                pool.extend(min(count, budget - len(pool.points)), bar.update)
                points, drawn, left = pool.latest(), pool.latest_count, budget - len(pool.points)
                # Quantiles and variances gain less from Sobol points than means do, hence the second condition.
                achieved = min(float(points.effective_sizes.nan_to_num(0.0).min()), 2 * drawn * pool.efficiency())
                failure = _objection(pool, points) if achieved >= self.ess else None
                if (achieved >= self.ess and failure is None) or left < STREAMS:
                    break
                needed = drawn * self.ess / max(achieved, 1.0)
                # Refitting discards the points drawn so far. It pays while the end is far and the fit is poor.
                untrained = not pool.earlier and pool.efficiency() < 0.5
                if failure or untrained or needed - drawn > max(1.5 * self.ess, len(pool.points)):
                    if left < drawn:
                        break
                    pool.refit()
                    count = max(smallest, len(pool.points) // 2)
                else:
                    count = int(min(max(0.9 * needed - drawn, 0.12 * drawn), 3 * drawn))
        if achieved < self.ess:
            failure = f"it reached an effective sample size of {achieved:.0f}, short of {self.ess}"
        checks = {"pareto_k": pareto_k(points.log_weights[0]), "weights_ess": float(kish_size(points.log_weights[0]))}
        return Run(points, checks, failure, pool.sketch())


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
    if pool.earlier and ((pool.pooled_mean() - mean).abs() > 3 * error).any():
        return "its last round disagrees with the earlier ones"
    return None
