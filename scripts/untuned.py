"""Models that the library was not tuned to: their timings show whether the speed comes from the general path."""

from collections.abc import Callable

import gpytorch
import torch
from gpytorch.models import ExactGP
from hard_problems import Regression
from series import co2_model
from torch import Tensor
from workloads import Model, Workload, data


class CauchyKernel(gpytorch.kernels.Kernel):
    """1 / (1 + r²), written as a user would."""

    has_lengthscale = True

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: object) -> Tensor:
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag=diag, square_dist=True))


class MultitaskModel(ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        tasks = y.shape[-1]
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(tasks, has_global_noise=False))
        self.mean_module = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), tasks)
        self.covar_module = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.RBFKernel(), tasks, rank=1)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultitaskMultivariateNormal:
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def botorch_model() -> ExactGP:
    """BoTorch's default model on 100 points in 20 dimensions, six of which matter."""
    # Importing BoTorch changes GPyTorch's global settings, so the other models must not pay for it.
    from botorch.models import SingleTaskGP
    from botorch.test_functions import Hartmann

    generator = torch.Generator().manual_seed(0)
    x = torch.rand(100, 20, dtype=torch.float64, generator=generator)
    y = Hartmann(dim=6)(x[:, :6]) + 0.05 * torch.randn(100, dtype=torch.float64, generator=generator)
    return SingleTaskGP(x, y[:, None])


def custom_kernel_model(n: int = 200) -> ExactGP:
    """A kernel that GPyTorch lacks, with no priors, in two dimensions."""
    return Regression(*map(torch.as_tensor, data(Workload(n, 2, matern=True))), CauchyKernel(ard_num_dims=2))


def multitask_model() -> ExactGP:
    """Two correlated outputs at 75 inputs, with no priors."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(75, 1, dtype=torch.float64, generator=generator)
    shared = torch.sin(12 * x)
    signal = torch.cat([shared + 0.4 * torch.cos(7 * x), 0.7 * shared - 0.5 * torch.sin(9 * x + 1)], -1)
    y = signal + 0.1 * torch.randn(75, 2, dtype=torch.float64, generator=generator)
    with torch.random.fork_rng(devices=[]):  # GPyTorch starts the task covariance at random
        torch.manual_seed(0)
        return MultitaskModel(x, y).double()


def large_model() -> ExactGP:
    """The workloads' model with n = 2,000 and d = 3."""
    return Model(Workload(2000, 3, matern=True))


UNTUNED: dict[str, Callable[[], ExactGP]] = {
    "co2": lambda: co2_model().with_priors(),
    "co2-flat": co2_model,
    "botorch20": botorch_model,
    "custom": custom_kernel_model,
    "multitask": multitask_model,
    "n2000": large_model,
}
