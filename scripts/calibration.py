"""Simulation-based calibration: draw parameters from the prior and data from them, then rank them in the posterior.

Only if the posterior is right are the ranks uniform. The log likelihood is ranked too, because a method that ignored
the data would pass on the parameters alone.
"""

import gpytorch
import scipy.stats
import torch
from torch import Tensor
from torch.distributions import LogNormal, Normal

import torchbvm as bvm
from torchbvm.samplers.contract import Method

SIZE, NOISE = 12, 0.05
CENTRE, SPREAD = [0.0, 0.0, -1.5], [1.0, 1.0, 0.7]  # of the mean, the log outputscale and the log lengthscale
QUANTITIES = ("mean", "outputscale", "lengthscale", "log likelihood")


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(y, NOISE)))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def ranks(method: Method | None, seed: int) -> Tensor:
    """(4,): the posterior probability below the true value of each quantity, for one simulated data set."""
    options = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    truth = torch.randn(3, **options) * torch.tensor(SPREAD) + torch.tensor(CENTRE)
    x = torch.rand(SIZE, **options)
    covariance = (truth[1] - 0.5 * ((x - x[:, None]) / truth[2].exp()).square()).exp() + NOISE * torch.eye(SIZE)
    y = truth[0] + torch.linalg.cholesky(covariance) @ torch.randn(SIZE, **options)
    names = ("mean_module", "covar_module.outputscale", "covar_module.base_kernel")
    priors = zip(names, (Normal, LogNormal, LogNormal), CENTRE, SPREAD, strict=True)
    problem = bvm.Problem(Model(x, y), prior={name: family(*moments) for name, family, *moments in priors})
    points = torch.cat([truth[None], bvm.posterior(problem, method, seed, progress=False).sample(500, seed)])
    values = torch.column_stack([points, problem.log_likelihood(points)])
    return (values[1:] < values[0]).double().mean(0)


def uniformity(all_ranks: Tensor) -> list[float]:
    """Ranks (replicates, 4) to the p-value of Kolmogorov and Smirnov's test for each quantity."""
    return scipy.stats.ks_1samp(all_ranks.numpy(), scipy.stats.uniform.cdf).pvalue.tolist()
