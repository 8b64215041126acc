"""Small Gaussians whose last value is conditioned on the others, and which share most of their covariances.

Shapes: b blocks of s values each, drawn from U points that form P distinct pairs.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbvm.numerics.gaussian import Gaussian, Moments


class Layout(NamedTuple):
    """A block with too few points is filled with the point U, which is independent of all, and always 0."""

    points: Tensor  # (U,), as indices of all the points
    members: Tensor  # (b, s), as indices of `points`
    slots: Tensor  # (b, s, s), as indices of: the pairs' covariances, a 0, the points' variances, and a 1

    @staticmethod
    def of(blocks: Tensor) -> tuple["Layout", Tensor]:
        """From indices (b, s), -1 where there is no point. With the pairs (P, 2), as indices of all the points."""
        size, beyond = blocks.shape[1], blocks.new_full((1,), 2**62)

        def distinct(keys: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
            values, places = torch.cat([keys.where(real, beyond).flatten(), beyond]).unique(return_inverse=True)
            return values[:-1], places[:-1].view_as(keys)

        points, members = distinct(blocks, blocks >= 0)
        rows, columns = torch.tril_indices(size, size, -1, device=blocks.device)
        first, second, count = members[:, rows], members[:, columns], len(points)
        larger = first.maximum(second)
        keys, pairs = distinct(larger * count + first.minimum(second), larger < count)
        square = (len(rows) + torch.arange(size, device=blocks.device)).diag()
        square[rows, columns] = square[columns, rows] = torch.arange(len(rows), device=blocks.device)
        slots = torch.cat([pairs, members + len(keys) + 1], 1).int()[:, square]
        return Layout(points, members, slots), points[torch.stack([keys // count, keys % count], 1)]

    def vectors(self, values: Tensor) -> Tensor:
        """(U,) to (b, s)."""
        return pad(values, (0, 1)).index_select(0, self.members.flatten()).view_as(self.members)

    def matrices(self, entries: Tensor) -> Tensor:
        """In the order that `slots` reads, to (b, s, s)."""
        return entries.index_select(0, self.slots.flatten()).view_as(self.slots)


def entries_of(covariances: Tensor, variances: Tensor) -> Tensor:
    """(P,) and (U,), in the order that `Layout.slots` reads."""
    return torch.cat([covariances, variances.new_zeros(1), variances, variances.new_ones(1)])


class Piece(NamedTuple):
    """As many blocks as are worth handling at once."""

    layout: Layout
    moments: Callable[[Tensor], Moments]  # from parameters (p,) to the means (U,) and the `entries_of` the covariance
    weights: Tensor  # (b,), of the blocks' log densities


class Conditional(Gaussian):
    """The last value's error given the others, in deviations, is z = u'(y - m). If C = LL', u' is L⁻¹'s last row."""

    def __init__(self, piece: Piece, moments: Moments, targets: Tensor, overwrite: bool = True) -> None:
        """``targets`` (n,) are those of all the points."""
        self._layout, self._weights, self._entries = piece.layout, piece.weights, len(moments.covariance)
        residuals = self._layout.vectors(targets[self._layout.points] - moments.mean)[None, ..., None]
        centred = Moments(residuals.new_zeros(1), self._layout.matrices(moments.covariance)[None])
        super().__init__(centred, residuals, 1, overwrite)
        self.z, self.deviation = self._whitened[0, :, -1, 0], self.factor[0, :, -1, -1]

    @cached_property
    def log_density(self) -> Tensor:
        """A scalar: the weighted sum over the blocks."""
        value = self._weights @ (-0.5 * self.z.square() - self.deviation.log() - 0.5 * math.log(2 * math.pi))
        return value.masked_fill(self._failure.any() | ~value.isfinite(), -math.inf)

    @cached_property
    def solved(self) -> Tensor:
        """(b, 2, s): u, and the others' own weights C⁻¹(y - m) with a zero for the last value."""
        sides = self.z.new_zeros(len(self.z), 2, self.factor.shape[-1])
        sides[:, 0, -1], sides[:, 1, :-1] = 1.0, self._whitened[0, :, :-1, 0]
        return torch.linalg.solve_triangular(self.factor[0].mT, sides.mT, upper=True).mT

    def sensitivities(self) -> Moments:
        """In the means and the entries. It is the whole block's less the others' alone, which has rank two."""
        (u, others), z, weights = self.solved.unbind(1), self.z[:, None], self._weights[:, None]
        in_matrices = u[:, :, None] * (weights * (0.5 * (z.square() - 1) * u + z * others))[:, None]
        in_entries = u.new_zeros(self._entries).index_add_(0, self._layout.slots.flatten(), in_matrices.flatten())
        in_means = u.new_zeros(len(self._layout.points) + 1)
        return Moments(
            in_means.index_add_(0, self._layout.members.flatten(), (weights * z * u).flatten())[:-1], in_entries
        )

    def curvatures(self, slopes: list[Moments]) -> tuple[Tensor, Tensor]:
        """From the moments' p derivatives: the Fisher information, and minus the Hessian without its m_ij and C_ij."""
        pulled = torch.stack([self.solved @ self._layout.matrices(entries) for _, entries in slopes], 2)
        means = torch.stack([self._layout.vectors(mean) for mean, _ in slopes], 1)
        pulled[:, 1] += means
        along_u, along_others = self._whiten(pulled.flatten(1, 2).mT[None])[0].chunk(2, -1)  # each (b, s, p)

        def total(vectors: Tensor) -> Tensor:
            return (vectors * self._weights[:, None, None]).flatten(0, 1).T @ vectors.flatten(0, 1)

        traces = total(along_u) - 0.5 * total(along_u[:, -1:])
        whole = total(along_others + self.z[:, None, None] * along_u)
        return traces + total(self.solved[:, :1] @ means.mT), whole - total(along_others[:, :-1]) - traces
