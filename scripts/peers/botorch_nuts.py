"""BoTorch's fully Bayesian model, which NumPyro fits, and the plain model with the same posterior."""

import math
import time

import jax
import torch
from botorch.fit import fit_fully_bayesian_model_nuts
from botorch.models import SingleTaskGP
from botorch.models.fully_bayesian import FullyBayesianSingleTaskGP
from botorch.models.transforms import Standardize
from botorch.models.utils.gpytorch_modules import MIN_INFERRED_NOISE_LEVEL
from gpytorch import constraints, kernels, likelihoods, means, priors
from numpyro.infer.util import log_density
from torch import Tensor

import torchbvm as bvm


def fit(x: Tensor, y: Tensor, **options: int) -> tuple[FullyBayesianSingleTaskGP, float, float]:
    """With the seconds spent compiling, and the other seconds."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, start: float, end: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):  # tracing, lowering and compiling
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    start = time.perf_counter()
    model = FullyBayesianSingleTaskGP(x, y, outcome_transform=Standardize(1))
    fit_fully_bayesian_model_nuts(model, disable_progbar=True, **options)
    seconds = time.perf_counter() - start
    jax.monitoring.unregister_event_time_span_listener(listen)
    compiling, reached = 0.0, 0.0
    for start, end in sorted(spans):  # they nest
        compiling, reached = compiling + max(0.0, end - max(start, reached)), max(reached, end)
    return model, compiling, seconds - compiling


def same_model(x: Tensor, y: Tensor) -> SingleTaskGP:
    """Matérn 5/2 with no outputscale, and a Gamma prior on what the noise has above its floor."""
    d, floor = x.shape[-1], MIN_INFERRED_NOISE_LEVEL
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=constraints.GreaterThan(floor))
    likelihood.register_prior("excess", priors.GammaPrior(0.9, 10.0), lambda module: module.noise - floor)
    lengthscale = priors.LogNormalPrior(math.sqrt(2) + math.log(d) / 2, math.sqrt(3))
    return SingleTaskGP(
        x,
        y,
        likelihood=likelihood,
        covar_module=kernels.MaternKernel(ard_num_dims=d, lengthscale_prior=lengthscale),
        mean_module=means.ConstantMean(constant_prior=priors.NormalPrior(0.0, 1.0)),
    ).to(torch.float64)


@torch.no_grad()
def require_same_posterior(fitted: FullyBayesianSingleTaskGP, x: Tensor, y: Tensor) -> None:
    """At its draws, its log density and that of `same_model` differ by a constant, to float32's precision."""
    problem, gaps = bvm.Problem(same_model(x, y)), []
    draws = fitted.likelihood.noise[:, 0], fitted.mean_module.constant, fitted.covar_module.lengthscale[:, 0]
    for excess, mean, lengthscale in zip(*draws, strict=True):
        values = {"noise": excess.numpy(), "mean": mean.detach().numpy(), "lengthscale": lengthscale.numpy()}
        natural = torch.hstack([excess + MIN_INFERRED_NOISE_LEVEL, mean, lengthscale])
        registered = problem.model_at(natural).named_priors()
        ours = problem.log_likelihood(problem.from_natural(natural))
        ours = ours + sum(prior.log_prob(closure(module)).sum() for _, module, prior, closure, _ in registered)
        gaps.append(float(ours) - float(log_density(fitted.pyro_model.sample, (), {}, values)[0]))
    assert max(gaps) - min(gaps) < 0.05, f"the posteriors differ: {gaps}"
