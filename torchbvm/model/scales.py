"""How large each parameter could plausibly be, judged from the data: the default box and the starting points.

Lengths are read off the inputs that each kernel receives. The role of any other parameter is found by moving it
and watching the mean and the variance, so kernels that we have never seen are scaled too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from gpytorch import kernels
from torch import Tensor

from torchbvm.model.live import LiveModel
from torchbvm.model.parameters import Group
from torchbvm.model.periods import likely_periods
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.bijections import LogWherePositive
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.sobol import fixed_points

_LEVELS = 10  # each multiplies a hidden term of the variance by 10⁴


class _Response(NamedTuple):
    """What the model gives at several points, for its N = b n observations."""

    mean: Tensor  # (..., N)
    variance: Tensor  # (..., N)
    row_sum: Tensor  # (..., N), of the covariance


class Scales:
    """Five marks for each parameter, as rows of natural values (5, p), and a step (p,) in log-where-positive units."""

    def __init__(self, live: LiveModel) -> None:
        self._live, self._parameters = live, live.parameters
        self.search_space = LogWherePositive(self._parameters.positive)
        positive, current = self._parameters.positive, self._parameters.current
        current = torch.where(positive & (current <= 0), 1.0, current)
        self.step = torch.where(positive, 1.0, 0.5 * current.abs().clamp_min(1))
        offsets = current.new_tensor([-4 * math.log(10), -1.5, 0.0, 1.5, 4 * math.log(10)])[:, None]
        self._marks = self.search_space.to_natural(self.search_space.from_natural(current) + offsets * self.step)
        self._known = torch.zeros_like(positive)
        self._periodic: list[tuple[int, Tensor, int]] = []  # parameter, inputs, power of the period
        self._suggestions: dict[int, Tensor] = {}
        self.coefficients: Tensor  # the places (k,) of a linear mean's, once probed
        self.signal_variances = torch.zeros_like(positive)  # or their roots, once probed
        self.lengthscales: list[slice] = []  # the places of each kernel's
        for group in self._parameters.free_groups:
            self._from_inputs(group)
        self._respect_constraints()

    @property
    def box(self) -> tuple[Tensor, Tensor]:
        return self._marks[0], self._marks[4]

    @property
    def typical(self) -> Tensor:
        return self._marks[2]

    def moves(self, natural: Tensor) -> Tensor:
        """The `step` in natural units, at these values (..., p)."""
        return self.step * natural.where(self._parameters.positive & (natural > 0), 1.0)

    def starts(self, count: int) -> Tensor:
        """(count, p) natural values spread over the plausible ranges."""
        low, high = self.search_space.from_natural(self._marks[[1, 3]])
        starts = self.search_space.to_natural(low.lerp(high, fixed_points(count, len(low), low.device)))
        for offset, (index, values) in enumerate(self._suggestions.items()):
            rows = torch.arange(count, device=low.device)[1::2]
            starts[rows, index] = values[(rows // 2 + offset) % len(values)]
        return starts.clamp(*self.box)

    def near_typical(self, count: int) -> Tensor:
        """(count, p) valid points in general position: no two parameters equal, and none at zero."""
        low, typical, high = self.search_space.from_natural(self._marks[1:4])
        towards = fixed_points(count, len(low), low.device)
        x = typical + 0.2 * self.step * (towards - 0.5) + 0.2 * (low.lerp(high, towards) - typical)
        lower, upper = self.search_space.from_natural(torch.stack(self.box))
        return self.search_space.to_natural(x.clamp(lower.lerp(upper, 0.01), upper.lerp(lower, 0.01)))

    @torch.no_grad()
    def probe(self, moments: Callable[[Tensor], Moments], columns: Tensor) -> None:
        """Scales the parameters that the inputs say nothing about, to targets (b, n, k)."""
        self._moments, self._targets = moments, columns.flatten(0, 1)
        residual = self._fit_mean()
        for group in self._parameters.free_groups:
            for stretch in (False, True):
                unknown = (~self._known & ~(self._parameters.positive & stretch))[group.span]
                if unknown.any() and (visible := self._where_visible(group.span, unknown, stretch)):
                    self._from_variance(group, residual, *visible)
        for index in (self._parameters.positive & ~self._known).nonzero()[:, 0].tolist():
            self._from_sensitivity(index)
        for index, inputs, power in self._periodic:
            if len(residual) == len(inputs):
                self._suggestions[index] = likely_periods(inputs, residual[:, 0]) ** power
        for offset, (index, values) in enumerate(self._suggestions.items()):
            self._marks[2, index] = values[offset % len(values)]
        self._respect_constraints()

    def _from_inputs(self, group: Group) -> None:
        owner, attribute = group.slots[0][0], group.attribute
        inputs = self._live.kernel_inputs.get(owner)
        if inputs is None or not self._parameters.positive[group.span].all():
            return
        inputs = inputs.double().reshape(-1, inputs.shape[-1]) if inputs.dim() > 1 else inputs.double()[:, None]
        extent, gap = _extent_and_gap(inputs)
        count, columns = (
            len(inputs) * self._live.data.targets.numel() / self._live.model.train_targets.numel(),
            inputs.shape[1],
        )
        reach = extent * math.sqrt(columns)
        if group.raw.shape[-1:] != (columns,):
            reach = extent = extent.norm()
            gap = gap.min()
        spacing = extent * min(0.1, 2 * count ** (-1 / columns))
        marks: list[Tensor | float]
        if attribute == "alpha" or (attribute == "lengthscale" and isinstance(owner, kernels.PeriodicKernel)):
            marks = [1e-3, 0.3, 1.0, 5.0, 1e3]  # pure numbers
        elif attribute == "lengthscale":
            self.lengthscales.append(group.span)
            marks = [0.1 * gap.minimum(spacing), spacing, 0.25 * reach, 1.5 * reach, 1e3 * extent]
        elif attribute == "period_length":
            marks = [(2 * gap).minimum(spacing), 2 * spacing, 0.3 * extent, 0.5 * extent, 100 * extent]
        elif attribute == "mixture_means":
            marks = [1e-3 / extent, 1 / extent, 2 / extent, 0.25 / spacing, (0.5 / gap).maximum(1 / spacing)]
        elif attribute == "mixture_scales":
            marks = [1e-4 / extent, 0.1 / extent, 0.5 / extent, 3 / extent, 10 / gap]
        else:
            return
        self._marks[:, group.span] = torch.stack([group.free_part(mark) for mark in marks])
        self._known[group.span] = True
        if attribute in ("period_length", "mixture_means") and group.raw.shape[-1] == columns:
            column_of = group.free_part(torch.arange(columns, device=inputs.device)).long().tolist()
            power = 1 if attribute == "period_length" else -1
            self._periodic += [(group.start + i, inputs[:, column], power) for i, column in enumerate(column_of)]

    def _fit_mean(self) -> Tensor:
        """Least squares for the parameters that only move the mean, and linearly. Returns residuals (N, k)."""
        indices, targets = (~self._known).nonzero()[:, 0], self._targets
        size = torch.where(self._parameters.positive, self.typical, self.step)
        points = self.typical + self.typical.new_tensor([1.0, 2.0])[:, None, None] * size.diag()[indices]
        response = self._respond(torch.cat([self.typical[None], *points]))
        base = _Response(*(field[0] for field in response))
        once, twice = (_Response(*(field[1:].unflatten(0, (2, -1))[i] for field in response)) for i in (0, 1))
        effect = once.mean - base.mean
        curved = (twice.mean - once.mean - effect).norm(dim=1) > 1e-6 * effect.norm(dim=1)
        linear = (effect.norm(dim=1) > 0) & ~curved & (once.row_sum == base.row_sum).all(1)
        residual = targets - base.mean[:, None]
        self.coefficients = indices = indices[linear]
        design = (effect[linear] / size[indices, None]).T
        if not linear.any():
            return residual
        norms = design.norm(dim=0)
        solver = torch.linalg.pinv(design / norms, rtol=1e-13) / norms[:, None]
        shift = solver @ residual.mean(1)
        residual = residual - (design @ shift)[:, None]
        acts_on = (design != 0).double()
        total, _ = _target_variances(residual, targets, acts_on.T)
        spread, centre = (total * acts_on.sum(0)).sqrt() * solver.norm(dim=1), self.typical[indices] + shift
        self._marks[:, indices] = centre + centre.new_tensor([-100.0, 0.0, 0.0, 0.0, 100.0])[:, None] * spread
        self.step[indices] = torch.where(self._parameters.positive[indices], 1.0, spread)
        self._known[indices] = True
        self._respect_constraints()
        return residual

    def _where_visible(self, span: slice, unknown: Tensor, stretch: bool) -> tuple[Tensor, Tensor] | None:
        """For each element, a shift and a step (q,) at which it moves the variance: a huge term hides a small one.

        A logarithm comes into view when it is shifted, and a loading when its step is stretched.
        """
        zero, step = torch.zeros_like(self.step[span]), self.step[span]

        def at(level: Tensor) -> tuple[Tensor, Tensor]:
            return (zero, step * 100**level) if stretch else (level * math.log(1e4), step)

        def hidden(level: Tensor) -> Tensor:
            before, after = self._ladder(span, *at(level), [0.0, 1.0]).variance
            return ((after - before).abs() <= 1e-3 * before).all(-1)

        level, lost = zero, unknown & hidden(zero)
        for direction in (1,) if stretch else (1, -1):
            # Most such parameters never move the variance, which one look at the last level shows.
            climbing = lost & ~hidden(zero + direction * _LEVELS) if lost.any() else lost
            lost = lost & ~climbing
            while climbing.any():
                level = level + direction * climbing
                climbing = climbing & hidden(level) & (level.abs() < _LEVELS)
        return at(level) if (unknown & ~lost).any() else None

    def _ladder(self, span: slice, shift: Tensor, step: Tensor, rungs: list[float]) -> _Response:
        """(rungs, q, N): the response to moving each element alone."""
        moves = (shift + step * step.new_tensor(rungs)[:, None]).unsqueeze(-1) * torch.ones_like(self.step).diag()[span]
        return self._respond(self.search_space.to_natural(self.search_space.from_natural(self.typical) + moves))

    def _from_variance(self, group: Group, residual: Tensor, shift: Tensor, rung: Tensor) -> None:
        """Recognises a variance, a standard deviation, the logarithm of either, and a factor loading."""
        span, here = group.span, self.search_space.from_natural(self.typical)
        response = self._ladder(span, shift, rung, [-1.0, 0.0, 1.0, 2.0])
        effect = (response.variance[2] - response.variance[1]).abs()
        acts_on = (effect > 1e-9 * response.variance[1]).double()
        rises = (response.variance.diff(dim=0) * acts_on).sum(-1) / acts_on.sum(-1)
        total, centred = _target_variances(residual, self._targets, acts_on)

        # The contribution is `present * exp(rate * rungs moved)`.
        rate = (rises[2] / rises[1]).log()
        exponential = ((rises[1] / rises[0]).log() - rate).abs() < 1e-4 * rate.abs()
        exponential &= rate.abs() > 1e-3
        present = rises[1] / rate.expm1()
        # 1 for white noise and n for a constant: the spread that a component explains is what is left of it.
        breadth = (response.row_sum[2] - response.row_sum[1]).sum(-1) / (rises[1] * acts_on.sum(-1))
        varying = (1 - breadth / acts_on.sum(-1)).clamp(1e-8, 1)
        is_noise = (breadth - 1).abs() < 1e-6
        contributions = torch.stack(
            [
                1e-8 * centred,
                torch.where(is_noise, 1e-3 * centred, 0.05 * centred),
                torch.where(is_noise, 0.05 * centred, total),
                torch.where(is_noise, centred, 3 * total),
                1e4 * torch.where(varying > 1e-8, total.maximum(centred / varying), total),
            ]
        )
        x = (here[span] + shift + rung * (contributions / present).log() / rate).sort(0).values
        marks = torch.where(self._parameters.positive[span], x.exp(), x)
        step = rung / rate.abs().clamp_min(rung.where(self._parameters.positive[span], 0.0))

        bend = rises.diff(dim=0)
        quadratic = ~self._parameters.positive[span] & (bend[0] > 0) & ((bend[1] - bend[0]).abs() < 1e-6 * bend[0])
        size = rung * (2 * total / bend[0]).sqrt()
        relative = (here[span] / here[span].abs().max().clamp_min(1e-300)).where(here[span] != 0, 0.5)
        loading = size * torch.stack([torch.full_like(size, mark) for mark in (-100.0, -1.0, 0.0, 1.0, 100.0)])
        loading[2] = 0.7 * size * relative
        marks, step = torch.where(quadratic, loading, marks), torch.where(quadratic, 0.5 * size, step)

        found = ((exponential & (present > 0)) | quadratic) & marks.isfinite().all(0) & ~self._known[span]
        self._marks[:, span] = torch.where(found, marks, self._marks[:, span])
        self.step[span] = torch.where(found, step, self.step[span])
        self._known[span] |= found
        self.signal_variances[span] |= found & ~is_noise & (rate > 0) & self._parameters.positive[span]
        self._respect_constraints()

    def _from_sensitivity(self, index: int) -> None:
        """Any other positive parameter: the decades over which it makes a difference to the correlations."""
        points = self.typical.repeat(25, 1)
        points[:, index] *= torch.logspace(-12, 12, 25, dtype=points.dtype, device=points.device)
        response = self._respond(points)
        breadth = (response.row_sum / response.variance).log()
        change = breadth.diff(dim=0).abs().mean(-1).nan_to_num(0.0, 0.0)
        felt, strongly = (change > 1e-3).nonzero()[:, 0], (change > 0.3 * change.max()).nonzero()[:, 0]
        if len(felt) and felt[0] > 0 and felt[-1] < len(change) - 1:
            values = points[:, index]
            low, high = values[strongly[0]], values[strongly[-1] + 1]
            marks = [values[felt[0]], low, (low * high).sqrt(), high, values[felt[-1] + 1]]
            self._marks[:, index] = torch.stack(marks).sort().values

    def _respect_constraints(self) -> None:
        lower, upper = self.search_space.from_natural(torch.stack([self._parameters.lower, self._parameters.upper]))
        x = self.search_space.from_natural(self._marks.where(~self._parameters.positive | (self._marks > 0), math.nan))
        x = torch.where(x.isnan(), x[4] + x.new_tensor([-20.0, -6.0, -4.6, -3.0, 0.0])[:, None], x).nan_to_num(0.0)
        # A box that the constraint leaves little or nothing of is stretched away from that constraint.
        low = x[0].minimum(upper - 10 * self.step).maximum(lower)
        high = x[4].maximum(lower + 10 * self.step).minimum(upper)
        two_sided = (upper - lower).isfinite()
        low, high = torch.where(two_sided, lower, low), torch.where(two_sided, upper, high)
        margin = (0.05 * (high - low)).minimum(0.1 * self.step)
        marks = self.search_space.to_natural(torch.stack([low, *x[1:4].clamp(low + margin, high - margin), high]))
        marks[0] = torch.where(low == lower, self._parameters.lower, marks[0])
        marks[4] = torch.where(high == upper, self._parameters.upper, marks[4])
        self._marks = marks

    def _respond(self, points: Tensor) -> _Response:
        @torch.no_grad()
        def summary(natural: Tensor) -> _Response:
            mean, covariance = self._moments(natural)
            return _Response(
                mean.flatten(1), covariance.diagonal(0, -2, -1).flatten(1).clone(), covariance.sum(-1).flatten(1)
            )

        blocks, size, _ = self._live.observations.columns.shape
        response = in_chunks(summary, points.flatten(0, -2), entries=blocks * size**2)
        return _Response(*(field.unflatten(0, points.shape[:-1]) for field in response))


def _extent_and_gap(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's range and its small gaps between distinct values; 1 for a constant column."""
    ordered = inputs.sort(0).values
    extent = ordered[-1] - ordered[0]
    gaps = torch.cat([ordered.diff(dim=0), extent[None]])
    gap = gaps.where(gaps > 1e-10 * extent, math.nan).nanquantile(0.25, dim=0, interpolation="lower")
    return extent.where(extent > 0, 1.0), gap.nan_to_num(1.0)


def _target_variances(residual: Tensor, targets: Tensor, acts_on: Tensor) -> tuple[Tensor, Tensor]:
    """The mean square of the residuals (N, k) and their variance, over each set of observations (q, N)."""
    weights = acts_on / acts_on.sum(-1, keepdim=True)
    total = weights @ residual.square().mean(1)
    centre = weights @ residual.mean(1)
    centred = (weights * (residual - centre[:, None, None]).square().mean(-1)).sum(-1)
    # Constant targets have no scale of their own.
    size = weights @ targets.square().mean(1)
    total = total.where(total > 1e-26 * size, size.where(size > 0, 1.0))
    return total, centred.where(centred > 1e-26 * size, total)
