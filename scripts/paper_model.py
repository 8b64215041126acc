"""The model of Zaitsev, Burnaev and Spokoiny: a squared-exponential kernel of amplitude 1, with known noise.

Its parameters are the precisions 1 / lengthscale², with a flat prior.
"""

import gpytorch
import torch
from torch import Tensor

import torchbvm as bvm

SIZES = (10, 20, 50, 100, 200, 500)
NOISE, PRECISION, LEAST, GREATEST = 0.01, 10.0, 0.1, 100.0


class PaperModel(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor) -> None:
        noise = torch.full_like(x[:, 0], NOISE)
        super().__init__(x, torch.zeros_like(noise), gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.kernel = gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[-1]).double()

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))


def paper_problem(
    coordinates: str = "precision",
    dimension: int = 1,
    precision: float = PRECISION,
    least: float = LEAST,
    device: str | None = None,
) -> bvm.Problem:
    """Its inputs only mark out the unit cube and, for an expanding design, the density of 50 points."""
    model = PaperModel(torch.linspace(0, 1, 50, dtype=torch.float64)[:, None].repeat(1, dimension))
    model.kernel.lengthscale = torch.tensor(precision**-0.5, dtype=torch.float64)
    return bvm.Problem(model, coordinates, {"kernel.lengthscale": bvm.Box(GREATEST**-0.5, least**-0.5)}, device=device)
