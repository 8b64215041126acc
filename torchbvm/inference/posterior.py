"""The posterior of the hyperparameters, by the cheapest method that passes its own checks."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import scipy.special
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.inference.target import PosteriorTarget
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.isolation import autograd_available, new_generator
from torchbvm.numerics.weighted import WeightedPoints, resample
from torchbvm.samplers.contract import Method, Run
from torchbvm.samplers.grid import MAX_DIMENSION, Grid
from torchbvm.samplers.hamiltonian import NUTS
from torchbvm.samplers.importance import Importance

_SINGULAR_SHARE = 0.01
_LEAST_ESS = 400  # for a hard posterior: it gives a mean to a twentieth of its standard deviation


class Attempt(NamedTuple):
    method: str
    evaluations: int  # of the likelihood, with or without its gradient
    failure: str | None


@dataclass(frozen=True)
class Posterior:
    """The distribution of theta given the data, in the problem's coordinates."""

    problem: Problem = field(repr=False)
    mean: Tensor  # (p,)
    covariance: Tensor  # (p, p)
    mcse: Tensor  # (p,), the numerical error of `mean`
    ess: Tensor  # (p,), variance / mcse²
    log_evidence: Tensor
    log_evidence_error: Tensor
    method: str
    converged: bool  # whether it passed its checks; if not, believe neither the numbers nor their errors
    checks: dict[str, float]  # the method's own: pareto_k; r_hat, bulk_ess, tail_ess and divergences; grid_error
    attempts: tuple[Attempt, ...]  # every method tried, in order
    points: WeightedPoints = field(repr=False)

    @property
    def names(self) -> tuple[str, ...]:
        return self.problem.names

    @property
    def evaluations(self) -> int:
        return sum(attempt.evaluations for attempt in self.attempts)

    @property
    def reason(self) -> str:
        """Which methods ran, and why."""
        return "; ".join(
            f"{method} failed, because {failure}" if failure else f"{method} passed its checks"
            for method, _, failure in self.attempts
        )

    def quantile(self, q: Any) -> Tensor:
        """Levels of any shape (...) to each parameter's quantiles (..., p)."""
        levels = torch.as_tensor(q, dtype=torch.float64, device=self.mean.device)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ArgumentError(f"Quantile levels lie between 0 and 1, unlike {levels.tolist()}.")
        return self.points.quantile(levels.flatten()).reshape(*levels.shape, len(self.mean))

    def sample(self, k: int, seed: int = 0) -> Tensor:
        """(k, p) equally weighted draws. They are picked from the computed points, so a large k repeats some."""
        require_count("k", k, 1)
        generator = new_generator(seed)
        offset = float(torch.rand((), generator=generator, dtype=torch.float64, device="cpu"))
        weights = self.points.weights[0]
        # Shuffled first, because a regular comb could line up with a grid's rows or with Sobol streams.
        order = torch.randperm(len(weights), generator=generator, device="cpu").to(weights.device)
        rows = order[resample(weights[order], k, 1 - offset)]
        return self.points.points[rows[torch.randperm(k, generator=generator, device="cpu").to(weights.device)]]


@autograd_available()
def posterior(problem: Any, method: Method | None = None, seed: int = 0, progress: bool = True) -> Posterior:
    """The posterior of a model's or a `Problem`'s hyperparameters.

    Args:
        method: `Importance`, `Grid`, `NUTS`, `HMC` or `BatchedHMC`. By default the first three are tried from the
            cheapest on, each starting from what the one before has learned, until one passes its checks.
    """
    generator = new_generator(seed)
    problem = as_problem(problem)
    require_method(method, len(problem.names))
    methods = [method] if method else _cheapest_first(len(problem.names))
    attempts: list[Attempt] = []
    runs: list[Run] = []
    for method in methods:
        target = PosteriorTarget(problem)
        run = method.run(target, generator, runs[-1].sketch if runs else None, progress)
        singular = _singular_part(target, run)
        attempts.append(Attempt(type(method).__name__, target.evaluations, singular or run.failure))
        runs.append(run)
        if singular or run.failure is None:  # no other method could factorise those matrices either
            break
    attempt = attempts[-1]
    if attempt.failure:  # the least bad
        attempt, run = min(zip(attempts, runs, strict=True), key=lambda pair: pair[1].points.largest_error)
    points = run.points
    mean, mcse = points.estimate(points.means)
    return Posterior(
        problem,
        mean,
        points.covariances[0],
        mcse,
        points.effective_sizes,
        *points.estimate(points.log_totals),
        method=attempt.method,
        converged=attempt.failure is None,
        checks=run.checks,
        attempts=tuple(attempts),
        points=points,
    )


def require_method(method: object, dimension: int) -> None:
    if isinstance(method, Method):
        method.require_dimension(dimension)
    elif method is not None:
        raise ArgumentError(f"method= takes an object such as torchbvm.NUTS() or torchbvm.Grid(), not {method!r}.")


def _cheapest_first(dimension: int) -> list[Method]:
    # Short rounds and trajectories, so that a posterior that NUTS cannot manage either is given up on soon.
    last_resort = NUTS(draws=40, chains=16, ess=_LEAST_ESS, target_accept=0.85, max_depth=5)
    importance = Importance(min_ess=_LEAST_ESS)
    if dimension == 1:
        return [Grid(max_nodes=20_000), importance, last_resort]
    if dimension <= MAX_DIMENSION:
        return [Importance(max_evaluations=30_000), Grid(), last_resort]
    return [importance, last_resort]


def _singular_part(target: PosteriorTarget, run: Run) -> str | None:
    """A failed factorisation counts as zero density, which is harmless only away from the posterior's bulk."""
    if not len(target.failures):
        return None
    points, limit = run.points, scipy.special.chdtri(target.dimension, 0.001)
    failed, usable = (
        int((~(points.standardised(points=theta).square().sum(-1) > limit)).sum())
        for theta in (target.failures, points.points)
    )
    if failed <= _SINGULAR_SHARE * usable:
        return None
    return "the covariance matrix is numerically singular in part of the posterior"
