"""What standard_errors costs on this machine's processor, beside one step of the optimiser."""

import statistics
import time
import timeit

import gpytorch
import torch

import torchbvm as bvm


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def milliseconds(observations, dtype):
    """Of a step, and of the standard errors."""
    x = torch.rand(observations, dtype=dtype)
    y = (6 * x).sin() + 0.2 * torch.randn_like(x)
    model = GP(x, y).to(dtype)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)

    def step():
        optimiser.zero_grad()
        (-objective(model(x), y)).backward()
        optimiser.step()

    jobs = step, lambda: bvm.standard_errors(model)
    return [1e3 * statistics.median(timeit.repeat(job, timer=time.process_time, repeat=21, number=1)) for job in jobs]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| n | Model | One step | `standard_errors` | Ratio |\n|---|---|---|---|---|")
    for n in (100, 1000):
        for name in ("float32", "float64"):
            step, errors = milliseconds(n, getattr(torch, name))
            print(f"| {n:,} | {name} | {step:.3g} ms | {errors:.3g} ms | {errors / step:.1f} |")
