"""Large spatial data sets, and a Matérn 3/2 model of them with a constant mean and noise."""

import math
from pathlib import Path

import gpytorch
import numpy as np
import torch
from torch import Tensor

ARGO = Path(__file__).resolve().parents[2] / "shared" / "data" / "argo_north_pacific.csv"
LENGTHSCALE, NOISE, _WAVES = 0.1, 0.09, 4000


class Spatial(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=1.5))
        self.double()

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def data(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Inputs (n, 2) and targets (n,): "argo", or as in "field-10000" that many points of a simulated field."""
    if name == "argo":
        table = np.loadtxt(ARGO, delimiter=",", skiprows=1)
        return table[:, :2].copy(), table[:, 3].copy()
    # A sum of random waves from the kernel's spectrum, so that the data owe nothing to either contender.
    rng, count = np.random.default_rng(0), int(name.removeprefix("field-"))
    frequencies = rng.standard_normal((2, _WAVES)) / LENGTHSCALE / np.sqrt(rng.chisquare(3, _WAVES) / 3)
    x, phases = rng.random((count, 2)), rng.uniform(0, 2 * math.pi, _WAVES)
    field = np.concatenate([np.cos(part @ frequencies + phases).sum(1) for part in np.array_split(x, count // 500 + 1)])
    return x, math.sqrt(2 / _WAVES) * field + math.sqrt(NOISE) * rng.standard_normal(count)


def model(name: str) -> Spatial:
    return Spatial(*map(torch.as_tensor, data(name)))
