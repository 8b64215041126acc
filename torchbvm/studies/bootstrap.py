"""The parametric bootstrap: how the estimate scatters over data sets drawn from the fitted model."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count, require_level
from torchbvm.inference.information import Information, information
from torchbvm.inference.mle import MLE, mle
from torchbvm.inference.posterior import Posterior, given_or_computed, problem_of
from torchbvm.inference.search import Search, likelihood_optima
from torchbvm.model.problem import Problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.studies.checkpoint import Checkpoint
from torchbvm.studies.data import simulated
from torchbvm.studies.refits import refits
from torchbvm.studies.runner import Runner
from torchbvm.text import listed, numbered, paragraph, rounded, table

_RESULTS = ("natural", "log_likelihood", "converged", "at_boundary", "diverging")
_CPU_CHUNK_ENTRIES = 10_000_000  # of covariance matrices: some seconds of work


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """R refits, in the problem's coordinates. Summaries use those that converged, on a boundary or not."""

    mle: MLE  # of the real data
    information: Information
    posterior: Posterior
    theta: Tensor  # (R, p)
    log_likelihood: Tensor  # (R,)
    converged: Tensor  # (R,) booleans
    at_boundary: Tensor  # (R, p) booleans, as in `MLE`
    diverging: Tensor  # (R, p)

    @property
    def names(self) -> tuple[str, ...]:
        return self.mle.names

    @property
    def bias(self) -> Tensor:
        """(p,): the average refit, less the estimate."""
        return self.theta[self.converged].mean(0) - self.mle.theta

    @property
    def covariance(self) -> Tensor:
        """(p, p)"""
        return torch.atleast_2d(self.theta[self.converged].T.cov())

    @property
    def standard_error(self) -> Tensor:
        """(p,)"""
        return self.covariance.diagonal().sqrt()

    def interval(self, level: float = 0.95, kind: str = "percentile") -> Tensor:
        """(2, p): the refits' central interval or, if ``kind`` is "basic", its reflection about the estimate."""
        require_level(level)
        if kind not in ("percentile", "basic"):
            raise ArgumentError(f'Unknown kind of interval {kind!r}. Choose "percentile" or "basic".')
        usable = self.theta.where(self.converged[:, None], torch.nan)
        ends = usable.nanquantile(usable.new_tensor([1 - level, 1 + level]) / 2, 0)
        return ends if kind == "percentile" else 2 * self.mle.theta - ends.flip(0)

    @property
    def notes(self) -> tuple[str, ...]:
        """Doubts about the result, in words."""
        return tuple(self._doubts())

    def _doubts(self) -> Iterator[str]:
        def counted(flags: Tensor) -> str:
            pairs = zip(self.names, flags.sum(0).tolist(), strict=True)
            return listed([f"{count} for {name}" for name, count in pairs if count])

        if failed := int((~self.converged).sum()):
            yield f"{failed} of the {len(self.theta)} refits reached no maximum, and are left out of the summaries."
        if self.diverging.any():
            yield (
                f"Some refits have no finite maximum ({counted(self.diverging)}). They are kept at the edge of the "
                "default box, which therefore shapes the standard deviation. Read the percentile interval instead."
            )
        if (on_edge := self.at_boundary & ~self.diverging).any():
            yield f"Some refits ended on a boundary ({counted(on_edge)}). They are kept in the summaries."
        if self.mle.at_boundary.any() or self.information.flat_directions or not self.mle.converged:
            yield (
                "The estimate from the real data is on a boundary, in a flat direction or short of a maximum. The "
                "bootstrap is not valid there: use diagnose, and quote the posterior."
            )
        if not self.posterior.converged:
            yield f"The posterior could not be computed reliably: {self.posterior.reason}."

    def __repr__(self) -> str:
        coordinates = self.mle.problem.coordinates
        posterior_variances = self.posterior.covariance.diagonal() * (1 if self.posterior.converged else torch.nan)
        variances = [self.covariance.diagonal(), self.information.expected_covariance.diagonal(), posterior_variances]
        ends = [coordinates.interval_to_natural(*self.interval(kind=kind)) for kind in ("percentile", "basic")]
        numbers = torch.cat([self.mle.natural[None], *ends, torch.stack(variances).sqrt()]).T.tolist()
        rows = [["parameter", "estimate", "percentile 95%", "basic 95%", "bootstrap sd", "D0⁻² sd", "posterior sd"]]
        for name, values in zip(self.names, numbers, strict=True):
            spread = (values[2] - values[1]) / 4
            estimate, *bounds = (rounded(value, spread, 3) for value in values[:5])
            intervals = ["[{}, {}]".format(*pair) for pair in (bounds[:2], bounds[2:])]
            rows.append(
                [name, estimate, *intervals, *(rounded(sd, 0.0) if sd < torch.inf else "-" for sd in values[5:])]
            )
        heading = paragraph(
            f"Parametric bootstrap of {len(self.theta):,} refits. Estimates and intervals are in natural units, and "
            f"standard deviations in {coordinates.name} coordinates."
        )
        return "\n\n".join([heading, table(rows), numbered(self.notes)]).rstrip()


@autograd_available()
def bootstrap(
    problem: Any,
    replicates: int = 1000,
    seed: int = 0,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Bootstrap:
    """Refits a model, a `Problem` or a `Posterior`'s problem to targets drawn at its MLE, on its own inputs.

    Args:
        executor: computes the chunks, which otherwise run here in turn.
        checkpoint: a folder that keeps each finished chunk. The same call resumes from it.
        chunk_size: the replicates in a chunk; by default some seconds' worth.
    """
    require_count("seed", seed, 0)
    problem, given = problem_of(problem), problem
    runner = Runner(replicates, [default_chunk_size(problem) if chunk_size is None else chunk_size], executor, progress)
    estimate = mle(problem)
    labels = {"kind": "bootstrap", "seed": seed, "replicates": replicates, "parameters": problem.names}
    kept = None if checkpoint is None else Checkpoint(checkpoint, labels, _fingerprint(estimate))
    curvature, compared = information(problem), given_or_computed(problem, given, None, seed, progress)
    job = functools.partial(_refitted, problem, estimate.natural, likelihood_optima(problem).x[0], seed)
    results = {name: value.to(problem.device) for name, value in runner.run("Bootstrap", job, kept).items()}
    return Bootstrap(estimate, curvature, compared, problem.from_natural(results.pop("natural")), **results)


@autograd_available()
def _refitted(problem: Problem, truth: Tensor, optima: Tensor, seed: int, indices: Sequence[int]) -> dict[str, Tensor]:
    found = refits(Search(problem, simulated(problem, truth, seed, indices)), optima)
    return {name: getattr(found, name) for name in _RESULTS}


def default_chunk_size(problem: Problem) -> int:
    """Enough that the shared factorisations and the slowest climbs are a small part of a chunk."""
    if problem.device.type != "cpu":
        return 4096
    return min(500, max(32, _CPU_CHUNK_ENTRIES // problem.natural_likelihood.entries))


def _fingerprint(estimate: MLE) -> dict[str, Tensor]:
    """The likelihood at a few fixed points stands for the model and its data."""
    problem = estimate.problem
    values = problem.natural_likelihood.value(problem.scales.near_typical(3))
    return {"model or data": torch.cat([values, estimate.log_likelihood[None]]), "bounds": problem.priors.search_box}
