"""Probability measures, and what they give in closed form."""

import abc
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.sobol import fixed_points, random_shifts, sobol_points
from torchbvm.quadrature.points import MAX_COLUMNS, as_points, as_tensor

STREAMS = 16


class Measure(abc.ABC):
    mean: Tensor  # (d,)
    covariance: Tensor  # (d, d)

    @property
    def dimension(self) -> int:
        return len(self.mean)

    def to(self, device: torch.device) -> Self:
        moved = object.__new__(type(self))
        vars(moved).update({name: value.to(device) for name, value in vars(self).items()})
        return moved

    @abc.abstractmethod
    def from_unit(self, unit: Tensor) -> Tensor:
        """Points (..., d) that have this distribution, from uniform ones in the unit cube."""

    @abc.abstractmethod
    def mapped(self, matrix: Tensor, offset: Tensor) -> "Measure | None":
        """That of x @ matrix + offset, if it is of the same kind."""

    def streams(self) -> Tensor:
        """(N, streams, d): independent sets of points that each stand for the measure."""
        return self.from_unit(
            sobol_points(random_shifts(new_generator(0), (STREAMS, self.dimension), self.mean.device), 2048)
        )

    def outskirts(self, count: int) -> Tensor:
        """(count, d) points that crowd towards the edges and the tails."""
        return self.from_unit((math.pi / 2 * fixed_points(count, self.dimension, self.mean.device)).sin().square())

    def whitening(self) -> Tensor:
        """(d, d): a matrix that gives the columns unit variance, and that `mapped` accepts."""
        spread = self.covariance.diagonal().sqrt()
        return spread.where(spread > 0, 1.0).reciprocal().diag()


