"""The models of published fits and of worked examples, at GPyTorch's default starting values."""

import torch
from gpytorch import constraints, kernels, likelihoods, means, priors

import torchbvm as bvm
from tests.zoo import F64, PlainGP, scaled

X = torch.tensor([0.0, 0.2, 0.5, 0.7, 1.0], dtype=F64)
Y = torch.tensor([0.3, 1.1, 0.8, -0.4, -0.9], dtype=F64)
NOISE, MEAN = "likelihood.noise", "mean_module.constant"
OUTPUTSCALE, LENGTHSCALE = "covar_module.outputscale", "covar_module.base_kernel.lengthscale"


def known_noise(y, variance):
    return likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(y, variance))


def five_points():
    """One parameter, 1 / lengthscale², with a flat prior on [1, 100]."""
    model = PlainGP(X, Y, kernels.RBFKernel(), means.ZeroMean(), known_noise(Y, 0.01))
    return bvm.Problem(model, coordinates="precision", prior={"covar_module.lengthscale": bvm.Box(0.1, 1.0)})


def posteriordb(data):
    kernel = scaled(kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(25.0, 4.0)))
    kernel.register_prior("amplitude_prior", priors.HalfNormalPrior(2.0), lambda m: m.outputscale.sqrt())
    likelihood = likelihoods.GaussianLikelihood(priors.HalfNormalPrior(1.0), constraints.Positive())
    return PlainGP(data["x"], data["y"], kernel, means.ZeroMean(), likelihood)


def spatial(data, smoothness, mean=None):
    return PlainGP(torch.stack([data["x"], data["y"]], 1), data["z"], scaled(kernels.MaternKernel(smoothness)), mean)


def noisy_sine(data):
    return PlainGP(data["x"], data["y"], scaled(kernels.RBFKernel()), means.ZeroMean())


def drawn(n, lengthscale, noise=0.1, seed=0):
    """Inputs (n,) on the unit interval, and targets (n,) from a GP with an RBF kernel."""
    x = torch.linspace(0, 1, n, dtype=F64)
    covariance = (-0.5 * ((x[:, None] - x) / lengthscale).square()).exp() + noise * torch.eye(n, dtype=F64)
    return x, torch.linalg.cholesky(covariance) @ normals(n, seed=seed)


def normals(*shape, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed))


def by_name(result, values):
    return dict(zip(result.names, values.tolist(), strict=True))
