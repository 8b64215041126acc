"""The distributions of ``prior=`` as data: a family's name and its parameters."""

from typing import NamedTuple

import torch
from gpytorch import priors
from torch import Tensor
from torch.distributions import Distribution

_FAMILIES = {
    "Beta": ("concentration1", "concentration0"),
    "Cauchy": ("loc", "scale"),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "HalfCauchy": ("scale",),
    "HalfNormal": ("scale",),
    "InverseGamma": ("concentration", "rate"),
    "Laplace": ("loc", "scale"),
    "LogNormal": ("loc", "scale"),
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Uniform": ("low", "high"),
    "Weibull": ("scale", "concentration"),
}


class StoredPrior(NamedTuple):
    family: str
    parameters: dict[str, Tensor]

    @staticmethod
    def of(prior: Distribution) -> "StoredPrior | None":
        """None for any other class, even a subclass, whose density is code."""
        for family, names in _FAMILIES.items():
            if type(prior) in (getattr(torch.distributions, family), getattr(priors, f"{family}Prior", None)):
                return StoredPrior(family, {name: getattr(prior, name) for name in names})
        return None

    def distribution(self) -> Distribution | None:
        """None for a family that a later release has added."""
        return getattr(torch.distributions, self.family)(**self.parameters) if self.family in _FAMILIES else None
