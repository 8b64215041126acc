"""Evidence of the Vecchia likelihood's error: what twice the neighbours would change."""

from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.inference.information import Information, information
from torchbvm.model.problem import Problem
from torchbvm.numerics.conditionals import Conditionals
from torchbvm.numerics.isolation import autograd_available


@autograd_available()
def neighbor_shift(problem: Problem) -> Tensor:
    """(p,): how far each estimate moves, in standard errors, if the neighbours are doubled. NaN if it has none."""
    if not (isinstance(problem, Problem) and problem.approximation):
        raise ArgumentError("This measures an approximation. Pass Problem(model, likelihood=torchbvm.Vecchia()).")
    return shift_from(information(problem))


def shift_from(fit: Information) -> Tensor:
    """By one Newton step. The larger blocks are made and dropped a piece at a time."""
    problem, gradient = fit.problem, torch.zeros_like(fit.theta)
    approximation, likelihood = (
        problem.approximation,
        problem.natural_likelihood.composed(problem.coordinates.to_natural),
    )
    assert approximation and isinstance(likelihood, Conditionals)
    for piece in approximation.pieces(approximation.blocks(min(2 * approximation.neighbors, problem.observations - 1))):
        value, part = replace(likelihood, pieces=(piece,)).value_and_gradient(fit.theta[None])
        gradient += part[0].where(value.isfinite(), torch.nan)
    known = fit.standard_error.isfinite()
    return (fit.covariance.nan_to_num(0.0, 0.0) @ gradient / fit.standard_error).where(known, torch.nan)
