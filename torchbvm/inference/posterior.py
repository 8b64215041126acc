"""The posterior of the hyperparameters."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, needing, require_count
from torchbvm.inference.cascade import Attempt, posteriors, require_method
from torchbvm.inference.edges import for_prediction
from torchbvm.inference.stand_in import stand_ins, with_error
from torchbvm.inference.warm_start import Start
from torchbvm.model.batched import batched_model
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.compression import CANDIDATES, representatives
from torchbvm.numerics.conversion import as_numbers
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.isolation import autograd_available, new_generator
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.stacks import mapped
from torchbvm.numerics.weighted import WeightedPoints, resample
from torchbvm.samplers.contract import Method
from torchbvm.samplers.importance import Importance
from torchbvm.text import listed

COMPONENTS, _MOST_COMPONENTS = 32, 10_000
_ON_A_STAND_IN = Importance(max_evaluations=10_000, min_ess=400)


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
    adjusted: bool = False  # by `sandwich_posterior`; it then has no evidence
    chains: int | None = None  # if the points are the draws of so many Markov chains, one chain after another

    def on(self, problem: Problem, points: WeightedPoints) -> "Posterior":
        """With its points moved, for this problem."""
        whole = len(points.points) == len(self.points.points)
        return replace(self, problem=problem, chains=self.chains if whole else None, **_summaries(points))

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
        levels = as_numbers(q, "q", self.mean.device)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ArgumentError(f"Quantile levels lie between 0 and 1, unlike {levels.tolist()}.")
        return self.points.quantile(levels.flatten()).reshape(*levels.shape, len(self.mean))

    def sample(self, k: int, seed: int = 0) -> Tensor:
        """(k, p) equally weighted draws. They are picked from the computed points, so a large k repeats some."""
        require_count("k", k, 1)
        require_room(k * (len(self.mean) + 4), self.mean.device, f"{k:,} draws")
        generator = new_generator(seed)
        offset = float(torch.rand((), generator=generator, dtype=torch.float64, device="cpu"))
        weights = self.points.weights[0]
        # Shuffled first, because a regular comb could line up with a grid's rows or with Sobol streams.
        order = torch.randperm(len(weights), generator=generator, device="cpu").to(weights.device)
        rows = order[resample(weights[order], k, 1 - offset)]
        return self.points.points[rows[torch.randperm(k, generator=generator, device="cpu").to(weights.device)]]

    def to_arviz(self, natural: bool = True, seed: int = 0) -> Any:
        """ArviZ's container, with a variable for each parameter tensor. Weighted points are resampled.

        Args:
            natural: whether values are as GPyTorch shows them, or in the problem's coordinates.
        """
        from torchbvm.interop.to_arviz import to_arviz

        return to_arviz(self, natural, seed)

    def to_botorch(self, components: int = COMPONENTS, strict: bool = True) -> Any:
        """A BoTorch model that averages over the hyperparameters. The arguments are those of `predict`."""
        self.problem.require_exact()
        with needing("botorch", "BoTorch"):
            from torchbvm.interop.botorch_model import to_botorch

        return to_botorch(self, components, strict)

    def to_model(self, components: int = COMPONENTS, strict: bool = True) -> Any:
        """A copy of the user's model, with a first batch axis of equally likely hyperparameters."""
        self.problem.require_exact()
        return batched_model(self.problem, self.components(components, strict))

    @autograd_available()
    def components(self, count: int = COMPONENTS, strict: bool = True, seed: int = 0) -> Tensor:
        """(count, p) equally likely natural values that together stand for it in predictions.

        REML's coefficients are among them. A default prior fades where a term of the kernel would vanish.
        """
        require_count("components", count, 1, _MOST_COMPONENTS)
        if strict and not self.converged:
            raise ArgumentError(
                f"This posterior failed its checks, so predictions from it may mislead: {self.reason}. Give its "
                "parameters priors or allow more draws; or pass strict=False to use it as it is."
            )
        faded = replace(self, points=for_prediction(self.problem, self.points))
        theta, contrasts = faded.sample(max(count, CANDIDATES), seed), self.problem.contrasts
        sizes = [theta.shape[1], len(contrasts.names) if contrasts else 0]
        normal = torch.special.ndtri(fixed_points(len(theta), 1 + sizes[1], theta.device)[:, 1:])
        draws = torch.cat([theta, normal], 1)
        draws = draws if count >= CANDIDATES else draws[representatives(draws, count)]
        return self.problem.completed(*draws.split(sizes, 1))


