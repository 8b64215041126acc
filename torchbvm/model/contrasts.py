"""The restricted likelihood (REML): that of the combinations of the targets which the mean's coefficients leave alone.

With k coefficients, k pivot observations determine them. Each contrast is another observation, less its prediction from
those. This costs k n², where a projection would cost n³.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchbvm.errors import ArgumentError
from torchbvm.model.checks import check_memory
from torchbvm.model.locations import Locations, locations
from torchbvm.model.truth import Law
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.text import listed

if TYPE_CHECKING:
    from torchbvm.model.problem import Problem


class Coefficients(NamedTuple):
    """The generalised least squares fit of a mean's k coefficients, the other parameters being taken as known."""

    names: tuple[str, ...]
    estimate: Tensor  # (k,)
    covariance: Tensor  # (k, k)


class Contrasts:
    """Those of a problem in which the coefficients are still ``free``. All its observations form one block."""

    def __init__(self, free: "Problem", found: Locations) -> None:
        self.free, (self._indices, self._design) = free, found
        self.names = tuple(free.names[index] for index in self._indices.tolist())
        blocks, size, self._copies = self._shape = free.natural_likelihood.columns.shape[1:]
        check_memory(1, blocks * size * self._copies, len(free.names), 0, free.device)
        design, count = self._design.expand(self._copies, -1, -1, -1).flatten(0, 2), len(self.names)
        rank = torch.linalg.matrix_rank(normalize(design, dim=0), rtol=1e-10)
        if free.live.observations.count <= count or rank < count:
            raise ArgumentError(
                f"The data cannot tell the mean's coefficients ({listed(self.names)}) apart, or have nothing left "
                "once they are fitted. Hold some of them with fixed=."
            )
        order = list(range(len(design)))
        for row, swapped in enumerate(torch.linalg.lu_factor(design).pivots.tolist()):
            order[row], order[swapped - 1] = order[swapped - 1], order[row]
        self._pivots, self._rows = (
            self._indices.new_tensor(order[:count]),
            self._indices.new_tensor(sorted(order[count:])),
        )
        self._predictor = torch.linalg.solve(design[self._pivots], design[self._rows], left=False)
        # Its Jacobian gives the usual constant: that of -½ [(n - k) log 2π + log|C| + log|X'C⁻¹X| + r'C⁻¹r].
        self._scale = (design[self._pivots].slogdet().logabsdet / len(self._rows)).exp()

    def likelihood(self, full: Likelihood) -> Likelihood:
        """Of the contrasts, from that of all the observations."""

        def moments(x: Tensor, data: Tensor | None = None) -> Moments:
            mean, covariance = full.moments(x, data)
            law = self.law(Law(mean[..., None].expand(-1, -1, -1, self._copies), covariance))
            return Moments(law.mean[..., 0], law.covariance)

        return replace(full, moments=moments, columns=self._applied(_stacked(full.columns)), replicates=1)

    def law(self, full: Law) -> Law:
        return Law(self._applied(_stacked(full.mean)), self._applied(self._applied(self._whole(full.covariance)).mT))

    def in_place(self, contrasts: Tensor) -> Tensor:
        """Values (1, N - k, 1) at the observations (b, n, k) that they belong to, and NaN at the pivots."""
        flat = contrasts.new_full((self._shape.numel(),), math.nan).index_copy(0, self._rows, contrasts.flatten())
        return flat.view(self._copies, *self._shape[:2]).movedim(0, -1)

    def kept(self, values: Tensor) -> Tensor:
        """The reverse, for values (b, n, ...) that the columns share: (1, N - k, ...)."""
        return torch.cat([values.flatten(0, 1)] * self._copies)[None, self._rows]

    def detrended(self, columns: Tensor) -> Tensor:
        """Targets (b, n, k), as they would be if the model's own coefficients fitted them best."""
        mean = self.free.natural_likelihood.moments(self.free.live.parameters.current[None]).mean[0]
        basis = torch.linalg.qr(self._design.flatten(0, 2)).Q
        return columns - (basis @ (basis.T @ (columns - mean[..., None]).flatten(0, 1))).view_as(columns)

    def completed(self, natural: Tensor) -> tuple[Tensor, Coefficients]:
        """The ``free`` problem's natural values, from the others' (p - k,), and the coefficients in them."""
        point = self.free.scales.typical.clone()
        point[torch.ones_like(point, dtype=torch.bool).index_fill(0, self._indices, False)] = natural
        likelihood = self.free.natural_likelihood
        _, gradient, curvature = likelihood.expansion(point[None], self._design, likelihood.data_sets)
        covariance = torch.linalg.inv_ex(curvature[0]).inverse
        point[self._indices] += covariance @ gradient[0]
        return point, Coefficients(self.names, point[self._indices], covariance)

    def drawn(self, natural: Tensor, normal: Tensor) -> Tensor:
        """The same, with the coefficients drawn from their posterior, by standard normal numbers (k,)."""
        point, fit = self.completed(natural)
        return point.index_add(0, self._indices, torch.linalg.cholesky(fit.covariance) @ normal)

    def _applied(self, values: Tensor) -> Tensor:
        """(..., N, m) to (..., N - k, m)."""
        return (
            values.index_select(-2, self._rows) - self._predictor @ values.index_select(-2, self._pivots)
        ) * self._scale

    def _whole(self, covariance: Tensor) -> Tensor:
        """(B, b, n, n) to (B, 1, N, N)."""
        blocks = covariance.repeat(1, self._copies, 1, 1) if self._copies > 1 else covariance
        if blocks.shape[1] == 1:
            return blocks
        return blocks.movedim(1, -1).diag_embed().permute(0, 3, 1, 4, 2).flatten(3, 4).flatten(1, 2)[:, None]


def contrasts_of(free: "Problem", priors: Iterable[str]) -> Contrasts | None:
    """None if the mean has no free parameters. ``priors`` are the names that were given one."""
    found, (here, there) = locations(free), free.scales.near_typical(2)
    points = torch.cat([here[None], torch.where(torch.ones_like(here).diag().bool(), there, here)])
    means = free.natural_likelihood.means(points[None], found.indices.new_zeros(1))[0].flatten(1)
    moving = ((means[1:] - means[0]).abs() > 1e-13 * means[0].abs()).any(1).index_fill(0, found.indices, False)
    if others := list(compress(free.names, moving.tolist())):
        raise ArgumentError(
            'likelihood="reml" needs a mean that is linear in its parameters, and that shares none with the '
            f'covariance. That is not so for {listed(others)}. Hold those with fixed=, or use likelihood="ml".'
        )
    if len(found.indices) == len(free.names):
        raise ArgumentError(
            'likelihood="reml" removes the mean\'s coefficients, and no other parameter is free. Use "ml".'
        )
    for name in priors:
        if free.live.parameters.free_elements(name, "prior")[found.indices].any():
            raise ArgumentError(f'likelihood="reml" gives {name!r} a flat prior. Remove it from prior=, or use "ml".')
    return Contrasts(free, found) if len(found.indices) else None


def _stacked(columns: Tensor) -> Tensor:
    """(D, b, n, k) to (D, 1, N, 1), a column at a time."""
    return columns.movedim(-1, 1).reshape(len(columns), 1, -1, 1)
