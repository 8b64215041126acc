"""The methods that a posterior goes through, from the cheapest on, until one passes its own checks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import scipy
import torch

from torchbvm.errors import ArgumentError
from torchbvm.inference.target import PosteriorTarget
from torchbvm.inference.warm_start import Start, warm_sketch
from torchbvm.model.problem import Problem
from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.contract import Job, Method, Run
from torchbvm.samplers.grid import MAX_DIMENSION, Grid
from torchbvm.samplers.hamiltonian import NUTS
from torchbvm.samplers.importance import Importance

_SINGULAR, _SINGULAR_SHARE = "the covariance matrix is numerically singular in part of the posterior", 0.01
_LEAST_ESS = 400  # for a hard posterior: it gives a mean to a twentieth of its standard deviation


class Attempt(NamedTuple):
    method: str
    evaluations: int  # of the likelihood, with or without its gradient
    failure: str | None


class Trial(NamedTuple):
    """One method on some data sets, all of which it served, or on one that it failed."""

    method: Method
    run: Run
    attempts: list[Attempt]

    @property
    def converged(self) -> bool:
        return self.attempts[0].failure is None


def posteriors(
    problem: Problem, method: Method | None, generator: torch.Generator, progress: bool, start: Start | None = None
) -> Iterator[tuple[Trial, ...]]:
    """The problem's data sets in groups, each with the methods that it went through. One that fails goes on alone."""
    target = PosteriorTarget(problem)

    def cascade(job: Job, methods: Sequence[Method], earlier: tuple[Trial, ...]) -> Iterator[tuple[Trial, ...]]:
        runs, name = methods[0].run(job), type(methods[0]).__name__
        for run in list(runs) if progress else runs:  # or its bar would stay while the next method runs
            attempts = [
                Attempt(name, count, _SINGULAR if failures and _in_bulk(failures, run.points[row]) else outcome.failure)
                for row, ((count, failures), outcome) in enumerate(
                    zip(target.tallies(run.data), run.outcomes, strict=True)
                )
            ]
            if passed := [row for row, attempt in enumerate(attempts) if attempt.failure is None]:
                yield (*earlier, Trial(methods[0], run[passed], [attempts[row] for row in passed]))
            for row, attempt in enumerate(attempts):
                if attempt.failure is None:
                    continue
                alone = Trial(methods[0], run[[row]], [attempt])
                if len(methods) == 1 or attempt.failure == _SINGULAR:  # no other could factorise those matrices either
                    yield (*earlier, alone)
                else:
                    next_job = job._replace(data=alone.run.data, sketch=alone.run.sketch())
                    yield from cascade(next_job, methods[1:], (*earlier, alone))

    methods = [method] if method else _cheapest_first(len(problem.names))
    sketch = warm_sketch(target, start) if start and not isinstance(methods[0], Grid) else None
    return cascade(Job(target, problem.natural_likelihood.data_sets, generator, sketch, progress), methods, ())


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


def _in_bulk(failures: list[list[float]], points: WeightedPoints) -> bool:
    """A failed factorisation counts as zero density, which is harmless only away from the posterior's bulk."""
    limit = scipy.special.chdtri(points.points.shape[-1], 0.001)
    failed, usable = (
        int((~(points.standardised(points=theta).square().sum(-1) > limit)).sum())
        for theta in (points.points.new_tensor(failures), points.without_empty_points().points)
    )
    return failed > _SINGULAR_SHARE * usable