@autograd_available()
def posterior(
    problem: Any, method: Method | None = None, seed: int = 0, progress: bool = True, start: Posterior | None = None
) -> Posterior:
    """The posterior of a model's or a `Problem`'s hyperparameters.

    Args:
        method: `Importance`, `Grid`, `NUTS`, `HMC` or `BatchedHMC`. By default the first three are tried from the
            cheapest on, each starting from what the one before has learned, until one passes its checks.
        start: the posterior of the same parameters given similar data. It saves time, and does not affect the answer.
    """
    generator = new_generator(seed)
    problem = as_problem(problem)
    require_method(method, len(problem.names))
    begun = None if start is None else _start(start, problem)
    tried: tuple[Attempt, ...] = ()
    for stand_in in () if method else stand_ins(problem):
        result = _computed(stand_in.problem, _ON_A_STAND_IN, generator, progress, begun)
        (attempt,) = result.attempts
        error, failure = (math.nan, attempt.failure) if attempt.failure else stand_in.judged(result.points)
        tried += (
            Attempt(f"{attempt.method} on {stand_in.blocks:,} of the conditionals", attempt.evaluations, failure),
        )
        if not failure:
            problem.memory["stand_in"], checks = stand_in.problem, result.checks | {"stand_in_error": error}
            return replace(result.on(problem, with_error(result.points, error)), attempts=tried, checks=checks)
    problem.memory.pop("stand_in", None)
    result = _computed(problem, method, generator, progress, begun)
    return replace(result, attempts=tried + result.attempts)


def _computed(
    problem: Problem, method: Method | None, generator: torch.Generator, progress: bool, start: Start | None
) -> Posterior:
    (trials,) = posteriors(problem, method, generator, progress, start)
    trial = trials[-1]
    if not trial.converged:  # the least bad
        trial = min(trials, key=lambda trial: float(trial.run.points.largest_error))
    chains = getattr(trial.method, "chains", None)
    points = trial.run.points[0] if chains else trial.run.points[0].without_empty_points()
    return Posterior(
        problem=problem,
        **_summaries(points),
        method=trial.attempts[0].method,
        converged=trial.converged,
        checks=trial.run.outcomes[0].checks,
        attempts=tuple(each.attempts[0] for each in trials),
        chains=chains,
    )


def _start(earlier: Posterior, problem: Problem) -> Start:
    if not isinstance(earlier, Posterior) or earlier.names != problem.names:
        raise ArgumentError(f"start= takes a Posterior of the same parameters: {listed(problem.names)}.")
    natural = earlier.problem.to_natural(earlier.points.points)
    return Start(*mapped(lambda tensor: tensor.to(problem.device), (natural, earlier.points)), bool(earlier.chains))


def posterior_in(given: Any) -> Posterior | None:
    """Itself, or the one that a result such as a `Report` holds."""
    found = None if isinstance(given, torch.nn.Module) else getattr(given, "posterior", given)
    return found if isinstance(found, Posterior) else None


def problem_of(given: Any) -> Problem:
    """As `as_problem`, for a question that needs a plain posterior."""
    if (found := posterior_in(given)) and found.adjusted:
        raise ArgumentError("This posterior is already adjusted by a sandwich. Pass the plain one, and any truth=.")
    return as_problem(found or given)


def given_or_computed(problem: Problem, given: Any, method: Method | None, seed: int, progress: bool) -> Posterior:
    """The posterior in what the user has ``given``, and otherwise the problem's."""
    if (found := posterior_in(given)) is None:
        return posterior(problem, method, seed, progress)
    if method is not None:
        raise ArgumentError("This posterior is already computed. Leave out method=, or pass the model instead.")
    return found


def _summaries(points: WeightedPoints) -> dict[str, Any]:
    (mean, mcse), (log_evidence, error) = points.estimate(points.means), points.estimate(points.log_totals)
    moments = {"mean": mean, "covariance": points.covariances[0], "mcse": mcse, "ess": points.effective_sizes}
    return {**moments, "log_evidence": log_evidence, "log_evidence_error": error, "points": points}
