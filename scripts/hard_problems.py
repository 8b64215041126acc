"""Posteriors that are hard to compute: skewed, with plateaus, funnels, several modes or many parameters.

Each comes with the default flat boxes or with log-normal priors. The regression data sets are CSV files from the UCI
repository (CC BY 4.0), with a header and the response last: yacht (Gerritsma, Onnink and Versluis 1981), concrete
(Yeh 1998) and airfoil (Brooks, Pope and Marcolini 1989).
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import gpytorch
import numpy as np
import torch
from gpytorch import kernels, means
from torch import Tensor
from torch.distributions import LogNormal, Normal

import torchbvm as bvm


class Regression(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: kernels.Kernel, mean: means.Mean | None = None) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = mean or means.ConstantMean()
        self.covar_module = kernels.ScaleKernel(kernel)
        self.double()

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def _ard(x: np.ndarray, y: np.ndarray) -> Regression:
    x, y = (x - x.min(0)) / np.ptp(x, axis=0), (y - y.mean()) / y.std()
    return Regression(torch.tensor(x), torch.tensor(y), kernels.MaternKernel(ard_num_dims=x.shape[1]))


def _from_file(name: str, rows: int, folder: Path) -> Regression:
    table = np.random.default_rng(0).permutation(np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1))[:rows]
    return _ard(table[:, :-1], table[:, -1])


def _waves(n: int, d: int, relevant: int) -> Regression:
    rng = np.random.default_rng(d)
    x = rng.random((n, d))
    return _ard(x, np.sin(x[:, :relevant] * np.geomspace(6, 2, relevant)).sum(1) + 0.2 * rng.standard_normal(n))


def _two_modes() -> Regression:
    """Signal with a short lengthscale, or nothing but noise."""
    rng = np.random.RandomState(0)
    x = rng.uniform(0, 5, 20)
    y = 0.5 * np.sin(3 * x) + rng.normal(0, 0.5, 20)
    return Regression(torch.tensor(x), torch.tensor(y), kernels.RBFKernel(), means.ZeroMean())


def _boundary() -> Regression:
    """A random walk observed without noise, whose estimated noise ends on GPyTorch's floor."""
    y = 0.2 * np.random.default_rng(1).standard_normal(40).cumsum()
    return Regression(torch.linspace(0, 1, 40).double(), torch.tensor(y), kernels.MaternKernel(0.5), means.ZeroMean())


FROM_FILES: dict[str, Callable[..., Regression]] = {
    "yacht": functools.partial(_from_file, "yacht", 100),
    "concrete-40": functools.partial(_from_file, "concrete", 40),
    "concrete-150": functools.partial(_from_file, "concrete", 150),
    "airfoil": functools.partial(_from_file, "airfoil", 100),
}
GENERATED: dict[str, Callable[[], Regression]] = {
    "funnel": functools.partial(_waves, 40, 1, 1),
    "irrelevant-input": functools.partial(_waves, 50, 3, 2),
    "two-modes": _two_modes,
    "boundary": _boundary,
    "twenty-parameters": functools.partial(_waves, 80, 17, 3),
}
PRIORS = ("flat", "log-normal")


def hard_problem(name: str, prior: str, folder: Path | None = None) -> bvm.Problem:
    model = GENERATED[name]() if name in GENERATED else FROM_FILES[name](folder)
    if prior == "flat":
        return bvm.Problem(model)
    columns = model.train_inputs[0].shape[-1]
    priors = {
        "covar_module.base_kernel": LogNormal(math.log(math.sqrt(columns) / 2), 1.5),
        "covar_module.outputscale": LogNormal(0.0, 1.5),
        "likelihood.noise": LogNormal(-4.0, 2.0),
    }
    constant = {"mean_module": Normal(0.0, 1.0)} if isinstance(model.mean_module, means.ConstantMean) else {}
    return bvm.Problem(model, prior=priors | constant)
