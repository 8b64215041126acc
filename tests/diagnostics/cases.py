"""Problems that deserve a finding, and one that deserves none."""

import functools

import torch
from gpytorch import kernels, means

import torchbvm as bvm
from tests.inference.published import MEAN, drawn, known_noise, normals
from tests.zoo import F64, PlainGP, scaled


def diagnosed(problem, method=None, **options):
    return bvm.diagnose(problem, method, progress=False, **options)


def replicated(count, n=20, lengthscale=0.1, seed=0):
    """Independent draws on one design: much information for a small matrix."""
    pairs = [drawn(n, lengthscale, seed=seed + index) for index in range(count)]
    return pairs[0][0], torch.stack([y for _, y in pairs])


def sound_model():
    """At GPyTorch's default starting values."""
    return PlainGP(*replicated(30), scaled(kernels.RBFKernel())).double()


@functools.cache
def sound_report():
    return diagnosed(bvm.mle(sound_model()).to_model())


def unknown_mean(prior=None):
    """One parameter, whose likelihood is exactly normal."""
    x, y = drawn(20, 0.1)
    model = PlainGP(x, y, kernels.RBFKernel(), likelihood=known_noise(y, 0.1)).double()
    model.covar_module.lengthscale = 0.1
    return bvm.Problem(model, prior=None if prior is None else {MEAN: prior}, fixed=["covar_module"])


def unknown_noise(y, coordinates="log"):
    """One parameter: the variance of independent targets, beyond a known 1."""
    model = PlainGP(torch.arange(y.shape[-1], dtype=F64), y, kernels.RBFKernel(), means.ZeroMean()).double()
    model.covar_module.lengthscale = 0.01
    return bvm.Problem(model, coordinates, fixed=["covar_module"])


def with_variance(n, variance):
    y = normals(n)
    return y * (variance / y.square().mean()).sqrt()


def two_like_terms():
    x = torch.linspace(0, 20, 80, dtype=F64)
    y = 2 * (0.5 * x).sin() + 0.6 * (4 * x).sin() + 0.1 * normals(80)
    return bvm.Problem(
        PlainGP(x, y, scaled(kernels.RBFKernel()) + scaled(kernels.RBFKernel()), means.ZeroMean()).double()
    )
