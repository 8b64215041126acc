"""Quadrature rules: the weights that minimise the worst-case error, and that error for any weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.conditioning import EPSILON, Conditioning
from torchbvm.numerics.isolation import autograd_available
from torchbvm.quadrature.embedding import Embedding, embedded, standard_error
from torchbvm.quadrature.measures import Measure, require_measure
from torchbvm.quadrature.points import as_nodes, as_values, informative


class Rule(NamedTuple):
    """The best rule under a kernel, applied to some values."""

    weights: Tensor  # (..., n)
    estimate: Tensor  # (...)
    variance: Tensor  # (...): the squared worst-case error, and at least the floor
    floor: Tensor  # (...): what rounding hides
    streams: Tensor  # (..., R): the estimate, from each estimate of the kernel means
    squared_norm: Tensor  # (...), of the interpolant

    @staticmethod
    def of(given: Conditioning, embedding: Embedding, values: Tensor, unknown_mean: bool = False) -> "Rule":
        """With an ``unknown_mean``, a constant under a flat prior, the weights sum to one."""
        # The paired means have best weights of their own, whose error is free of those points' noise.
        columns = torch.stack([embedding.means, embedding.paired_means, torch.ones_like(embedding.means)], -1)
        both, for_constant = given.weights(columns).split(2, -1)
        level = embedding.means.new_zeros(*embedding.means.shape[:-1], 1)
        if unknown_mean:
            averaging = for_constant / for_constant.sum(-2, keepdim=True)
            level = values @ averaging
            both = both + averaging * (1 - both.sum(-2, keepdim=True))
        weights, paired = both.unbind(-1)
        whitened = given.whitened((values - level).unsqueeze(-1))
        coefficients = torch.linalg.solve_triangular(given.factor.mT, whitened, upper=True)
        quadratic = (paired.unsqueeze(-2) @ given.factor).square().sum((-2, -1))
        variance, floor = _squared_error(embedding, paired, quadratic, given.factor.norm(dim=-1))
        streams = level + (embedding.streams @ coefficients).squeeze(-1)
        return Rule(weights, (weights * values).sum(-1), variance, floor, streams, whitened.square().sum((-2, -1)))

    @property
    def numerical_error(self) -> Tensor:
        return standard_error(self.streams)


@autograd_available()
def optimal_weights(kernel: Any, measure: Measure, nodes: Any) -> Tensor:
    """(n,): those of Bayesian quadrature. A repeated node, or one where the kernel vanishes, gets none."""
    nodes = as_nodes(nodes, require_measure(measure).dimension)
    return _optimal(private := PrivateKernel(kernel, nodes), nodes, embedded(private, measure, nodes).means)


@autograd_available()
def worst_case_error(kernel: Any, measure: Measure, nodes: Any, weights: Any = None) -> Tensor:
    """The largest error of a rule over the functions of norm 1 in the kernel's space. By default the best rule's.

    Rounding hides errors below about 1e-7, and the result is never less than it hides.
    """
    nodes = as_nodes(nodes, require_measure(measure).dimension)
    private = PrivateKernel(kernel, nodes)
    found = embedded(private, measure, nodes)
    weights = (
        _optimal(private, nodes, found.paired_means)
        if weights is None
        else as_values(weights, "The weights", len(nodes), nodes.device)
    )
    gram = private(nodes, nodes)
    return _squared_error(found, weights, weights @ gram @ weights, gram.diagonal().sqrt())[0].sqrt()


def _optimal(kernel: PrivateKernel, nodes: Tensor, means: Tensor) -> Tensor:
    rows = informative(nodes, variances=kernel.diagonal(nodes))
    weights = Conditioning.of(kernel(nodes[rows], nodes[rows])).weights(means[rows, None])[:, 0]
    return torch.zeros_like(nodes[:, 0]).index_copy(0, rows, weights)


def _squared_error(
    embedding: Embedding, weights: Tensor, quadratic: Tensor, deviations: Tensor
) -> tuple[Tensor, Tensor]:
    """It, and its floor. ``quadratic`` is w'Kw, and ``deviations`` (..., n) are the roots of K's diagonal."""
    floor = 4 * EPSILON * (embedding.total.abs().sqrt() + (weights.abs() * deviations).sum(-1)).square()
    return (embedding.total - 2 * (weights * embedding.paired_means).sum(-1) + quadratic).maximum(floor), floor
