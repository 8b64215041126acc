"""Numbers that tell one model and data set from another, whatever the mode and the device.

Files hold them, so every release must compute the same ones.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.model.live import LiveModel
from torchbvm.model.problem import Problem

_ROUNDING = 1e-6  # float32 data that were standardised on another device differ by a tenth of this


class Fingerprint(NamedTuple):
    points: Tensor  # (k, p) natural values, for the likelihood
    prior_points: Tensor  # (k - 1, p), inside the priors' supports
    parts: dict[str, Tensor]  # each (2, m): numbers, and by how much they may differ

    @staticmethod
    def of(problem: Problem) -> "Fingerprint":
        space, typical = problem.scales.search_space, problem.scales.near_typical(3)
        lower, upper = box = problem.priors.search_box
        low, high = space.from_natural(box)
        spread = space.to_natural(low.lerp(high, typical.new_tensor([[0.3], [0.5], [0.8]])))
        inside = typical.where((typical > lower) & (typical < upper), spread)
        points = torch.cat([typical, problem.live.parameters.current[None]])
        return Fingerprint(points, inside, dict(_parts(problem, points, inside)))

    def differences(self, problem: Problem) -> list[str]:
        """In words. The problem must have the same free parameters."""
        found = dict(_parts(problem, self.points.to(problem.device), self.prior_points.to(problem.device)))
        names = [name for name in self.parts | found if not _same(self.parts.get(name), found.get(name))]
        # Nearly any other difference changes the likelihood too.
        return [name for name in names if name != "likelihood"] or ["kernel, mean or noise"] * len(names)


@torch.no_grad()
def _parts(problem: Problem, points: Tensor, prior_points: Tensor) -> Iterator[tuple[str, Tensor]]:
    live, priors = problem.with_coefficients.live, problem.priors
    yield "training inputs", torch.cat([_sketch(column) for x in live.data.inputs for column in _columns(x)], 1)
    yield "targets", _sketch(live.data.targets)
    yield "outcome transform", _sketch(_in_users_units(live, points.new_tensor([0.0, 1.0, -1.7])))
    for group in live.parameters.groups:
        if not group.free.all():
            yield f"fixed {group.name}", _sketch(group.natural.flatten()[~group.free])
    # Neither the default boxes nor the normaliser count, so that a later release can choose others.
    densities = priors.log_density(prior_points)
    yield "priors", _within(densities.diff(), 10 * _ROUNDING * (1 + densities.diff().abs()))
    yield "ranges (constraints or priors)", _within(priors.limits.flatten(), _ROUNDING * priors.limits.flatten().abs())
    nudged = torch.stack([points, points * (1 + 1e-13)])
    value, again = problem.natural_likelihood.value(nudged.flatten(0, 1)).view(2, -1)
    ill_conditioning = 100 * (again - value).abs()
    yield "likelihood", _within(value, _ROUNDING * (value.abs() + problem.observations) + ill_conditioning)


def _columns(x: Tensor) -> tuple[Tensor, ...]:
    """One at a time, or a column on a large scale would hide the others. Wide inputs go in 64 groups."""
    return x.tensor_split(min(64, x.shape[-1]), -1)


def _in_users_units(live: LiveModel, targets: Tensor) -> Tensor:
    """What BoTorch's outcome transform makes of these values, at the training inputs."""
    if (transform := getattr(live.model, "outcome_transform", None)) is None:
        return targets
    x = live.model.train_inputs[0].flatten(0, -2)
    rows = targets.repeat(len(x))[:, None].expand(-1, live.model.num_outputs)
    return transform.untransform(rows, X=x.repeat_interleave(len(targets), 0))[0]


def _sketch(values: Tensor) -> Tensor:
    """The counts, the mean, and four projections. A hash would not forgive rounding."""
    values = values.double().flatten()
    mean, missing = values.nanmean(), values.isnan().sum()
    centred = (values - mean).nan_to_num(0.0)
    places = torch.arange(1, 1 + len(values), dtype=values.dtype, device=values.device)
    waves = (values.new_tensor([[0.7], [1.3], [1.9], [2.9]]) * places.square().remainder(1_000_003)).cos()
    counts = torch.stack([places[-1], missing])
    size, spread = values.nan_to_num(0.0).abs().max(), centred.norm()
    parts = (counts, 0.0), (mean[None], _ROUNDING * size), (waves @ centred, _ROUNDING * (spread + size))
    return torch.cat([_within(*part) for part in parts], 1)


def _within(values: Tensor, tolerance: Tensor | float) -> Tensor:
    return torch.stack([values, (torch.zeros_like(values) + tolerance).nan_to_num(0.0, 0.0)])


def _same(stored: Tensor | None, found: Tensor | None) -> bool:
    if stored is None or found is None or stored.shape != found.shape:
        return False
    (values, tolerance), others = stored.cpu(), found[0].cpu()
    return bool((((values - others).abs() <= tolerance) | values.isclose(others, 0, 0, equal_nan=True)).all())
