"""The files in `files/`, which stand for those that users have kept, and the model that they came from.

``python -m tests.interop.kept`` writes any that are missing. Once a release has been made, never delete one.
"""

from pathlib import Path

import torch
from gpytorch import kernels, means

import torchbvm as bvm
from tests.zoo import F64, PlainGP, scaled

FILES = Path(__file__).parent / "files"
LENGTHSCALE, OUTPUTSCALE, NOISE = "covar_module.base_kernel.lengthscale", "covar_module.outputscale", "likelihood.noise"


def model(kernel=kernels.RBFKernel):
    x = torch.arange(16, dtype=F64) / 15
    y = (7 * x).sin() + 0.3 * (1000 * x.square()).sin()
    return PlainGP(x, y, scaled(kernel()), means.ZeroMean()).double()


def problem(given=None, **changes):
    prior = {LENGTHSCALE: bvm.Box(0.05, 1.0), NOISE: torch.distributions.Gamma(2.0, 20.0)}
    options = {"coordinates": bvm.Powers({NOISE: 0.5}), "prior": prior, "fixed": [OUTPUTSCALE]}
    return bvm.Problem(given or model(), **options | changes)


def posterior():
    return bvm.posterior(problem(), bvm.Importance(60), progress=False)


RESULTS = {
    "report": lambda: bvm.diagnose(posterior(), progress=False),
    "bootstrap": lambda: bvm.bootstrap(posterior(), 4, progress=False),
    "simulation": lambda: bvm.simulate(problem(), [8], 2, method=bvm.Importance(60), progress=False),
}

if __name__ == "__main__":
    for name, compute in RESULTS.items():
        if not (path := FILES / f"{name}-1.safetensors").exists():
            bvm.save(compute(), path)
            print(f"Wrote {path}")
