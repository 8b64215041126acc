"""Do the data look like draws from the fitted model? Their residuals, beside those of simulated data sets.

Fitting absorbs part of any misfit. In place of refitting each simulated data set, what the likelihood's gradient
explains is regressed out of every statistic, as in Neyman's C(alpha) test.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.errors import require_count
from torchbvm.inference.mle import estimates
from torchbvm.model.layout import as_targets, positions, present
from torchbvm.model.problem import Problem, as_problem
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.differences import derivative
from torchbvm.numerics.gaussian import Gaussian
from torchbvm.numerics.isolation import autograd_available, new_generator
from torchbvm.numerics.stacks import select
from torchbvm.text import paragraph, table

LEVEL = 0.01  # the chance that a right model fails
FAULTS = {
    "tails": "some residuals are too large for a normal distribution",
    "spread": "the residuals are larger in some regions than in others",
    "smoothness": "the data are rougher or smoother than the model says",
}

_PASSED = "No misfit was found. That is no proof of the model: few data pass almost any check."
_SIMULATED = 499
_PIECE_ENTRIES = 2_000_000  # of simulated targets at a time


class Misfit(NamedTuple):
    """For D data sets. NaN where the covariance has no factor."""

    p_value: Tensor  # (D,), of the worst statistic, allowing for there being several
    p_values: Tensor  # (D, 3), one for each of `FAULTS`
    residuals: Tensor  # (D, b, n, k)


@dataclass(frozen=True, repr=False)
class ModelCheck:
    """A pass is no proof of the model, and says nothing about V0²."""

    p_value: Tensor  # over all the statistics
    p_values: dict[str, Tensor]  # for each of "tails", "spread" and "smoothness" alone
    residuals: Tensor  # shaped like the targets: each one's leave-one-out error, in standard deviations

    @staticmethod
    def of(problem: Problem, found: Misfit) -> "ModelCheck":
        """From one data set's, without their axis."""
        return ModelCheck(
            found.p_value, dict(zip(FAULTS, found.p_values, strict=True)), as_targets(problem, found.residuals)
        )

    @property
    def failed(self) -> bool:
        return bool(self.p_value <= LEVEL)

    def __repr__(self) -> str:
        rows = [[name, f"{value:.3f}"] for name, value in {**self.p_values, "all together": self.p_value}.items()]
        words = f"The model fails: {worst_fault(torch.stack(list(self.p_values.values())))}."
        return f"{table([['residuals', 'p-value'], *rows])}\n\n{paragraph(words if self.failed else _PASSED)}"


@autograd_available()
def check(problem: Any, seed: int = 0) -> ModelCheck:
    """Tests a model or a `Problem`, at its MLE, against its own data."""
    require_count("seed", seed, 0)
    problem = as_problem(problem)
    return ModelCheck.of(problem, select(checked(problem, estimates(problem).summits.natural, seed), 0))


def worst_fault(p_values: Tensor) -> str:
    """(3,) to words."""
    return ", and ".join(
        words for words, value in zip(FAULTS.values(), p_values, strict=True) if value <= p_values.min()
    )


