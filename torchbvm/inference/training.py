"""Standard errors at a model's current values, cheap enough to log while it trains.

Recording a model and scaling its priors pay only over many evaluations, so there is usually no `Problem` here.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.inference.determined import Determined
from torchbvm.inference.information import INVISIBLE
from torchbvm.model.live import LiveModel
from torchbvm.model.parameters import Parameters
from torchbvm.model.problem import Problem, as_names
from torchbvm.numerics.gaussian import Gaussian, Moments, times_slope, trace_products
from torchbvm.numerics.isolation import autograd_available, borrowed_generator
from torchbvm.numerics.likelihood import derivatives, pull_back
from torchbvm.numerics.sobol import fixed_points

_ON_BOUND = 0.1  # standard errors
_NUDGE = 1e-7


@autograd_available()
def standard_errors(model: Any, fixed: Iterable[str] = ()) -> dict[str, float]:
    """A flat dictionary to log, from the expected information at the model's current values. Nothing is fitted.

    Args:
        fixed: names of elements, tensors or modules, such as a network, to take as known.

    Returns:
        ``"value/<name>"`` and ``"standard_error/<name>"`` in natural units; the error is inf for a parameter that the
        data do not determine, or that presses on a bound. ``"distance_to_maximum"`` is the length of a Newton step
        on the likelihood, in standard errors: until it is well below 1, the values are no estimates.
    """
    if isinstance(model, Problem):
        raise ArgumentError("A Problem holds a copy of the model, which does not train. Pass the model, and fixed=.")
    fixed = list(as_names(fixed))
    live = LiveModel(model, fixed, None)
    parameters, natural = live.parameters, live.parameters.current
    moves = natural.where(parameters.positive & (natural > 0), natural.abs().clamp_min(1))  # large but not wild
    with borrowed_generator(0, live.device):  # in case the model is random
        found = _if_differentiable(live, moves)
    if found is None:  # a Problem finds another way to differentiate the model, or says why there is none
        function = Problem(model, fixed=fixed).natural_likelihood.moments
        found = _linearised(lambda point: function(point[None]), natural)
    moments, slopes = found
    columns = live.observations.columns[None]
    score, fisher = _score_and_fisher(Gaussian(moments, columns, columns.shape[-1], overwrite=True), slopes)
    # The targets' units are arbitrary, so a move of 1 says nothing about a parameter of the mean.
    effect = fisher.diagonal() * moves.square().masked_fill(slopes.mean.flatten(1).any(1), math.inf)
    errors, distance = _errors_and_distance(parameters, score, fisher, inert=~(effect >= INVISIBLE))
    logged = {"distance_to_maximum": float(distance)}
    for name, value, error in zip(parameters.names, natural.tolist(), errors.tolist(), strict=True):
        logged |= {f"value/{name}": value, f"standard_error/{name}": error}
    return logged


def _if_differentiable(live: LiveModel, moves: Tensor) -> tuple[Moments, Moments] | None:
    """The model `_linearised`, if that predicts what one small step does to it."""

    def function(natural: Tensor) -> Moments:
        mean, matrix, noise = live(natural)
        return Moments(mean[None], (matrix + noise.diag_embed())[None])

    natural = live.parameters.current
    step = _NUDGE * moves * (0.5 + fixed_points(1, len(moves), live.device)[0])
    try:
        moments, slopes = _linearised(function, natural)
        nudged = function(natural + step)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # an operation that autograd cannot differentiate twice
        return None
    for before, after, slope in zip(moments, nudged, slopes, strict=True):
        change = torch.tensordot(step, slope, 1)
        if not (after - before - change).abs().max() <= 1e-4 * change.abs().max() + 1e-13 * before.abs().max():
            return None
    return moments, slopes


def _linearised(function: Callable[[Tensor], Moments], natural: Tensor) -> tuple[Moments, Moments]:
    """The moments at natural values (p,), with a first axis of 1, and their derivatives, with one of p.

    A gradient is linear in the cotangents, so differentiating it in them gives the derivative in one parameter.
    """
    natural = natural.clone().requires_grad_()
    moments = function(natural)
    cotangents = Moments(*(torch.zeros_like(part, requires_grad=True) for part in moments))
    gradient = pull_back(moments, cotangents, natural, create_graph=True)
    slopes = Moments(*(part.new_empty(len(natural), *part.shape[1:]) for part in moments))
    for index, element in enumerate(gradient):
        slopes.mean[index], slopes.covariance[index] = (part[0] for part in derivatives(element, cotangents))
    return Moments(*(part.detach() for part in moments)), slopes


def _score_and_fisher(gaussian: Gaussian, slopes: Moments) -> tuple[Tensor, Tensor]:
    """(p,) and (p, p), NaN where the covariance has no factor. It uses up the covariance's slopes."""
    score = sum(slope.flatten(1) @ part.flatten() for slope, part in zip(slopes, gaussian.sensitivities(), strict=True))
    for slope in slopes.covariance:
        slope.copy_(times_slope(gaussian.precision[0], slope))
    fisher = 0.5 * trace_products(slopes.covariance[None]) + gaussian.inner_products(slopes.mean[None, ..., None])
    failed = gaussian.log_density[0].isinf()
    return torch.where(failed, math.nan, score), torch.where(failed, math.nan, gaussian.replicates * fisher[0])


def _errors_and_distance(parameters: Parameters, score: Tensor, fisher: Tensor, inert: Tensor) -> tuple[Tensor, Tensor]:
    if not fisher.isfinite().all():
        return torch.full_like(score, math.inf), score.new_tensor(math.nan)
    room = torch.where(score > 0, parameters.upper - parameters.current, parameters.current - parameters.lower)
    pressing = room * fisher.diagonal().sqrt() < _ON_BOUND
    # A maximum on a bound has a score along it. But such a parameter may yet move, so the others' errors allow for it.
    everyone, movable = (Determined.of(fisher, held, inert) for held in (inert, pressing))
    errors = everyone.rest_infinite(everyone.inverse(fisher)).diagonal().sqrt().masked_fill(pressing, math.inf)
    return errors, (score @ movable.inverse(fisher) @ score).clamp_min(0).sqrt()
