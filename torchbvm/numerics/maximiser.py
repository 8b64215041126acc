"""Maximise many functions at once inside a box, by damped Newton steps. Items never influence each other's steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.stacks import mapped

_FIRST_RADIUS, _LARGEST_RADIUS = 2.0, 6.0
_ROUNDING = 1e-9  # gains below this cannot be seen in the values
_CLOSE_ENOUGH = 1e-3  # a promised gain that is nothing statistically: 0.05 standard errors


class Slope(NamedTuple):
    value: Tensor  # (B,)
    gradient: Tensor  # (B, p)
    curvature: Tensor  # (B, p, p), positive semi-definite


type Objective = Callable[[Tensor, Tensor], Slope]  # of points (B, p), and of the data sets (B,) that they belong to
type Redundant = Callable[[Tensor, Slope], Tensor]  # from every climb's point and slope to those to abandon (D, K)


class Maxima(NamedTuple):
    """K for each of D data sets."""

    x: Tensor  # (D, K, p)
    value: Tensor  # (D, K), -inf for padding and where the start could not be evaluated
    curvature: Tensor  # (D, K, p, p)
    converged: Tensor  # (D, K)

    def only(self, wanted: Tensor) -> "Maxima":
        """The others become padding."""
        return self._replace(value=self.value.where(wanted, -math.inf), converged=self.converged & wanted)


@dataclass(frozen=True)
class Region:
    """Where to search. ``scale`` (p,) is a move that is large but not wild. The ends broadcast to (D, K, p)."""

    lower: Tensor
    upper: Tensor
    scale: Tensor

    def clamp(self, x: Tensor) -> Tensor:
        return x.clamp(self.lower, self.upper)


def maximise(
    objective: Objective,
    starts: Tensor,
    region: Region,
    tolerance: float,
    max_steps: int = 150,
    redundant: Redundant | None = None,
    wanted: Tensor | None = None,
) -> Maxima:
    """Climb from the ``starts`` (D, K, p) that are ``wanted`` (D, K), until a step promises less than ``tolerance``."""
    shape, p = starts.shape[:2], starts.shape[2]

    def by_data_set[Record](record: Record) -> Record:
        return mapped(lambda tensor: tensor.unflatten(0, shape), record)

    lower, upper = (end.expand_as(starts).flatten(0, 1) for end in (region.lower, region.upper))
    region = Region(lower, upper, region.scale)
    x = region.clamp(starts.flatten(0, 1))
    state = Slope(torch.full_like(x[:, 0], -math.inf), torch.zeros_like(x), x.new_zeros(len(x), p, p))
    rows = torch.arange(len(x), device=x.device) if wanted is None else wanted.expand(shape).flatten().nonzero()[:, 0]
    if len(rows):
        _store(state, rows, _evaluate(objective, x[rows], rows // shape[1]))
    radius = torch.full_like(state.value, _FIRST_RADIUS)
    last_promise = torch.full_like(radius, math.inf)
    running = state.value.isfinite()
    for _ in range(max_steps):
        trial, promise = _propose(x, state, region, radius)
        stalled = (promise < _ROUNDING) & (promise > 0.25 * last_promise)
        running &= ((promise > tolerance) & ~stalled) | ((promise < 0) & (radius > _ROUNDING))
        if redundant is not None:
            running &= ~redundant(*by_data_set((x, state))).flatten()
        rows = running.nonzero()[:, 0]
        if not len(rows):
            break
        last_promise = promise
        old, step = Slope(*(field[rows] for field in state)), (trial - x)[rows]
        new = _evaluate(objective, trial[rows], rows // shape[1])
        gain, promised = new.value - old.value, promise[rows]
        accepted = (gain > 0) | ((promised.abs() < _ROUNDING) & (gain > -_ROUNDING))
        length = (step / region.scale).abs().amax(-1)
        grown = torch.where(gain > 0.6 * promised, 2 * radius[rows], radius[rows]).clamp_max(_LARGEST_RADIUS)
        radius[rows] = torch.where(accepted, grown, length / 4)
        new = new._replace(curvature=_secant_corrected(new.curvature, step, old.gradient - new.gradient, gain))
        better = accepted.nonzero()[:, 0]
        _store((x, *state), rows[better], tuple(update[better] for update in (trial[rows], *new)))
    remaining = _propose(x, state, region, torch.ones_like(radius))[1].abs()
    return by_data_set(Maxima(x, state.value, state.curvature, state.value.isfinite() & (remaining < _CLOSE_ENOUGH)))


def _store(fields: tuple[Tensor, ...], rows: Tensor, updates: tuple[Tensor, ...]) -> None:
    for field, update in zip(fields, updates, strict=True):
        field[rows] = update


def _evaluate(objective: Objective, x: Tensor, data: Tensor) -> Slope:
    value, gradient, curvature = objective(x, data)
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
