"""Models, data that they fit or do not, and how often the model check tells."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import gpytorch
import numpy as np
import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor

import torchbvm as bvm
from torchbvm.diagnostics.model_check import LEVEL, checked
from torchbvm.inference.mle import estimates
from torchbvm.model.variants import scaled_to, with_likelihood

type Noise = Callable[[np.random.Generator, np.ndarray, int], np.ndarray]  # for inputs (n,) and a number of data sets

NOISE = 0.05


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, kernel: Kernel, lengthscale: float = 1.0, noise: float = NOISE) -> None:
        super().__init__(x, torch.zeros_like(x), gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), ScaleKernel(kernel)
        self.double()
        self.covar_module.outputscale, kernel.lengthscale, self.likelihood.noise = 1.0, lengthscale, noise

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def normal(rng: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
    return rng.standard_normal((count, len(x)))


def student(rng: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
    return rng.standard_t(3, (count, len(x))) / 3**0.5


def uneven(rng: np.random.Generator, x: np.ndarray, count: int) -> np.ndarray:
    return normal(rng, x, count) * (0.5 + x / x.max())


ROUGH, MIDDLING = partial(MaternKernel, 0.5), partial(MaternKernel, 1.5)
CASES: dict[str, tuple[Callable[[], Kernel], Callable[[], Kernel], Noise]] = {  # the model, the truth and its noise
    "right: RBF": (RBFKernel, RBFKernel, normal),
    "right: Matérn 1/2": (ROUGH, ROUGH, normal),
    "right: Matérn 3/2": (MIDDLING, MIDDLING, normal),
    "RBF for Matérn 1/2": (RBFKernel, ROUGH, normal),
    "RBF for Matérn 3/2": (RBFKernel, MIDDLING, normal),
    "Matérn 1/2 for RBF": (ROUGH, RBFKernel, normal),
    "Student noise, 3 degrees of freedom": (RBFKernel, RBFKernel, student),
    "noise that triples across the inputs": (RBFKernel, RBFKernel, uneven),
}


@torch.no_grad()
def failures(case: str, size: int, count: int, seed: int = 0) -> float:
    """The share of data sets that fail. There are ten points for each lengthscale."""
    (kernel, true_kernel, noise), rng = CASES[case], np.random.default_rng([seed, size])
    x = torch.from_numpy(rng.random(size) * size / 10)
    signal = Model(x, true_kernel()).covar_module(x).to_dense() + 1e-9 * torch.eye(size)
    y = torch.from_numpy(rng.standard_normal((count, size))) @ torch.linalg.cholesky(signal).T
    columns = (y + NOISE**0.5 * torch.from_numpy(noise(rng, x.numpy(), count)))[:, None, :, None]
    problem = scaled_to(bvm.Problem(Model(x, kernel())), columns[:16].movedim(0, -1).flatten(2))
    p_values = []
    for number, part in enumerate(columns.split(20)):  # each with its own simulated reference
        batch = with_likelihood(problem, replace(problem.natural_likelihood, columns=part))
        p_values.append(checked(batch, estimates(batch).summits.natural, number).p_value)
    return float((torch.cat(p_values) <= LEVEL).double().mean())
