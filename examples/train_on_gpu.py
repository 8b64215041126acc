"""An ordinary GPyTorch training loop that logs standard errors. It uses CUDA if there is any.

python examples/train_on_gpu.py --observations 2000 --steps 200
"""

import argparse

import gpytorch
import torch

import torchbvm as bvm


class GP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=2))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def main(observations, steps):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = 10 * torch.rand(observations, 2, device=device)
    y = (2 * x[:, 0]).sin() + x[:, 1].cos() + 0.2 * torch.randn(observations, device=device)

    model = GP(x, y).to(device)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        loss = -objective(model(x), y)
        loss.backward()
        optimiser.step()
        if step % 25 == 0 or step == steps:
            logged = bvm.standard_errors(model)  # ready for wandb.log(logged)
            print(
                f"step {step:4}: noise {logged['value/likelihood.noise']:.4f} "
                f"± {logged['standard_error/likelihood.noise']:.4f}, "
                f"{logged['distance_to_maximum']:.1f} standard errors from a maximum"
            )
            if logged["distance_to_maximum"] < 0.5:  # further steps would change little that the data can tell
                break
    print(bvm.diagnose(model))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=400)
    parser.add_argument("--steps", type=int, default=300)
    main(**vars(parser.parse_args()))
