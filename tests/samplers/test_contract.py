"""What every method promises, against closed forms and a published posterior."""

import math

import pyro
import pytest
import scipy.special
import scipy.stats
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from torch.distributions import Distribution, InverseGamma

import torchbvm as bvm
from tests.model.more_models import plain
from tests.model.oracles import fingerprint
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.zoo import F64, PlainGP, sample_data, scaled

METHODS = {
    "default": None,
    "Grid": bvm.Grid(),
    "Importance": bvm.Importance(),
    "NUTS": bvm.NUTS(draws=100),
    "HMC": bvm.HMC(draws=100),
    "BatchedHMC": bvm.BatchedHMC(),
}
QUICK = METHODS | {
    "Grid": bvm.Grid(1e-2),
    "Importance": bvm.Importance(100),
    "NUTS": bvm.NUTS(32, chains=2, warmup=4),
    "HMC": bvm.HMC(32, chains=2, warmup=4),
    "BatchedHMC": bvm.BatchedHMC(32, chains=2, warmup=4),
}
NAMED = [name for name in METHODS if name != "default"]
SHAPE, RATE = 3.0, 2.0


def run(problem, method, seed=0):
    return bvm.posterior(problem, method, seed, progress=False)


def assert_within_errors(value, error, expected, floor=1e-8):
    assert ((value - torch.as_tensor(expected).to(value)).abs() <= 4.5 * error + floor).all(), (value, error, expected)


def pure_scale(mean, device="cpu", **prior):
    """y ~ N(mean, s R) with an inverse gamma prior on s, the targets, and R."""
    x, y = sample_data(12)
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=constraints.Positive()).double()
    kernel = scaled(kernels.MaternKernel(0.5)).double()
    likelihood.noise, kernel.base_kernel.lengthscale = torch.tensor(1e-15, dtype=F64), torch.tensor(0.25, dtype=F64)
    prior["covar_module.outputscale"] = InverseGamma(SHAPE, RATE)
    model = PlainGP(x, y, kernel, mean, likelihood)
    problem = bvm.Problem(model, prior=prior, fixed=["likelihood", "covar_module.base_kernel"], device=device)
    return problem, y, (-4 * (x - x.T).abs()).exp()


def inverse_gamma_update(count, squares, correlation):
    """The posterior's shape and rate, and the log evidence."""
    shape, rate = SHAPE + count / 2, RATE + float(squares) / 2
    log_normaliser = SHAPE * math.log(RATE) - math.lgamma(SHAPE) - shape * math.log(rate) + math.lgamma(shape)
    return shape, rate, log_normaliser - 0.5 * (count * math.log(2 * math.pi) + float(correlation.logdet()))


@pytest.mark.parametrize("method", METHODS)
def test_the_posterior_of_a_pure_scale(method, device):
    problem, y, correlation = pure_scale(means.ZeroMean(), device)
    shape, rate, log_evidence = inverse_gamma_update(len(y), y @ correlation.inverse() @ y, correlation)
    result = run(problem, METHODS[method])
    assert result.converged
    assert result.method == method.replace("default", "Grid")
    assert (result.mean.dtype, result.mean.device, result.covariance.shape) == (F64, device, (1, 1))
    assert_within_errors(result.mean, result.mcse, torch.tensor(math.log(rate) - scipy.special.digamma(shape)))
    assert_within_errors(*result.points.estimate(result.points.covariances), scipy.special.polygamma(1, shape))
    assert_within_errors(result.log_evidence, result.log_evidence_error, torch.tensor(log_evidence, dtype=F64))
    assert result.mcse.item() < 0.07 * result.covariance.sqrt().item()

    levels = torch.tensor([0.05, 0.5, 0.95], dtype=F64)
    reached = scipy.stats.invgamma(shape, scale=rate).cdf(result.quantile(levels)[:, 0].exp().cpu())
    size = 300 if result.points.random else 10**6  # below what the checks allow, and a grid's interpolation
    assert_within_errors(torch.tensor(reached), (levels * (1 - levels) / size).sqrt(), levels)
    draws = result.sample(400)
    assert draws.shape == (400, 1)
    assert_within_errors(draws.mean(0), draws.std(0) / 20, result.mean)


