"""The eigenvalues of the covariance, and the norms of its derivatives, at θ* and at their worst over Θ."""

import itertools
import math
import random

import torch
from torch import Tensor

from torchbvm.numerics.differences import derivative
from torchbvm.numerics.likelihood import Model
from torchbvm.theory.setting import Setting

_TRIED, _FOLLOWED = 20, 2  # derivatives of each order: those measured at θ*, and of those the largest, over Θ
_VISITED = 8  # points of Θ


def eigenvalue_bounds(setting: Setting, points: Tensor) -> dict[str, Tensor]:
    """Each is (2,): the least, and the greatest."""

    def extremes(covariance: Tensor) -> Tensor:
        if not covariance.isfinite().all():
            return covariance.new_tensor([0.0, math.inf])
        # A gap takes a real observation's variance, which lies between the extremes.
        variances, real = covariance.diagonal(0, -2, -1), setting.whole.present.bool()
        values = torch.linalg.eigvalsh(
            covariance.diagonal_scatter(variances.where(real, variances[real][0]), 0, -2, -1)
        )
        return torch.stack([values.min().clamp_min(0), values.max()])

    each = torch.stack([extremes(_covariance(setting, theta)) for theta in (setting.found.theta, *points)])
    return {
        "truth_eigenvalues": extremes(setting.whole.truth.covariance[0]),
        "central_eigenvalues": each[0],
        "eigenvalues": torch.stack([each[:, 0].min(), each[:, 1].max()]),
    }


def derivative_norms(setting: Setting, points: Tensor) -> dict[str, Tensor]:
    """Each is (3,): the largest spectral norm among the first, second and third derivatives."""
    centre, axes = setting.found.theta, range(points.shape[1])
    acting = [axis for axis in axes if _derivative(setting, points[-1], (axis,)).any()]
    at_centre, anywhere, leader = [], [], list[tuple[int, ...]]()
    for order in (1, 2, 3):
        bounds, largest = {}, centre.new_zeros(())
        for chosen in _some_derivatives(acting, order):
            bounds[chosen], largest = _raised(largest, _derivative(setting, centre, chosen))
        at_centre.append(largest)
        followed = sorted(bounds, key=bounds.__getitem__, reverse=True)[:_FOLLOWED]
        leader = leader or followed[:1]  # usually a scale, whose derivatives all grow with it
        for chosen in dict.fromkeys([*followed, *(axis * order for axis in leader)]):
            for theta in points[:_VISITED]:
                largest = _raised(largest, _derivative(setting, theta, chosen))[1]
        anywhere.append(largest)
    return {"central_derivative_norms": torch.stack(at_centre), "derivative_norms": torch.stack(anywhere)}


def _some_derivatives(axes: list[int], order: int) -> list[tuple[int, ...]]:
    """All of them if they are few. Otherwise those in one parameter, and a fixed sample of the mixed ones."""
    if math.comb(len(axes) + order - 1, order) <= _TRIED:
        return list(itertools.combinations_with_replacement(axes, order))
    sampler = random.Random(0)
    mixed = (tuple(sorted(sampler.choices(axes, k=order))) for _ in range(_TRIED - min(len(axes), _TRIED // 2)))
    return list(dict.fromkeys([*((axis,) * order for axis in axes), *mixed]))


def _raised(largest: Tensor, matrices: Tensor) -> tuple[float, Tensor]:
    """A cheap upper bound on the norm of matrices (b, n, n), and the greater of that norm and ``largest``."""
    bound = float(matrices.abs().sum(-1).max().minimum(matrices.norm(dim=(-2, -1)).max()).nan_to_num(0.0, 0.0))
    return bound, largest.maximum(torch.linalg.eigvalsh(matrices).abs().max()) if bound > largest else largest


def _moments(setting: Setting) -> Model:
    return setting.whole.likelihood.composed(setting.problem.coordinates.to_natural).moments


def _covariance(setting: Setting, theta: Tensor) -> Tensor:
    return _moments(setting)(theta[None]).covariance[0].detach()


def _derivative(setting: Setting, theta: Tensor, axes: tuple[int, ...]) -> Tensor:
    return derivative(_moments(setting), theta[None], setting.moves(theta[None]), axes).covariance[0]
