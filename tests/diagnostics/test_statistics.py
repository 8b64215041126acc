"""The theorem's statistics against high-precision values, closed forms, and each other across methods."""

import functools
import math

import pytest
import scipy.integrate
import scipy.stats
import torch
from gpytorch import kernels, means
from torch.distributions import Gamma, MultivariateNormal, Normal

import torchbvm as bvm
from tests.diagnostics.cases import unknown_mean
from tests.inference import published
from tests.inference.published import X, drawn, known_noise, normals
from tests.zoo import F64, PlainGP, scaled
from torchbvm import diagnostics

STATISTICS = ("mean_gap", "covariance_gap", "mgf_gap", "tail_probability", "hellinger", "total_variation")
by_type = {"ids": lambda method: type(method).__name__}


def assert_within_error(value, error, expected, slack=1e-12):
    assert abs(float(value) - float(expected)) <= 5 * float(error) + slack


@functools.cache
def five_points():
    truth = MultivariateNormal(0 * X, (-5 * (X[:, None] - X).square()).exp() + 0.01 * torch.eye(5, dtype=F64))
    return bvm.diagnose(published.five_points(), bvm.Grid(), truth=truth, deviation=1, progress=False)


def test_the_moments_on_five_points():
    report = five_points()
    values = report.mle.theta.item(), report.posterior.mean.item(), report.posterior.covariance.item()
    assert values == pytest.approx((10.15060832, 40.6917578, 784.0091411), rel=1e-8)


@pytest.mark.parametrize(
    ("name", "expected"),
    list(zip(STATISTICS, [40.15394112, 32.75037068, 0.3061390769, 0.02208109175, 0.07979990897], strict=False)),
)
def test_the_statistics_on_five_points(name, expected):
    assert getattr(five_points(), name).item() == pytest.approx(expected, rel=1e-8)
    assert five_points().errors[name] < 1e-7 * expected


def test_enough_random_points_resolve_the_mgf_gap_on_five_points():
    report = bvm.diagnose(published.five_points(), bvm.Importance(5000), deviation=1, progress=False)
    assert_within_error(report.mgf_gap, report.errors["mgf_gap"], 0.3061390769)
    assert report.errors["mgf_gap"] < 0.03


@functools.cache
def gamma_posterior(dimension):
    """Parameters that the likelihood ignores keep their prior."""
    model = PlainGP(X, published.Y, kernels.RBFKernel(), means.ZeroMean(), known_noise(X, 0.1))
    model.spare = torch.nn.Parameter(torch.full((dimension,), 16.0))
    problem = bvm.Problem(model, "natural", prior={"spare": Gamma(16.0, 1.0)}, fixed=["covar_module"])
    points = bvm.posterior(problem, bvm.Grid(1e-9), progress=False).points
    return points, diagnostics.Surface.of(problem)


@pytest.mark.parametrize(
    ("dimension", "expected"), [(1, [0.04263110505, 0.001724078405]), (2, [0.1264229466, 0.003063257077])]
)
def test_tail_and_hellinger_of_gamma_densities(dimension, expected):
    found = diagnostics.tail_and_hellinger(*gamma_posterior(dimension))
    assert [each.value.item() for each in found] == pytest.approx(expected, rel=1e-8)


def test_mgf_gap_of_a_gamma_density():
    assert diagnostics.mgf_gap(*gamma_posterior(1), deviation=1).value.item() == pytest.approx(0.3233804423, rel=1e-8)


def test_mgf_gap_is_not_resolved_where_the_generating_function_is_infinite():
    # That of a standardised Gamma(16) ends at 4, short of the radius √21.
    assert diagnostics.mgf_gap(*gamma_posterior(1), deviation=20).value.isnan()


def total_variation_between(first, second, lower, upper):
    grid = torch.linspace(lower, upper, 400_001, dtype=F64).numpy()
    return 1 - scipy.integrate.trapezoid(first.pdf(grid).clip(max=second.pdf(grid)), grid)