@pytest.mark.parametrize("method", METHODS)
def test_the_funnel_of_a_mean_and_a_scale(method):
    """Under a flat prior the mean is Student-t about its generalised least squares estimate."""
    problem, y, correlation = pure_scale(means.ConstantMean(), mean_module=bvm.Box(-500.0, 500.0))
    precision = correlation.inverse()
    centre = precision.sum(0) @ y / precision.sum()
    shape, rate, log_evidence = inverse_gamma_update(len(y) - 1, (y - centre) @ precision @ (y - centre), correlation)
    result = run(problem, METHODS[method])
    assert result.converged
    assert_within_errors(result.mean, result.mcse, [centre, math.log(rate) - scipy.special.digamma(shape)], 1e-6)
    covariance = torch.tensor([rate / (shape - 1) / precision.sum(), scipy.special.polygamma(1, shape).item()]).diag()
    assert_within_errors(*result.points.estimate(result.points.covariances), covariance, 1e-6)
    log_evidence -= 0.5 * precision.sum().log() + math.log(1000)
    assert_within_errors(result.log_evidence, result.log_evidence_error, log_evidence, 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_posteriordb_gp_regr(method, dataset):
    data = dataset("gp_pois_regr")
    kernel = scaled(kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(25.0, 4.0)))
    kernel.register_prior("amplitude_prior", priors.HalfNormalPrior(2.0), lambda m: m.outputscale.sqrt())
    likelihood = likelihoods.GaussianLikelihood(priors.HalfNormalPrior(1.0), constraints.Positive())
    result = run(PlainGP(data["x"], data["y"], kernel, means.ZeroMean(), likelihood), METHODS[method])
    published = (result.points.points * torch.tensor([1.0, 0.5, 1.0])).exp()  # sigma, alpha and rho
    mean, error = result.points.estimate(result.points.weights @ published)
    assert result.converged
    # A fine quadrature's figures, then those of the database's own draws with their errors.
    assert_within_errors(mean, error * result.points.random, [1.831686, 2.438096, 6.893429], 5e-5)
    assert_within_errors(mean, error.hypot(torch.tensor([0.005, 0.0078, 0.0128]).double()), [1.8287, 2.4424, 6.8743])
    assert_within_errors(result.log_evidence, result.log_evidence_error * result.points.random, -27.555456, 5e-5)


@pytest.mark.parametrize("method", QUICK)
def test_a_seed_decides_everything_and_nothing_else_changes(method, ordered_sums):
    model = plain(mean=means.ZeroMean())

    def state():
        return (
            global_state(),
            fingerprint(model),
            Distribution._validate_args,
            pyro.distributions.is_validation_enabled(),
        )

    Distribution.set_default_validate_args(False)  # at odds with Pyro's own setting
    try:
        before = state()
        first, again, other = (run(model, QUICK[method], seed) for seed in (1, 1, 2))
        assert state() == before
    finally:
        Distribution.set_default_validate_args(True)
    assert first.points.points.equal(again.points.points)
    assert first.mean.equal(other.mean) == (method == "Grid")


@pytest.mark.parametrize("method", NAMED)
def test_the_surroundings_change_nothing(method, ordered_sums):
    model = plain()
    usual = run(bvm.Problem(model, fixed="likelihood"), QUICK[method])
    for name in ("inference_mode", "meta_by_default", "float64_by_default"):
        with SURROUNDINGS[name]():
            result = run(bvm.Problem(model, fixed="likelihood"), QUICK[method])
            answers = result.mean, result.quantile(0.3), result.sample(2)
        torch.testing.assert_close(answers, (usual.mean, usual.quantile(0.3), usual.sample(2)))


class FailingKernel(kernels.RBFKernel):
    """Not positive definite beyond a lengthscale."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, x1, x2, **options):
        return super().forward(x1, x2, **options) * torch.where(self.lengthscale > self.limit, -math.inf, 1.0)


@pytest.mark.parametrize("method", NAMED)
def test_a_failed_factorisation_rejects_one_point(method):
    def problem(kernel):
        return bvm.Problem(plain(scaled(kernel), n=40), fixed=["likelihood", "mean_module"])

    whole = run(problem(kernels.RBFKernel()), bvm.Grid())
    limit = whole.quantile(0.7)[1].exp().item()
    cut = run(problem(FailingKernel(limit)), METHODS[method] if method != "Grid" else bvm.Grid(1e-2))
    assert cut.points.points[:, 1].max() <= math.log(limit)
    assert_within_errors(cut.log_evidence, cut.log_evidence_error, whole.log_evidence + math.log(0.7), 0.01)
    assert not cut.converged
    assert "singular" in cut.reason


class IndefiniteKernel(FailingKernel):
    """Fails with finite numbers, which leave finite nonsense in the factor."""

    def forward(self, x1, x2, **options):
        flipped = (self.lengthscale > self.limit) & (x1 == x1.max()) & (x2 == x2.max()).mT
        return kernels.RBFKernel.forward(self, x1, x2, **options) - 1e6 * flipped


def test_failures_in_the_bulk_are_noticed_with_a_free_mean():
    limit = run(plain(n=40), None).quantile(0.7)[-1].exp().item()
    assert "singular" in run(plain(scaled(IndefiniteKernel(limit)), n=40), None).reason
