"""Bayesian optimisation that averages over the hyperparameters. It uses CUDA if there is any.

python examples/bayesian_optimisation.py --dimension 10 --observations 40 --steps 20
"""

import argparse

import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Levy
from botorch.utils.sampling import draw_sobol_samples

import torchbvm as bvm

# Choosing a point needs less precision than quoting an interval does.
METHOD = bvm.Importance(ess=256, min_ess=100)


def main(dimension: int, observations: int, steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    function = Levy(dimension, noise_std=0.1, negate=True).to(device)  # its maximum is 0
    x = draw_sobol_samples(function.bounds, observations, 1)[:, 0]
    y = function(x)[:, None]

    posterior = None
    for step in range(1, steps + 1):
        model = SingleTaskGP(x, y, input_transform=Normalize(dimension, bounds=function.bounds))
        posterior = bvm.posterior(model, METHOD, seed=step, progress=False, start=posterior)
        if not posterior.converged:
            print(f"Going on with a rough posterior: {posterior.reason}.")
        # A rough posterior costs at most one poor choice of point, which is no reason to stop.
        acquisition = qLogNoisyExpectedImprovement(posterior.to_botorch(strict=False), x)
        point, _ = optimize_acqf(acquisition, function.bounds, q=1, num_restarts=4, raw_samples=128)
        x, y = torch.cat([x, point]), torch.cat([y, function(point)[:, None]])
        print(
            f"step {step:3}: {y[-1, 0]:8.3f}, best so far {y.max():8.3f} ({posterior.evaluations:,} likelihood values)"
        )
    print("The best observation is at", x[y.argmax()].cpu().numpy().round(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimension", type=int, default=3)
    parser.add_argument("--observations", type=int, default=10, help="before the first step")
    parser.add_argument("--steps", type=int, default=15)
    main(**vars(parser.parse_args()))
