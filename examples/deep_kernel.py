"""Standard errors for a deep kernel's Gaussian process, with its network held fixed. It uses CUDA if there is any.

The errors take the learned features as known, so they leave out the network's own uncertainty and any overfitting.
"""

import argparse

import gpytorch
import torch

import torchbvm as bvm


class DeepKernelGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.network = torch.nn.Sequential(torch.nn.Linear(x.shape[1], 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        features = self.network(x)
        return gpytorch.distributions.MultivariateNormal(self.mean_module(features), self.covar_module(features))


def main(observations, steps):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x = torch.randn(observations, 8, device=device)
    y = (x[:, 0] + x[:, 1]).sin() + 0.3 * torch.randn(observations, device=device)

    model = DeepKernelGP(x, y).to(device)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    others = [parameter for name, parameter in model.named_parameters() if not name.startswith("network.")]
    optimiser = torch.optim.Adam([{"params": model.network.parameters(), "lr": 0.002}, {"params": others}], lr=0.1)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        loss = -objective(model(x), y)
        loss.backward()
        optimiser.step()
        if step % 25 == 0 or step == steps:
            logged = bvm.standard_errors(model, fixed="network")  # the optimiser still trains it
            print(f"step {step:4}: {logged['distance_to_maximum']:.1f} standard errors from a maximum")
    for key, value in logged.items():
        print(f"{key:52}{value:8.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=400)
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
