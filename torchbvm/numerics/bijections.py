"""Elementwise maps from the spaces that searches and samplers move in to natural values. All act on (..., p)."""

import math

import torch
from torch import Tensor


class LogWherePositive:
    """Keeps a box a box, and makes a change of units a shift."""

    def __init__(self, positive: Tensor) -> None:
        self._positive = positive

    def to_natural(self, x: Tensor) -> Tensor:
        return torch.where(self._positive, (x * self._positive).exp(), x)

    def from_natural(self, natural: Tensor) -> Tensor:
        return torch.where(self._positive, natural.log(), natural)


class Unconstrained:
    """Maps all of R^p onto a box, whose sides may be infinite.

    A bounded side uses the normal distribution function, so a flat stretch that ends at an edge gets a Gaussian
    tail, which samplers handle well. A half line uses the exponential.
    """

    def __init__(self, lower: Tensor, upper: Tensor, positive: Tensor) -> None:
        self.bounded = lower.isfinite() & upper.isfinite()
        half_line = lower.isfinite() ^ upper.isfinite()
        in_logs = self.bounded & positive & (lower > 0)
        low, high = (torch.where(in_logs, end.log(), end).where(self.bounded, 0.0) for end in (lower, upper))
        self._any_bounded = bool(self.bounded.any())
        self._low, self._width = low, high - low
        self._exponential = in_logs | half_line
        self._exponent = self._exponential.double()
        self._anchor = torch.where(lower.isfinite(), lower, upper).where(half_line, 0.0)
        self.sign = torch.where(half_line & upper.isfinite(), -1.0, 1.0).double()  # of d natural / d u
        self._log_scale = (self._width / math.sqrt(2 * math.pi)).log().where(self.bounded, 0.0)

    def forward(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The natural values, and log |d natural / d u| for each."""
        inner = u
        if self._any_bounded:
            inner = torch.where(self.bounded, self._low + self._width * 0.5 * (u * -(0.5**0.5)).erfc(), u)
        log_slope = exponent = inner * self._exponent
        if self._any_bounded:
            log_slope = exponent + self._log_scale - 0.5 * u.square() * self.bounded
        return torch.where(self._exponential, self._anchor.addcmul(self.sign, exponent.exp()), inner), log_slope

    def to_natural(self, u: Tensor) -> Tensor:
        return self.forward(u)[0]

    def from_natural(self, natural: Tensor) -> Tensor:
        """Finite even on an edge, which is moved slightly inside."""
        distance = ((natural - self._anchor) * self.sign).maximum(1e-3 * self._anchor.abs()).clamp_min(1e-300)
        inner = torch.where(self._exponential, distance.log(), natural)
        fraction = (inner - self._low) / self._width
        fraction = fraction.where(fraction > 1e-12, 0.02).where(fraction < 1 - 1e-12, 0.98)
        return torch.where(self.bounded, torch.special.ndtri(fraction), inner)

    def step(self, step: Tensor) -> Tensor:
        """A large but not wild move in u, given one in log-where-positive units; both (p,)."""
        on_line = torch.where(self._exponential, 1.0, step)
        return torch.where(self.bounded, (2.5 * on_line / self._width).clamp_max(0.3), on_line)
