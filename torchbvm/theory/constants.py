"""The constants of the theorem's proof, around a regular θ*. Θ0 is the part of Θ where ‖V0 (θ - θ*)‖ ≤ r."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchbvm.numerics.sobol import fixed_points
from torchbvm.theory.score import Score
from torchbvm.theory.setting import Setting

CONSTANTS = (
    "a_squared",
    "rho",
    "g",
    "nu0_squared",
    "omega",
    "omega_rho",
    "delta",
    "local_nu0_squared",
    "local_g",
    "b",
    "separation",
)

_RAYS, _COSTLY_POINTS = 16, 4


def constants(setting: Setting, box: Tensor, points: Tensor, radius: float, g: float | None) -> dict[str, Tensor]:
    """Scalars, named as in `CONSTANTS`. Θ is a ``box`` (2, p) of natural values, with ``points`` spread in it."""
    centre, found, (lower, upper) = (
        setting.found.theta,
        setting.information,
        setting.problem.from_natural(box).sort(0).values,
    )
    factor, singular = torch.linalg.cholesky_ex(found.score_covariance)
    if singular or not setting.regular:
        return dict.fromkeys(CONSTANTS, centre.new_tensor(math.nan))
    whitening = torch.linalg.solve_triangular(factor, torch.ones_like(centre).diag(), upper=False)  # V0⁻¹

    # Along each ray, three points of Θ0 and the last of Θ. A ray may leave Θ first.
    rays = radius * _directions(centre) @ whitening
    room = ((torch.where(rays > 0, upper, lower) - centre) / rays).abs().nan_to_num(math.inf).amin(1)
    lengths = torch.stack([share * room.clamp_max(1) for share in (1.0, 0.6, 0.25)] + [room], 1)
    along = centre + lengths[..., None] * rays[:, None]
    # Another maximum counts wherever it lies in the parameter space.
    theta = torch.cat([along.flatten(0, 1).clamp(lower, upper), points, setting.maxima])
    offsets, falls = theta - centre, setting.averaged.value(centre[None]) - setting.averaged.value(theta)
    squares = (offsets @ factor).square().sum(1)
    inside, outside = (
        (squares <= radius**2 * (1 + 1e-9)) & (squares > 1e-4 * radius**2),
        squares >= radius**2 * (1 - 1e-9),
    )
    curvature_errors = (2 * falls / ((offsets @ found.expected) * offsets).sum(1) - 1).abs().where(inside, 0.0)

    # The score changes most where the expected log likelihood is least like a parabola.
    far = squares >= 0.5 * squares.where(inside, 0.0).max()
    costly = theta[curvature_errors.where(far, 0.0).where(inside | ~outside, -1.0).topk(_COSTLY_POINTS).indices]
    return {
        "a_squared": torch.linalg.eigvalsh(factor.T @ found.expected_covariance @ factor).max(),
        "delta": curvature_errors.max(),
        "b": (falls / squares).where(outside, math.inf).min(),
        "separation": falls.where(outside, math.inf).min(),
        **_exponential_moments(setting, costly, whitening, g),
    }


def _exponential_moments(setting: Setting, nearby: Tensor, whitening: Tensor, g: float | None) -> dict[str, Tensor]:
    central = Score.at(setting, setting.found.theta, whitening)
    rho, rows = central.rho(), []
    for theta in nearby:
        here = Score.at(setting, theta, whitening)
        change = here.minus(central)
        rows.append(torch.stack([here.largest_variance(), here.rho(), change.largest_variance(), change.rho()]))
    variance, local_rho, omega_squared, change_rho = torch.stack(rows).amax(0)
    variance, local_rho, omega = variance.clamp_min(1), local_rho.maximum(rho), omega_squared.sqrt()
    reach, local_reach = (0.5 / each if g is None else torch.full_like(each, g) for each in (rho, local_rho))
    return {
        "rho": rho,
        "g": reach,
        # A score that is linear in the data is Gaussian, however far out.
        "nu0_squared": central.subgaussian_constant(float(reach.nan_to_num(posinf=1.0))),
        "omega": omega,
        "omega_rho": (change_rho / omega).nan_to_num(0.0),
        "local_nu0_squared": variance / (1 - (local_reach * local_rho).nan_to_num(0.0)).clamp_min(0),
        "local_g": local_reach,
    }


def _directions(like: Tensor) -> Tensor:
    """Unit vectors (m, p), in opposite pairs."""
    half = torch.ones_like(like).diag()
    if len(like) > 1:
        half = torch.cat(
            [half[:_RAYS], normalize(torch.special.ndtri(fixed_points(_RAYS // 2, len(like), like.device)))]
        )
    return torch.cat([half, -half])
