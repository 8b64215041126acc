"""Adaptive importance sampling, from batches of density values alone.

Every point so far trains the next proposal, but the answer comes from the last proposal's points only. Those are
independent of the fit, so their error estimate is honest. Data sets stay in one pool for as long as they need the same
next step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from torchbvm.errors import require_count
from torchbvm.numerics.batching import how_many_fit
from torchbvm.numerics.progress import progress_bar
from torchbvm.numerics.weighted import WeightedPoints, kish_size
from torchbvm.samplers.contract import MOST_POINTS, Job, Method, Outcome, Run
from torchbvm.samplers.pool import STREAMS, Pool

_LARGEST_PARETO_K = 0.7
_LARGEST_DISAGREEMENT = 2.5  # in errors of the last round, which is part of what it is compared with
_STOP, _REFIT = 0, -1  # next steps; any other is a number of points to draw


@dataclass(frozen=True)
class Importance(Method):
    """Adaptive importance sampling.

    Args:
        ess: run until every parameter's mean is as precise as that of this many independent draws.
        max_evaluations: stop after this many likelihood values; by default 100 times ``ess``, and 100,000 at least.
        min_ess: what still counts as a pass if they run out; by default ``ess``.
    """

    ess: int = 1000
    max_evaluations: int | None = None
    min_ess: int | None = None

    def __post_init__(self) -> None:
        require_count("ess", self.ess, 50, MOST_POINTS // 100)
        for name, least in (("max_evaluations", 4 * STREAMS), ("min_ess", 50)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least, MOST_POINTS)

    def run(self, job: Job) -> Iterator[Run]:
        smallest, pool = max(128, 16 * job.target.dimension), Pool.empty(job)
        pending = [(pool, max(smallest, min(self.ess, pool.inherited // 2)), [0.0] * len(job.data))]
        with progress_bar("Importance", "likelihood values", job.progress) as bar:
            while pending:
                pool, count, records = pending.pop()
                pool.extend(min(count, self._budget - pool.size), bar.update)
                points = pool.latest()
                standings = _standings(pool, points, records)
                steps = [self._next_step(pool, standing) for standing in standings]
                if _STOP in steps:
                    rows = [row for row, step in enumerate(steps) if step == _STOP]
                    done, outcomes = pool.select(rows), [self._outcome(standings[row]) for row in rows]
                    yield Run(done.data, points[rows], outcomes, done.sketch)
                for rows, count in _groups(pool, steps):
                    part = pool.select(rows)
                    if count == _REFIT:
                        part.refit()
                        pending.append((part, max(smallest, pool.size // 2), [standings[row].hope for row in rows]))
                    else:
                        pending.append((part, count, [records[row] for row in rows]))

    @property
    def _budget(self) -> int:
        return self.max_evaluations or 100 * max(self.ess, Importance.ess)  # finding a proposal costs as much for fewer

    def _next_step(self, pool: Pool, standing: "_Standing") -> int:
        """Draws and refits go on until the latest points suffice, or until they never will."""
        drawn, left, achieved = pool.latest_count, self._budget - pool.size, standing.achieved
        objected = achieved >= self.ess and standing.objection is not None
        if (achieved >= self.ess and not objected) or left < STREAMS:
            return _STOP
        missing = drawn * (self.ess / max(achieved, 1.0) - 1)
        # Refitting discards the points drawn so far. It pays while the end is far and the fit is poor.
        untrained = not (pool.earlier or pool.inherited) and standing.efficiency < 0.5
        if not (objected or untrained or missing > max(1.5 * self.ess, pool.size + pool.inherited)):
            return int(min(max(0.9 * missing - 0.1 * drawn, 0.12 * drawn), 3 * drawn))
        if left < 3 * drawn:
            return left  # too few remain for a fresh start
        return _STOP if pool.size > self._budget / 5 and standing.hope * left < self.ess else _REFIT

    def _outcome(self, standing: "_Standing") -> Outcome:
        if standing.achieved < (least := min(self.ess, self.min_ess or self.ess)):
            failure: str | None = f"it reached an effective sample size of {standing.achieved:.0f}, short of {least}"
        else:
            failure = standing.objection
        weights_ess = standing.efficiency * len(standing.log_weights)
        return Outcome({"pareto_k": standing.pareto_k, "weights_ess": weights_ess}, failure)


@dataclass
class _Standing:
    """How one data set's latest points are doing."""

    achieved: float  # their effective size
    efficiency: float
    disagreement: float  # with the earlier rounds, in errors
    record: float  # the `hope` at the last refit
    log_weights: Tensor

    @property
    def hope(self) -> float:
        """The best efficiency so far. A small round's flatters, so earlier ones count for less and less."""
        return max(0.5 * self.record, self.efficiency)

    @cached_property
    def pareto_k(self) -> float:
        return pareto_k(self.log_weights[self.log_weights.isfinite()])

    @property
    def objection(self) -> str | None:
        if self.pareto_k > _LARGEST_PARETO_K:
            return f"its weights have a heavy tail (Pareto k = {self.pareto_k:.2f})"
        return "its last round disagrees with the earlier ones" if self.disagreement > _LARGEST_DISAGREEMENT else None


def _standings(pool: Pool, latest: WeightedPoints, records: list[float]) -> list[_Standing]:
    # Quantiles and variances gain less from Sobol points than means do, hence the limit that the weights set.
    worth = kish_size(latest.log_weights[0])
    achieved = latest.effective_sizes.nan_to_num(0.0).amin(1).minimum(2 * worth)
    mean, error = latest.estimate(latest.means)
    disagreement = ((pool.pooled_mean() - mean).abs() / error).amax(1) if pool.earlier else torch.zeros_like(worth)
    numbers = torch.stack([achieved, worth / pool.latest_count, disagreement]).tolist()
    return list(map(_Standing, *numbers, records, latest.log_weights[0].cpu()))


def _groups(pool: Pool, steps: list[int]) -> Iterator[tuple[list[int], int]]:
    """The rows that go on together, and their step. Those that draw are sorted by how many points they need."""
    drawing = sorted((row for row, step in enumerate(steps) if step > 0), key=steps.__getitem__)
    refitting = [row for row, step in enumerate(steps) if step == _REFIT]
    most = how_many_fit(STREAMS * (pool.size + max(pool.size, *steps)), pool.data.device)
    for rows in (*batched(refitting, most), *batched(drawing, most)):
        yield sorted(rows), steps[rows[len(rows) // 2]]


def pareto_k(log_weights: Tensor) -> float:
    """The shape of the weights' upper tail. Above 0.7, averages converge too slowly to be believed."""
    tail = min(len(log_weights) // 5, 3 * math.isqrt(len(log_weights)))
    if tail < 5:
        return math.inf
    largest = (log_weights.topk(tail + 1).values - log_weights.max()).exp().cpu()
    with torch.device("cpu"):
        shape = fit_generalized_pareto(largest[:-1] - largest[-1])[0]
    return math.inf if math.isnan(shape) else shape
