"""Profile-likelihood intervals and derived quantities, against closed forms and another optimiser."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from gpytorch import kernels, means

import torchbvm as bvm
from scripts.hard_problems import hard_problem
from tests.diagnostics.cases import sound_report, unknown_mean
from tests.inference import published
from tests.inference.published import MEAN, NOISE, OUTPUTSCALE, drawn, known_noise, normals
from tests.model.oracles import assert_near
from tests.zoo import F64, PlainGP, scaled

LIMIT = scipy.stats.chi2(1).ppf(0.95) / 2


def mean_and_variance(y):
    model = PlainGP(
        torch.arange(len(y), dtype=F64), y, scaled(kernels.RBFKernel()), likelihood=known_noise(y, 1.0)
    ).double()
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise_covar.noise = 0.01, 0 * y
    return bvm.Problem(model, fixed="covar_module.base_kernel")


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_the_profile_of_a_normal_sample(level):
    y, limit = 3 + normals(10), scipy.stats.chi2(1).ppf(level) / 10
    mean, variance = y.mean().item(), y.var(correction=0).item()
    reach = math.sqrt(variance * math.expm1(limit))
    ratios = [scipy.optimize.brentq(lambda r: math.log(r) + 1 / r - 1 - limit, *ends) for ends in ((0.01, 1), (1, 99))]
    found = bvm.profile(mean_and_variance(y), level)
    assert (found.interval[:, 0] - mean).tolist() == pytest.approx([-reach, reach], rel=5e-3)
    assert (found.interval[:, 1] / variance).tolist() == pytest.approx(ratios, rel=3e-3)
    assert not found.open.any()


def profiled(problem, index, value):
    """By SciPy, from several starts."""
    box = problem.from_natural(problem.priors.search_box).clone()
    box[:, index] = problem.from_natural(problem.scales.typical.index_fill(0, torch.tensor(index), value))[index]

    def cost(point):
        theta = torch.tensor(point).requires_grad_()
        fall = -problem.log_likelihood(theta)
        return (fall.item(), torch.autograd.grad(fall, theta)[0].numpy()) if fall.isfinite() else (1e9, 0 * point)

    starts = torch.cat([bvm.mle(problem).theta[None], problem.from_natural(problem.scales.starts(5))]).clamp(*box)
    return -min(scipy.optimize.minimize(cost, x.numpy(), jac=True, bounds=box.T.tolist()).fun for x in starts)


@pytest.mark.parametrize("name", ["funnel", "two-modes", "boundary"])
def test_each_end_is_where_another_optimiser_finds_the_limit(name):
    problem = hard_problem(name, "flat")
    found = bvm.profile(problem)
    assert not found.interval.isnan().any()
    for side, index in (~found.open).nonzero().tolist():
        fall = found.mle.log_likelihood - profiled(problem, index, found.interval[side, index].item())
        assert fall.item() == pytest.approx(LIMIT, abs=0.01)
    for optimum in found.mle.other_optima:
        if found.mle.log_likelihood - optimum.log_likelihood < LIMIT:
            natural = problem.to_natural(optimum.theta)
            assert ((found.interval[0] <= natural * (1 + 1e-6)) & (natural <= found.interval[1])).all()


def test_an_irrelevant_input_has_no_upper_end():
    found = bvm.profile(hard_problem("irrelevant-input", "flat"))
    assert found.open[1, -1]
    assert found.interval[1, -1] == math.inf
    assert "inf]" in str(found)


def test_a_ratio_is_a_difference_of_logarithms():
    report = sound_report()
    found = bvm.derived(report.posterior, lambda values: values[OUTPUTSCALE] / values[NOISE])
    contrast = torch.tensor([-1.0, 0.0, 1.0, 0.0], dtype=F64)
    centre, error = contrast @ report.mle.theta, (contrast @ report.information.covariance @ contrast).sqrt()
    centre, error = centre.item(), error.item()
    assert found.wald_interval.log().tolist() == pytest.approx([centre - 1.959964 * error, centre + 1.959964 * error])
    assert found.standard_error.item() == pytest.approx(math.exp(centre) * error, rel=1e-7)
    assert abs(found.wald_mass - 0.95) < 0.03


@pytest.mark.parametrize("root", [torch.sqrt, math.sqrt], ids=["torch", "math"])
def test_a_standard_deviation_has_its_exact_posterior(root):
    y = normals(12)
    found = bvm.derived(
        mean_and_variance(y), lambda values: root(values[OUTPUTSCALE]), 0.9, method=bvm.Grid(), progress=False
    )
    squares, exact = (11 * y.var()).item(), scipy.stats.chi(11)
    assert found.posterior_interval.tolist() == pytest.approx(math.sqrt(squares) / exact.isf([0.05, 0.95]), rel=5e-3)
    assert found.posterior_mean.item() == pytest.approx(math.sqrt(squares) * exact.expect(lambda x: 1 / x), rel=1e-3)
    assert found.standard_error.item() == pytest.approx(math.sqrt(squares / 12 / 24), rel=1e-6)


def test_a_truth_widens_both_intervals():
    problem = unknown_mean()
    mean, covariance = problem.moments(problem.theta)
    truth = torch.distributions.MultivariateNormal(mean[0], 4 * covariance[0])
    plain, robust = (bvm.derived(problem, lambda values: -values[MEAN], truth=each) for each in (None, truth))
    for name in ("wald_interval", "posterior_interval"):
        assert (getattr(robust, name).diff() / getattr(plain, name).diff()).item() == pytest.approx(2, rel=1e-6)


def test_only_what_rests_on_a_boundary_lacks_a_standard_error():
    result = bvm.posterior(hard_problem("boundary", "flat"), progress=False)
    on, off = (bvm.derived(result, lambda values, name=name: values[name]) for name in (NOISE, OUTPUTSCALE))
    assert on.standard_error == math.inf > off.standard_error
    assert on.wald_mass.isnan()
    assert on.posterior_interval.isfinite().all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("noise", "Give a function"),
        (lambda values: values["noise"], "The free parameters are: covar_module.lengthscale"),
        (lambda values: [1, 2], "one number"),
        (lambda values: math.inf, "finite number"),
        (lambda values: (values["covar_module.lengthscale"] - 0.2).sqrt(), "NaN in part of the posterior"),
    ],
)
def test_bad_functions(function, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        bvm.derived(published.five_points(), function)


def test_a_bad_level():
    with pytest.raises(bvm.ArgumentError, match="between 0 and 1"):
        bvm.profile(PlainGP(*drawn(9, 0.1), kernels.RBFKernel(), means.ZeroMean()), 95)


@pytest.mark.parametrize("seed", [10, 19, 20, 21, 39])
def test_a_short_lengthscale_can_stand_in_for_the_noise(seed):
    x = 10 * torch.rand(15, generator=torch.Generator().manual_seed(seed)).double()
    problem = bvm.Problem(PlainGP(x, x.sin() + 0.4 * normals(15, seed=seed + 50), scaled(kernels.RBFKernel())).double())
    found = bvm.profile(problem)
    assert not found.interval.isnan().any()
    assert found.open[0, 0] == (found.mle.log_likelihood - profiled(problem, 0, 1e-4) < LIMIT)


def test_functions_that_are_awkward_to_differentiate():
    result = sound_report().posterior
    exact = bvm.derived(result, lambda values: values[NOISE]).standard_error.item()
    for single in (
        lambda values: torch.tensor(1 + float(values[NOISE])),
        lambda values: np.float32(values[NOISE].item()),
    ):
        assert bvm.derived(result, single).standard_error.item() == pytest.approx(exact, rel=0.01)
    assert bvm.derived(result, lambda values: values[NOISE] > 0.1).standard_error == math.inf
    square = bvm.derived(result, lambda values: values[MEAN] ** 2)
    assert square.wald_interval.mean().item() == pytest.approx(square.estimate.item())


def test_the_interpolated_curve_of_many_observations_is_the_closed_form():
    y = 2 + normals(210)
    theta, height, _ = (part[0] for part in bvm.profile(mean_and_variance(y)).curves([0]))
    assert_near(height, -105 * (1 + (theta - y.mean()).square() / y.var(correction=0)).log(), 2e-3)
