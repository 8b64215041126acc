"""Two real time series, from the copies that statsmodels ships, and a GPyTorch model for each.

Mauna Loa CO2: Keeling and Whorf (2004), Scripps Institution of Oceanography and CDIAC.
Flow of the Nile at Aswan: Cobb (1978), Biometrika 65, 243-251.
"""

import math

import gpytorch
import torch
from gpytorch.kernels import Kernel, MaternKernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel
from statsmodels.datasets import co2, nile
from torch import Tensor

# Medians in years and ppm², and the standard deviations of the logarithms.
CO2_PRIORS = {
    "likelihood.noise_covar.noise": (0.05, 2.0),
    "trend.outputscale": (1000.0, 2.0),
    "trend.base_kernel.lengthscale": (50.0, 0.7),
    "seasons.outputscale": (5.0, 2.0),
    "seasons.base_kernel.kernels.0.lengthscale": (50.0, 1.0),
    "seasons.base_kernel.kernels.1.lengthscale": (1.0, 1.0),
    "irregularities.outputscale": (0.5, 1.5),
    "irregularities.base_kernel.lengthscale": (2.0, 0.7),
    "irregularities.base_kernel.alpha": (1.0, 1.5),
    "weather.outputscale": (0.05, 1.5),
    "weather.base_kernel.lengthscale": (0.1, 0.7),
}


class NileModel(gpytorch.models.ExactGP):
    """A level that wanders about a constant, seen through noise."""

    def __init__(self, years: Tensor, flow: Tensor) -> None:
        super().__init__(years, flow, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(MaternKernel(nu=0.5))

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class CO2Model(gpytorch.models.ExactGP):
    """The kernel of Rasmussen and Williams (2006), section 5.4.3, at its published values: 11 free parameters."""

    def __init__(self, years: Tensor, anomaly: Tensor) -> None:
        super().__init__(years, anomaly, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ZeroMean()
        # GPyTorch's periodic lengthscale is the square of the book's.
        yearly = PeriodicKernel().double().initialize(lengthscale=1.3**2, period_length=1.0)
        yearly.raw_period_length.requires_grad_(False)
        self.trend = _scaled(66.0, _rbf(67.0))
        self.seasons = _scaled(2.4, _rbf(90.0) * yearly)
        self.irregularities = _scaled(0.66, RQKernel().double().initialize(lengthscale=1.2, alpha=0.78))
        self.weather = _scaled(0.18, _rbf(1.6 / 12))
        self.likelihood.double().initialize(noise=0.19**2)

    def with_priors(self) -> "CO2Model":
        """Wide log-normal ones. Without them the terms can trade roles, and the posterior has a peak for each way."""
        for name, (median, spread) in CO2_PRIORS.items():
            path, _, attribute = name.rpartition(".")
            prior = gpytorch.priors.LogNormalPrior(math.log(median), spread)
            self.get_submodule(path).register_prior(f"{attribute}_prior", prior, attribute)
        return self

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        covariance = self.trend(x) + self.seasons(x) + self.irregularities(x) + self.weather(x)
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), covariance)


def nile_model() -> NileModel:
    """The yearly flow from 1871 to 1970 in 10⁸ m³, not standardised, at GPyTorch's default starting values."""
    table = nile.load().data
    return NileModel(torch.tensor(table["year"].to_numpy()), torch.tensor(table["volume"].to_numpy())).double()


def co2_model() -> CO2Model:
    """The 521 monthly means from 1958 to 2001 in ppm, less their average."""
    monthly = co2.load().data["co2"].resample("MS").mean().dropna()
    years = torch.tensor((monthly.index.year + (monthly.index.month - 1) / 12).to_numpy())
    return CO2Model(years, torch.tensor((monthly - monthly.mean()).to_numpy()))


def _rbf(lengthscale: float) -> Kernel:
    return RBFKernel().double().initialize(lengthscale=lengthscale)


def _scaled(amplitude: float, kernel: Kernel) -> Kernel:
    return ScaleKernel(kernel).double().initialize(outputscale=amplitude**2)