def checked(problem: Problem, natural: Tensor, seed: int) -> Misfit:
    """At each data set's estimate (D, p)."""
    problem = problem.exact_part
    likelihood = problem.natural_likelihood
    blocks, size, copies = likelihood.columns.shape[1:]
    at_once = min(_SIMULATED, max(1, _PIECE_ENTRIES // (blocks * size * copies)))

    @torch.no_grad()
    def chunk(natural: Tensor, data: Tensor) -> Misfit:
        residuals, generator = _Residuals(problem, natural, data), new_generator(seed)
        parts = [residuals.statistics(residuals.gaussian.weights[..., None])]
        for done in range(0, _SIMULATED, at_once):
            shape = (blocks, size, copies * min(at_once, _SIMULATED - done))
            normal = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(natural)
            weights = torch.linalg.solve_triangular(residuals.gaussian.factor.mT, normal, upper=True)
            parts.append(residuals.statistics(weights.unflatten(-1, (copies, -1))))
        statistics, scores = (torch.cat(columns, 1) for columns in zip(*parts, strict=True))
        z = _unexplained(statistics, scores)
        z = torch.cat([z[..., :2], z[..., 2:].abs().amax(-1, keepdim=True)], -1)
        usable = residuals.gaussian.log_density.isfinite()[:, None]
        p_values = (z >= z[:, :1]).double().mean(1).where(usable, math.nan)
        p_value = (z.amax(-1) >= z[:, :1].amax(-1)).double().mean(1).where(usable[:, 0], math.nan)
        return Misfit(p_value, p_values, residuals.gaussian.weights * residuals.units)

    entries = blocks * size * ((natural.shape[1] + 6) * size // 4 + copies * at_once)
    return in_chunks(chunk, natural, likelihood.data_sets, entries=entries)


class _Residuals:
    """The model at B estimates, ready to judge weights C⁻¹(y - m) of S data sets each: (B, b, n, k, S)."""

    def __init__(self, problem: Problem, natural: Tensor, data: Tensor) -> None:
        likelihood = problem.natural_likelihood
        moments = likelihood.moments(natural, data)
        self.gaussian = Gaussian(moments, likelihood.columns[data], likelihood.replicates)
        self._present = present(problem)[..., None]
        self.units = self.gaussian.precision.diagonal(0, -2, -1).rsqrt()[..., None] * self._present
        moves = problem.scales.moves(natural)
        self._derivatives = [derivative(likelihood.moments, natural, moves, [i], data) for i in range(natural.shape[1])]

        # The model's own correlations say which observations are neighbours, whatever its inputs look like.
        spread = moments.covariance.diagonal(0, -2, -1).rsqrt()
        closeness = (moments.covariance * spread[..., None] * spread[..., None, :]).abs()
        closeness.diagonal(0, -2, -1).zero_()
        self._neighbours = closeness = closeness / closeness.amax((-2, -1), keepdim=True).clamp_min(1e-300)
        # For an RBF kernel these are two Matérn 1/2 kernels, and itself with a quarter of the lengthscale.
        squares = -closeness.clamp_min(1e-300).log()
        distance = squares.sqrt()
        self._finer = [(-exponent.clamp_max(40)).exp() for exponent in (distance, 3 * distance, 16 * squares)]
        self._finer.append(_by_inputs(positions(problem, data)))  # since a linear kernel correlates everything alike

    def statistics(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The statistics (B, S, 6), and the likelihood's gradient (B, S, p) up to constants."""

        def total(values: Tensor) -> Tensor:
            return values.sum((1, 2, 3))

        def form(matrix: Tensor, vectors: Tensor) -> Tensor:
            return total((matrix @ vectors.flatten(3)).view_as(vectors).mul_(vectors))

        present = self._present[..., None]
        weights, count = weights * present, present.sum() * weights.shape[3]
        squares = (weights * self.units[..., None]).square()
        variance = total(squares) / count
        tails = -variance.square() / total(squares.square())  # the kurtosis itself is too skewed to vie with the rest
        sizes = squares.sqrt()
        spread = form(self._neighbours, (sizes - (total(sizes) / count)[:, None, None, None]) * present) / variance
        plain = total(weights.square())  # gives each finer kernel its diagonal
        finer = [form(matrix, weights) + plain for matrix in self._finer]
        scores = [
            0.5 * form(covariance, weights) + total(mean[..., None, None] * weights)
            for mean, covariance in self._derivatives
        ]
        return torch.stack([tails, spread, *finer], -1), torch.stack(scores, -1)


def _by_inputs(positions: Tensor) -> Tensor:
    """(B, b, n, d) to (B, b, n, n): a Matérn 1/2 kernel that reaches a few neighbours, without its diagonal."""
    scaled = (positions / positions.std(-2, correction=0, keepdim=True)).nan_to_num(0.0, 0.0, 0.0)
    distances = torch.cdist(scaled, scaled, compute_mode="donot_use_mm_for_euclid_dist")
    spacing = distances.where(distances > 0, math.inf).amin(-1).median(-1).values[..., None, None]
    closeness = (distances / (-4 * spacing)).clamp_min_(-40).exp_()
    closeness.diagonal(0, -2, -1).zero_()
    return closeness


def _unexplained(statistics: Tensor, scores: Tensor) -> Tensor:
    """(B, 1 + S, q): the statistics less their regression on the scores (B, 1 + S, p), in standard deviations.

    The first row is the real data's, and has no part in the fit.
    """

    def standardised(values: Tensor) -> Tensor:
        spread, mean = torch.std_mean(values[:, 1:], 1, keepdim=True)
        return ((values - mean) / spread).where(spread > 1e-9 * mean.abs(), 0.0).nan_to_num(0.0, 0.0, 0.0)

    statistics, scores = standardised(statistics), standardised(scores)[..., : _SIMULATED // 4]
    # The ridge leaves out what flat directions repeat.
    gram = scores[:, 1:].mT @ scores[:, 1:] + (1e-4 * _SIMULATED * torch.ones_like(scores[:, 0])).diag_embed()
    solved = torch.linalg.solve_ex(gram, scores.mT).result.mT
    left = statistics - solved @ (scores[:, 1:].mT @ statistics[:, 1:])
    leverage = (solved * scores).sum(-1, keepdim=True)
    left = left / torch.cat([1 + leverage[:, :1], 1 - leverage[:, 1:]], 1).sqrt()
    # What the scores explain entirely leaves only the errors of the regression.
    return left / left[:, 1:].std(1, keepdim=True).clamp_min(0.05)
