"""The gradient of the log likelihood as a function of the truth's standard normal numbers z.

Less its expectation, element i is (z'G_i z - tr G_i) / 2 + c_i'z, summed over blocks and over columns of data.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchbvm.numerics.differences import derivative
from torchbvm.numerics.gaussian import Gaussian, times_slope
from torchbvm.numerics.sobol import fixed_points
from torchbvm.theory.setting import Setting

_DIRECTIONS, _CLIMBS, _STEPS = 8, 2, 12


class Score(NamedTuple):
    quadratic: Tensor  # G, (p, b, n, n)
    linear: Tensor  # c, (p, b, n, k)

    @staticmethod
    def at(setting: Setting, theta: Tensor, whitening: Tensor) -> "Score":
        """Along the rows of ``whitening`` (p, p)."""
        averaged, x, moves = setting.averaged, theta[None], setting.moves(theta[None])
        copies = averaged.replicates
        with torch.no_grad():
            weights = Gaussian(averaged.moments(x), averaged.columns, copies).weights[0]
        error, root = weights[..., :copies], weights[..., copies:] / math.sqrt(copies)  # each times C⁻¹
        quadratic, linear = root.new_zeros(len(theta), *root.shape), error.new_zeros(len(theta), *error.shape)
        for axis in range(len(theta)):
            (mean,), (covariance,) = derivative(averaged.moments, x, moves, [axis])
            linear[axis] = root.mT @ (covariance @ error + mean[..., None])
            if covariance.any():
                quadratic[axis] = times_slope(root.mT, covariance) @ root
        return Score(*(torch.tensordot(whitening, part, 1) for part in (quadratic, linear)))

    def minus(self, other: "Score") -> "Score":
        return Score(self.quadratic - other.quadratic, self.linear - other.linear)

    def largest_variance(self) -> Tensor:
        """Along any unit vector."""
        quadratic, linear = self.quadratic.flatten(1), self.linear.flatten(1)
        return _norm(0.5 * self.linear.shape[-1] * quadratic @ quadratic.T + linear @ linear.T)

    def rho(self) -> Tensor:
        """A bound on the eigenvalues of G along any unit vector. With one parameter it is exact."""
        side_by_side = self.quadratic.movedim(0, -2).flatten(-2)
        return _norm(side_by_side @ side_by_side.mT).minimum(2 * self.largest_variance() / self.linear.shape[-1]).sqrt()

    def cumulant(self, direction: Tensor) -> Tensor:
        """log E exp(direction' score), which is infinite from where an eigenvalue of G reaches 1."""
        quadratic, linear = (torch.tensordot(direction, part, 1) for part in self)
        factor, failed = torch.linalg.cholesky_ex(torch.ones_like(quadratic[0, 0]).diag() - quadratic)
        if failed.any():
            return direction.new_tensor(math.inf)
        each_column = -0.5 * quadratic.diagonal(0, -2, -1).sum() - factor.diagonal(0, -2, -1).log().sum()
        return (
            linear.shape[-1] * each_column
            + 0.5 * torch.linalg.solve_triangular(factor, linear, upper=False).square().sum()
        )

    def subgaussian_constant(self, reach: float) -> Tensor:
        """The largest 2 `cumulant` / reach² that is found over the sphere of this radius."""
        axes = torch.ones_like(self.linear[:, 0, 0, 0]).diag()
        spread = torch.special.ndtri(fixed_points(_DIRECTIONS * (len(axes) > 1) + 1, len(axes), axes.device))
        directions = reach * normalize(torch.cat([axes, -axes, spread]))
        values = torch.stack([self.cumulant(direction) for direction in directions])
        best = values.max()
        for direction in directions[values.topk(_CLIMBS).indices] if len(axes) > 1 else ():
            best = best.maximum(self._climbed(direction, reach))
        return 2 * best / reach**2

    def _climbed(self, direction: Tensor, reach: float) -> Tensor:
        """The cumulant is convex, so its own gradient points to a higher place on the sphere."""
        value = direction.new_zeros(())
        for _ in range(_STEPS):
            direction = direction.detach().requires_grad_()
            before, value = value, self.cumulant(direction)
            if value.isinf() or value < before * (1 + 1e-4):
                break
            direction = reach * normalize(torch.autograd.grad(value, direction)[0], dim=0)
        return value.detach()


def _norm(matrices: Tensor) -> Tensor:
    """The greatest eigenvalue; infinite where the model could not be evaluated."""
    return torch.linalg.eigvalsh(matrices).max() if matrices.isfinite().all() else matrices.new_tensor(math.inf)
