"""Intervals for a function of the parameters, by the delta method and from the posterior."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_level
from torchbvm.inference.edges import credible_interval
from torchbvm.inference.information import information
from torchbvm.inference.posterior import given_or_computed, problem_of
from torchbvm.inference.sandwich import adjusted, regular_sandwich
from torchbvm.model.problem import Problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.samplers.contract import Method
from torchbvm.text import interval, rounded, table

type Quantity = Callable[[Mapping[str, Tensor]], Tensor | float]


@dataclass(frozen=True, repr=False)
class Derived:
    """Scalars, and intervals (2,). Whatever comes from a posterior that failed its checks is NaN."""

    level: float
    estimate: Tensor  # at the MLE
    standard_error: Tensor  # by the delta method; infinite if it rests on a parameter that has none
    wald_interval: Tensor  # in "log" coordinates, symmetric in the logarithm if it and its parameters are positive
    posterior_mean: Tensor
    mcse: Tensor
    posterior_interval: Tensor  # with equal tails, or wider; see `credible_interval`
    wald_mass: Tensor  # the posterior probability of the Wald interval

    def __repr__(self) -> str:
        error, level = float(self.standard_error), f"{100 * self.level:g}%"
        cells = [rounded(float(self.estimate), error, 3), rounded(error, 0.0) if error < math.inf else "-"]
        cells += [interval(self.wald_interval.tolist()), interval(self.posterior_interval.tolist())]
        cells += [f"{self.wald_mass:.0%}" if self.wald_mass.isfinite() else "-"]
        return table([["estimate", "std. error", f"Wald {level}", f"posterior {level}", "mass in Wald"], cells])


@autograd_available()
def derived(
    problem: Any,
    function: Quantity,
    level: float = 0.95,
    truth: Any = None,
    method: Method | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Derived:
    """Intervals for a number computed from the parameters of a model, a `Problem` or a `Posterior`.

    Args:
        function: from a dictionary of one point's natural values, under the problem's `names`, to a number.
        truth: if given, both intervals are widened by its sandwich, as in `sandwich_posterior`.
    """
    require_level(level)
    problem, given = problem_of(problem), problem
    found, central = information(problem), None if truth is None else regular_sandwich(problem, truth)
    # Differences, because autograd would silently miss whatever passes through a Python number.
    # They are long enough for a function that works in float32.
    steps = 2e-3 * problem.moves(problem.to_natural(found.theta)).minimum(100 * found.standard_error)
    offsets = torch.cat([0 * steps[None], *(each * steps.diag() for each in (1, -1, 2, -2))])
    near = _values(function, problem, found.theta + offsets)
    above, below, far_above, far_below = near[1:].chunk(4)
    estimate, gradient = near[0], (8 * (above - below) - (far_above - far_below)) / (12 * steps)
    if not estimate.isfinite():
        raise ArgumentError(f"The function gives {estimate} at the estimate. It must give a finite number there.")
    used = gradient != 0
    covariance = (central.sandwich if central else found.covariance)[used][:, used]
    error = (gradient[used] @ covariance @ gradient[used]).sqrt().nan_to_num(math.inf, math.inf)
    error = error.where(found.standard_error[used].isfinite().all(), math.inf)

    result = given_or_computed(problem, given, method, seed, progress)
    draws = (adjusted(result.points, central) if central else result.points).without_empty_points()
    points = replace(draws, points=_values(function, problem, draws.points)[:, None])
    if points.points.isnan().any():
        raise ArgumentError("The function gives NaN in part of the posterior. Make it defined wherever the prior is.")
    if not used.any() and (points.points != estimate).any():  # flat at the estimate, as a threshold is
        error = error + math.inf
    reach = scipy.special.ndtri((1 + level) / 2) * error * error.new_tensor([-1.0, 1.0])
    positive = problem.live.parameters.positive[used].all() and estimate > 0 and (points.points >= 0).all()
    in_logs = problem.coordinates.base == "log" and positive
    ends = estimate * (reach / estimate).exp() if in_logs and error.isfinite() else estimate + reach
    mass = points.probability_between(*ends[:, None]).value[0].where(error.isfinite(), math.nan)
    central_interval = credible_interval(problem, draws[None], level, points.points[None])[0, :, 0]
    from_posterior = (*(part[0] for part in points.estimate(points.means)), central_interval, mass)
    return Derived(
        level, estimate, error, ends, *(part * (1 if result.converged else math.nan) for part in from_posterior)
    )


class _Named(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ArgumentError(f"The function asks for {name!r}. The free parameters are: {', '.join(self)}.")


def _values(function: Quantity, problem: Problem, theta: Tensor) -> Tensor:
    """(N, p) to (N,)."""

    def one(natural: Tensor) -> Tensor:
        value = function(_Named(zip(problem.names, natural.unbind(), strict=True)))
        try:
            return torch.as_tensor(value, dtype=natural.dtype, device=natural.device).detach().view(())
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentError(f"The function must give one number for each point, not {value!r:.80}.") from error

    if not callable(function):
        raise ArgumentError(
            'Give a function of the parameters, such as lambda values: values["likelihood.noise"] ** 0.5.'
        )
    natural = problem.to_natural(theta)
    try:
        return torch.vmap(one)(natural)
    except RuntimeError:  # it reads a value, as an "if" or the math module does
        return torch.stack([one(point) for point in natural])