@pytest.mark.parametrize("method", [bvm.Grid(), bvm.Importance(), bvm.NUTS(draws=250)], **by_type)
def test_a_normal_posterior_beside_a_normal_likelihood(method):
    report = bvm.diagnose(unknown_mean(Normal(1.0, 0.5)), method, progress=False)
    estimate, information = report.mle.theta.item(), report.information.expected.item()
    precision = information + 4
    mean = (information * estimate + 4) / precision
    posterior, wald = scipy.stats.norm(mean, precision**-0.5), scipy.stats.norm(estimate, information**-0.5)
    exact = {
        "mean_gap": information * (mean - estimate) ** 2,
        "covariance_gap": 1 - information / precision,
        "mgf_gap": 0,
        "tail_probability": 0.0455002639,
        "hellinger": 0,
        "total_variation": total_variation_between(posterior, wald, -5, 5),
    }
    assert exact.keys() - report.errors.keys() <= (set() if isinstance(method, bvm.Grid) else {"mgf_gap"})
    for name, error in report.errors.items():
        assert_within_error(getattr(report, name), error, exact[name], 1e-9)
        assert error < 0.1 + 0.2 * exact[name]
    (row,) = report.rows
    lower, upper = wald.interval(0.95)
    assert row.wald_interval == pytest.approx((lower, upper))
    assert_within_error(row.wald_mass, row.wald_mass_error, posterior.cdf(upper) - posterior.cdf(lower))


@pytest.mark.parametrize("method", [bvm.Grid(), bvm.Importance()], **by_type)
def test_total_variation_counts_the_normal_mass_outside_the_box(method):
    centre = bvm.information(unknown_mean())
    half = bvm.Box(centre.theta.item() - centre.standard_error.item(), centre.theta.item() + 50)
    report = bvm.diagnose(unknown_mean(half), method, progress=False)
    assert_within_error(report.total_variation, report.errors["total_variation"], scipy.stats.norm.cdf(-1), 1e-9)
    assert report.errors["total_variation"] < 0.02


@pytest.mark.parametrize("method", [bvm.Grid(), bvm.Importance(8000)], **by_type)
def test_total_variation_of_a_pure_scale(method):
    """The log of an inverse gamma variable, against N(MLE, 2 / n)."""
    x, y = torch.arange(12, dtype=F64), normals(12)
    kernel = scaled(kernels.RBFKernel()).double()
    kernel.base_kernel.lengthscale = 0.01
    model = PlainGP(x, y, kernel, means.ZeroMean(), known_noise(y, 1.0))
    model.likelihood.noise_covar.noise = 0 * y
    report = bvm.diagnose(bvm.Problem(model, fixed=["covar_module.base_kernel"]), method, progress=False)
    squares = y.square().sum().item()
    negated = scipy.stats.loggamma(6, -math.log(squares / 2)), scipy.stats.norm(-math.log(squares / 12), 6**-0.5)
    expected = total_variation_between(*negated, -8, 8)
    assert_within_error(report.total_variation, report.errors["total_variation"], expected, 1e-8)
    assert report.errors["total_variation"] < 0.1 * expected


@functools.cache
def by_grid():
    model = PlainGP(*drawn(16, 0.1), scaled(kernels.MaternKernel()), means.ZeroMean())
    prior = {"covar_module": torch.distributions.LogNormal(-1.0, 1.5), "likelihood": bvm.Box(0.02, 1.0)}
    return bvm.diagnose(bvm.Problem(model, prior=prior), bvm.Grid(), progress=False)


# The statistics see only weighted draws, which all chains give alike. NUTS has its turn above.
@pytest.mark.parametrize("method", [bvm.Importance(), bvm.HMC(draws=250)], **by_type)
def test_every_method_agrees_with_the_grid(method):
    exact = by_grid()
    report = bvm.diagnose(exact.problem, method, progress=False)
    assert set(STATISTICS) - report.errors.keys() <= {"mgf_gap"}
    for name in report.errors.keys() & exact.errors.keys():
        assert_within_error(getattr(report, name), report.errors[name].hypot(exact.errors[name]), getattr(exact, name))
    for row, reference in zip(report.rows, exact.rows, strict=True):
        error = math.hypot(row.wald_mass_error, reference.wald_mass_error)
        assert_within_error(row.wald_mass, error, reference.wald_mass)


def test_a_flat_direction_has_no_normal_to_be_compared_with():
    model = PlainGP(X, published.Y, kernels.RBFKernel(), means.ZeroMean(), known_noise(X, 0.1))
    model.spare = torch.nn.Parameter(torch.tensor(0.0))
    report = bvm.diagnose(model, progress=False)
    assert report.posterior.converged
    assert report.total_variation is None
    assert "total_variation" not in report.errors