class Smooth(Measure):
    """One with closed forms. RBF kernels have a ``lengthscale`` (..., d) over the root of a ``sharpness`` (J,)."""

    @abc.abstractmethod
    def marginal(self, columns: Sequence[int]) -> Self: ...

    @abc.abstractmethod
    def rbf_mean(self, x: Tensor, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        """(..., J, n), at points (n, d)."""

    @abc.abstractmethod
    def rbf_total(self, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        """(..., J): the double integral."""

    @abc.abstractmethod
    def mean_distance(self, x: Tensor) -> Tensor:
        """In one dimension: E abs(X - x), elementwise."""

    @abc.abstractmethod
    def mean_difference(self) -> Tensor:
        """In one dimension: E abs(X - X')."""


class Uniform(Smooth):
    """On the box between two corners (d,). It has mass 1, so an integral against it is an average."""

    def __init__(self, lower: Any, upper: Any) -> None:
        self.lower = torch.atleast_1d(as_tensor(lower, "lower"))
        _require_few_columns(self.lower)
        self.upper = torch.atleast_1d(as_tensor(upper, "upper", self.lower.device))
        if (
            self.lower.dim() > 1
            or self.lower.shape != self.upper.shape
            or not 0 < (self.lower < self.upper).sum() == len(self.lower)
        ):
            raise ArgumentError(f"A box needs two corners of one length with lower < upper, not {lower} and {upper}.")
        self.width = self.upper - self.lower
        self.mean, self.covariance = self.lower + self.width / 2, (self.width.square() / 12).diag()

    def from_unit(self, unit: Tensor) -> Tensor:
        return self.lower.lerp(self.upper, unit)

    def outskirts(self, count: int) -> Tensor:
        # Any closer, and a function that is singular on a face would swamp the fit with one value.
        return super().outskirts(count).clamp(self.lower + 1e-3 * self.width, self.upper - 1e-3 * self.width)

    def mapped(self, matrix: Tensor, offset: Tensor) -> "Uniform | None":
        if matrix.shape != self.covariance.shape or not (matrix != 0).equal(self.covariance != 0):
            return None
        return Uniform(*(torch.stack([self.lower, self.upper]) * matrix.diagonal() + offset).aminmax(dim=0))

    def marginal(self, columns: Sequence[int]) -> Self:
        return type(self)(self.lower[list(columns)], self.upper[list(columns)])

    def rbf_mean(self, x: Tensor, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        rate = self._rate(lengthscale, sharpness).unsqueeze(-2)
        mass = (rate * (self.upper - x)).erf() + (rate * (x - self.lower)).erf()
        return (math.sqrt(math.pi) / 2 * mass / (rate * self.width)).prod(-1)

    def rbf_total(self, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        q = self._rate(lengthscale, sharpness) * self.width
        return (math.sqrt(math.pi) * q.erf() / q + (-q.square()).expm1() / q.square()).prod(-1)

    def mean_distance(self, x: Tensor) -> Tensor:
        nearest = x.clamp(self.lower, self.upper)
        return (nearest - self.mean).square() / self.width + self.width / 4 + (x - nearest).abs()

    def mean_difference(self) -> Tensor:
        return self.width[0] / 3

    def _rate(self, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        return (sharpness[:, None] / 2).sqrt() / lengthscale.unsqueeze(-2)

    def __repr__(self) -> str:
        return f"Uniform({self.lower.tolist()}, {self.upper.tolist()})"


class Gaussian(Smooth):
    """With a ``mean`` (d,), and a ``covariance`` that is a matrix (d, d), or variances."""

    def __init__(self, mean: Any, covariance: Any) -> None:
        self.mean = torch.atleast_1d(as_tensor(mean, "mean"))
        _require_few_columns(self.mean)
        matrix, size = as_tensor(covariance, "covariance", self.mean.device), len(self.mean)
        self.covariance = matrix.expand(size).diag() if matrix.shape in ((), (size,)) else matrix
        if self.mean.dim() > 1 or not size or self.covariance.shape != (size, size):
            raise ArgumentError(
                f"The mean has the shape {tuple(self.mean.shape)}, and the covariance {tuple(matrix.shape)}. "
                "Give (d,) and (d, d)."
            )
        self.factor, failed = torch.linalg.cholesky_ex(self.covariance)
        if failed or (self.covariance - self.covariance.T).abs().max() > 1e-6 * self.covariance.abs().max():
            raise ArgumentError("The covariance must be symmetric and positive definite. Drop any constant input.")

    def from_unit(self, unit: Tensor) -> Tensor:
        return self.mean + torch.special.ndtri(unit.clamp(1e-10, 1 - 1e-10)) @ self.factor.T

    def mapped(self, matrix: Tensor, offset: Tensor) -> "Gaussian | None":
        root = matrix.T @ self.factor
        return (
            None
            if torch.linalg.cholesky_ex(root @ root.T).info
            else Gaussian(self.mean @ matrix + offset, root @ root.T)
        )

    def whitening(self) -> Tensor:
        return torch.linalg.inv(self.factor).T

    def marginal(self, columns: Sequence[int]) -> Self:
        return type(self)(self.mean[list(columns)], self.covariance[list(columns)][:, list(columns)])

    def rbf_mean(self, x: Tensor, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        variances, axes = self._principal(lengthscale)
        squares = (((x - self.mean) / lengthscale.unsqueeze(-2)) @ axes).square()
        widening = sharpness[:, None] * variances.unsqueeze(-2)
        return (
            -0.5 * (widening.log1p().sum(-1, keepdim=True) + sharpness[:, None] / (1 + widening) @ squares.mT)
        ).exp()

    def rbf_total(self, lengthscale: Tensor, sharpness: Tensor) -> Tensor:
        return (-0.5 * (2 * sharpness[:, None] * self._principal(lengthscale)[0].unsqueeze(-2)).log1p().sum(-1)).exp()

    def mean_distance(self, x: Tensor) -> Tensor:
        z = (x - self.mean) / self.factor[0]
        return self.factor[0] * (z * (z / math.sqrt(2)).erf() + math.sqrt(2 / math.pi) * (-0.5 * z.square()).exp())

    def mean_difference(self) -> Tensor:
        return 2 * self.factor[0, 0] / math.sqrt(math.pi)

    def _principal(self, lengthscale: Tensor) -> tuple[Tensor, Tensor]:
        """The variances (..., d) and axes (..., d, d), in units of the lengthscales."""
        axes, roots, _ = torch.linalg.svd(self.factor / lengthscale.unsqueeze(-1))
        return roots.square(), axes

    def __repr__(self) -> str:
        return f"Gaussian({self.mean.tolist()}, {self.covariance.tolist()})"


class Samples(Measure):
    """A measure that is known only by independent draws (N, d). Their Monte Carlo error is counted."""

    def __init__(self, points: Any) -> None:
        points = as_points(points, "The samples")
        _require_few_columns(points)
        if len(points) < STREAMS:
            raise ArgumentError(f"A measure needs at least {STREAMS} samples, not {len(points)}.")
        # Shuffled, so that any stretch of them is a fair sample.
        self.points = points[torch.randperm(len(points), generator=new_generator(0), device="cpu").to(points.device)]
        self.mean, self.covariance = points.mean(0), torch.atleast_2d(points.T.cov())

    def from_unit(self, unit: Tensor) -> Tensor:
        return self.points[(unit[..., 0] * len(self.points)).long().clamp_max(len(self.points) - 1)]

    def mapped(self, matrix: Tensor, offset: Tensor) -> "Samples":
        return Samples(self.points @ matrix + offset)

    def streams(self) -> Tensor:
        return self.points[: len(self.points) // STREAMS * STREAMS].unflatten(0, (-1, STREAMS))

    def __repr__(self) -> str:
        return f"Samples({len(self.points):,} points in {self.dimension} dimensions)"


def require_measure(measure: object) -> Measure:
    if not isinstance(measure, Measure):
        raise ArgumentError(f"Give a measure, such as quadrature.Uniform([0], [1]), not {measure!r:.80}.")
    return measure


def _require_few_columns(points: Tensor) -> None:
    require_count("The number of columns", points.shape[-1], 0, MAX_COLUMNS)
