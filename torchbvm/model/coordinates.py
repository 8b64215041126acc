"""The coordinates in which parameters are reported: a power of each natural value, or its logarithm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model.parameters import Parameters, most_specific_last

_LARGEST_POWER = 4


@dataclass(frozen=True)
class Powers:
    """Coordinates that raise positive parameters, by name, to powers. A power of 0 stands for the logarithm.

    Other parameters are as in the ``base`` coordinates. Flat priors stay flat in those, so the powers change how a
    posterior is described, and not the posterior.
    """

    powers: Mapping[str, float]
    base: str = "log"


type Choice = str | Powers | Mapping[str, float]


class Coordinates:
    """Every method is elementwise on (..., p)."""

    def __init__(self, choice: Choice, parameters: Parameters) -> None:
        choice = Powers(choice) if isinstance(choice, Mapping) else choice
        base = choice.base if isinstance(choice, Powers) else choice
        powers = _named(base, parameters)
        if isinstance(choice, Powers):
            _raise_to(powers, choice.powers, parameters)
        self._define(base if powers.equal(_named(base, parameters)) else "power", base, powers, parameters.names)

    @staticmethod
    def restored(name: str, base: str, powers: Tensor, names: Sequence[str]) -> "Coordinates":
        """From their own attributes, without a model."""
        coordinates = object.__new__(Coordinates)
        coordinates._define(name, base, powers, names)
        return coordinates

    def _define(self, name: str, base: str, powers: Tensor, names: Sequence[str]) -> None:
        self.name, self.base, self.powers = name, base, powers
        forms = {0: "log {}", 1: "{}", -2: "1 / {}²"}
        pairs = zip(powers.tolist(), names, strict=True)
        self.labels = tuple(forms.get(power, f"{{}}^{power:.3g}").format(name) for power, name in pairs)
        self.logarithmic, self._unchanged = self.powers == 0, self.powers == 1
        self._exponents = self.powers.masked_fill(self.logarithmic, 1.0)

    def from_natural(self, natural: Tensor) -> Tensor:
        return torch.where(self.logarithmic, self._logarithm(natural), natural.pow(self._exponents))

    def to_natural(self, theta: Tensor) -> Tensor:
        # The branch not taken must stay finite, or it would turn the gradient into NaN.
        powered = theta.masked_fill(self.logarithmic | self._unchanged, 1.0)
        powered = powered.where(powered >= 0, torch.nan).pow(1 / self._exponents)  # or an even power would fold it
        changed = torch.where(self.logarithmic, theta.masked_fill(~self.logarithmic, 0.0).exp(), powered)
        return torch.where(self._unchanged, theta, changed)

    def log_slope(self, natural: Tensor) -> Tensor:
        """log |d theta / d natural|."""
        return (self.powers - 1) * self._logarithm(natural) + self._exponents.abs().log()

    def interval_to_natural(self, lower: Tensor, upper: Tensor) -> Tensor:
        """(2, p). A reversing power swaps the ends, and an end beyond zero maps to zero or infinity."""
        ends = torch.stack([lower, upper])
        return self.to_natural(ends.where(self.logarithmic | self._unchanged, ends.clamp_min(0))).sort(0).values

    def _logarithm(self, natural: Tensor) -> Tensor:
        return natural.masked_fill(self._unchanged, 1.0).log()


def _named(name: object, parameters: Parameters) -> Tensor:
    match name:
        case "log":
            return (~parameters.positive).double()
        case "natural":
            return torch.ones_like(parameters.current)
        case "precision":
            return parameters.gather(lambda group: -2.0 if group.attribute == "lengthscale" else 1.0)
    raise ArgumentError(
        f'Unknown coordinates {name!r}. Choose "log", "natural" or "precision", or give a power for each name.'
    )


def _raise_to(powers: Tensor, given: Mapping[str, float], parameters: Parameters) -> None:
    for name in most_specific_last(given):
        power, chosen = given[name], parameters.free_elements(name, "coordinates")
        if not (isinstance(power, Real) and (power == 0 or 0.01 <= abs(power) <= _LARGEST_POWER)):
            raise ArgumentError(
                f"The power for {name!r} is {power!r}. Give 0 for the logarithm, or a number from 0.01 to "
                f"{_LARGEST_POWER} in size."
            )
        if power != 1 and (chosen & ~parameters.positive).any():
            raise ArgumentError(f"{name!r} can be negative, so it has no power but 1. Remove it from coordinates=.")
        powers[chosen] = float(power)
