"""Maximise many functions at once inside a box, by damped Newton steps. Items never influence each other's steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_FIRST_RADIUS, _LARGEST_RADIUS = 2.0, 6.0
_ROUNDING = 1e-9  # gains below this cannot be seen in the values
_CLOSE_ENOUGH = 1e-3  # a promised gain that is nothing statistically: 0.05 standard errors


class Slope(NamedTuple):
    value: Tensor  # (B,)
    gradient: Tensor  # (B, p)
    curvature: Tensor  # (B, p, p), positive semi-definite


type Objective = Callable[[Tensor, Tensor], Slope]  # of points (B, p), and of the items (B,) that they belong to
type Redundant = Callable[[Tensor, Slope], Tensor]  # from every item's point and slope to the items to abandon (B,)


class Maxima(NamedTuple):
    x: Tensor  # (B, p)
    value: Tensor  # (B,), -inf where the start could not be evaluated
    curvature: Tensor  # (B, p, p)
    converged: Tensor  # (B,)

    def select(self, rows: Tensor | slice | list[int]) -> "Maxima":
        return Maxima(*(field[rows] for field in self))


@dataclass(frozen=True)
class Region:
    """Where to search, each (p,). ``scale`` is a move that is large but not wild."""

    lower: Tensor
    upper: Tensor
    scale: Tensor

    def clamp(self, x: Tensor) -> Tensor:
        return x.clamp(self.lower, self.upper)


def maximise(
    objective: Objective,
    start: Tensor,
    region: Region,
    tolerance: float,
    max_steps: int = 150,
    redundant: Redundant | None = None,
) -> Maxima:
    """Climb from each row of ``start`` (B, p) until a step promises less than ``tolerance``."""
    x = region.clamp(start)
    state = _evaluate(objective, x, torch.arange(len(x), device=x.device))
    radius = torch.full_like(state.value, _FIRST_RADIUS)
    last_promise = torch.full_like(radius, math.inf)
    running = state.value.isfinite()
    for _ in range(max_steps):
        trial, promise = _propose(x, state, region, radius)
        stalled = (promise < _ROUNDING) & (promise > 0.25 * last_promise)
        running &= ((promise > tolerance) & ~stalled) | ((promise < 0) & (radius > _ROUNDING))
        if redundant is not None:
            running &= ~redundant(x, state)
        rows = running.nonzero()[:, 0]
        if not len(rows):
            break
        last_promise = promise
        old, step = Slope(*(field[rows] for field in state)), (trial - x)[rows]
        new = _evaluate(objective, trial[rows], rows)
        gain, promised = new.value - old.value, promise[rows]
        accepted = (gain > 0) | ((promised.abs() < _ROUNDING) & (gain > -_ROUNDING))
        length = (step / region.scale).abs().amax(-1)
        grown = torch.where(gain > 0.6 * promised, 2 * radius[rows], radius[rows]).clamp_max(_LARGEST_RADIUS)
        radius[rows] = torch.where(accepted, grown, length / 4)
        new = new._replace(curvature=_secant_corrected(new.curvature, step, old.gradient - new.gradient, gain))
        x[rows[accepted]] = trial[rows[accepted]]
        for field, update in zip(state, new, strict=True):
            field[rows[accepted]] = update[accepted]
    remaining = _propose(x, state, region, torch.ones_like(radius))[1].abs()
    return Maxima(x, state.value, state.curvature, state.value.isfinite() & (remaining < _CLOSE_ENOUGH))


def _evaluate(objective: Objective, x: Tensor, rows: Tensor) -> Slope:
    value, gradient, curvature = objective(x, rows)
    failed = ~(value + gradient.sum(-1) + curvature.sum((-2, -1))).isfinite()
    return Slope(
        value.masked_fill(failed, -math.inf),
        gradient.masked_fill(failed[:, None], 0.0),
        curvature.masked_fill(failed[:, None, None], 0.0),
    )


def _propose(x: Tensor, slope: Slope, region: Region, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The next point, and the gain that the quadratic model promises there."""
    _, gradient, curvature = slope
    reach = radius[:, None] * region.scale
    # Damping each coordinate by its own gradient lets one that is on a plateau move without slowing the others.
    damping = gradient.abs() / reach + 1e-12 * curvature.diagonal(0, -2, -1) + 1e-14 / region.scale**2
    damped = curvature + damping.diag_embed()

    def solve(pinned: Tensor, pinned_step: Tensor) -> Tensor:
        system = torch.where(pinned[..., None], pinned.to(x.dtype).diag_embed(), damped)
        return torch.linalg.solve_ex(system, torch.where(pinned, pinned_step, gradient))[0].nan_to_num(0.0, 0.0, 0.0)

    pinned = ((x <= region.lower) & (gradient <= 0)) | ((x >= region.upper) & (gradient >= 0))
    step = solve(pinned, torch.zeros_like(x))
    step = step / (step / reach).abs().amax(-1, keepdim=True).clamp_min(1)
    landing = region.clamp(x + step)
    pinned = pinned | (landing != x + step)
    step = solve(pinned, landing - x)
    step = step / (step / reach).abs().amax(-1, keepdim=True).clamp_min(1)
    trial = torch.where(pinned, landing, region.clamp(x + step))
    step = trial - x
    return trial, (step * (gradient - 0.5 * (curvature @ step[..., None])[..., 0])).sum(-1)


def _secant_corrected(curvature: Tensor, step: Tensor, change: Tensor, gain: Tensor) -> Tensor:
    """Near a maximum, one BFGS update makes an approximate curvature right along the last step."""
    predicted = (curvature @ step[..., None])[..., 0]
    modelled, measured = (step * predicted).sum(-1), (step * change).sum(-1)
    usable = (gain < 0.5) & (modelled > 0) & (measured > 0.05 * modelled) & (measured < 20 * modelled)

    def outer(vector: Tensor, norm: Tensor) -> Tensor:
        return vector[:, :, None] * vector[:, None] / norm[:, None, None]

    corrected = curvature - outer(predicted, modelled) + outer(change, measured)
    return torch.where(usable[:, None, None], corrected, curvature)
