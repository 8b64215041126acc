"""The coordinates in which parameters are reported: a power of each natural value, or its logarithm."""

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model.parameters import Parameters


class Coordinates:
    """Every method is elementwise on (..., p)."""

    def __init__(self, name: str, parameters: Parameters) -> None:
        if name == "log":
            powers = (~parameters.positive).double()
        elif name == "natural":
            powers = torch.ones_like(parameters.current)
        elif name == "precision":
            powers = parameters.gather(lambda group: -2.0 if group.attribute == "lengthscale" else 1.0)
        else:
            raise ArgumentError(f'Unknown coordinates {name!r}. Choose "log", "natural" or "precision".')
        self.name = name
        forms = {0: "log {}", 1: "{}", -2: "1 / {}²"}
        self.labels = tuple(map(str.format, (forms[power] for power in powers.tolist()), parameters.names))
        self._logarithmic, self._unchanged = powers == 0, powers == 1
        self._powers = powers
        self._exponents = powers.masked_fill(self._logarithmic, 1.0)

    def from_natural(self, natural: Tensor) -> Tensor:
        return torch.where(self._logarithmic, self._logarithm(natural), natural.pow(self._exponents))

    def to_natural(self, theta: Tensor) -> Tensor:
        # The branch not taken must stay finite, or it would turn the gradient into NaN.
        powered = theta.masked_fill(self._logarithmic | self._unchanged, 1.0).pow(1 / self._exponents)
        changed = torch.where(self._logarithmic, theta.masked_fill(~self._logarithmic, 0.0).exp(), powered)
        return torch.where(self._unchanged, theta, changed)

    def log_slope(self, natural: Tensor) -> Tensor:
        """log |d theta / d natural|."""
        return (self._powers - 1) * self._logarithm(natural) + self._exponents.abs().log()

    def interval_to_natural(self, lower: Tensor, upper: Tensor) -> Tensor:
        """(2, p). A reversing power swaps the ends, and an end beyond zero maps to infinity."""
        ends = torch.stack([lower, upper])
        return self.to_natural(torch.where(self._powers < 0, ends.clamp_min(0), ends)).sort(0).values

    def _logarithm(self, natural: Tensor) -> Tensor:
        return natural.masked_fill(self._unchanged, 1.0).log()
