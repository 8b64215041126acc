"""The restricted likelihood against published fits and its dense formula."""

import math

import pytest
import torch
from gpytorch import kernels, means
from torch.distributions import MultivariateNormal

import torchbvm as bvm
from tests.inference.published import MEAN, NOISE, OUTPUTSCALE, by_name, drawn, known_noise
from tests.model.oracles import assert_near, built, differences, moved
from tests.samplers.test_target import ProductMean
from tests.zoo import F64, PlainGP, scaled


class RandomWalk(kernels.Kernel):
    def forward(self, x1, x2, **_):
        return torch.minimum(x1, x2.mT)


@pytest.fixture(scope="module")
def nile(dataset):
    *_, flow = dataset("nile").values()
    return PlainGP(torch.arange(100, dtype=F64), flow, scaled(RandomWalk())).double()


def test_the_nile_variances_and_their_published_standard_errors(nile):
    problem = bvm.Problem(nile, "natural", likelihood="reml")
    fit, curvature = bvm.mle(problem), bvm.information(problem)
    assert by_name(fit, fit.natural) == pytest.approx({NOISE: 15098.5183, OUTPUTSCALE: 1469.1764}, rel=1e-6)
    assert curvature.standard_error.tolist() == pytest.approx([3145.5481, 1280.3752], rel=1e-6)
    assert curvature.expected_covariance.diagonal().sqrt().tolist() == pytest.approx([2571.38, 805.62], rel=1e-5)
    assert fit.log_likelihood.item() - 0.5 * math.log(2 * math.pi) == pytest.approx(-633.464564, abs=1e-6)


def dense_fit(whole, problem, natural):
    """The restricted log likelihood, the coefficients and their covariance, by the textbook's formulas."""
    kept = torch.tensor([name in problem.names for name in whole.names])
    point = whole.to_natural(whole.theta).masked_scatter(kept, natural)
    columns = whole.natural_likelihood.columns[0]

    def flat_mean(points):
        return whole.natural_likelihood.moments(points).mean.flatten(1).repeat(1, columns.shape[-1])

    design = differences(flat_mean, point, 1e-2)[~kept].T
    covariance = torch.block_diag(
        *whole.natural_likelihood.moments(point[None]).covariance[0].repeat(columns.shape[-1], 1, 1)
    )
    residual = columns.movedim(-1, 0).flatten() - flat_mean(point[None])[0]
    precision = design.T @ torch.linalg.solve(covariance, design)
    shift = torch.linalg.solve(precision, design.T @ torch.linalg.solve(covariance, residual))
    value = MultivariateNormal(design @ shift, covariance).log_prob(residual)
    return (
        value + 0.5 * (len(shift) * math.log(2 * math.pi) - precision.logdet()),
        point[~kept] + shift,
        precision.inverse(),
    )


@pytest.mark.parametrize(
    "name",
    [
        "matern32_linear_mean",
        "multitask_kronecker",
        "replicates_with_different_gaps",
        "replicated_targets",
        "botorch_two_outputs",
    ],
)
def test_the_dense_formula(name):
    model, _, whole = built(name)
    problem = bvm.Problem(model, likelihood="reml")
    assert len(problem.names) < len(whole.names)
    natural = moved(problem, 2)[1]
    value, coefficients, covariance = dense_fit(whole, problem, natural)
    assert_near(problem.log_likelihood(problem.from_natural(natural)), value, 1e-8)
    found = problem.mean_coefficients(problem.from_natural(natural))
    assert_near(found.estimate, coefficients, 1e-7)
    assert_near(found.covariance, covariance, 1e-7)


def independent(level=0.0):
    """Of one unknown variance."""
    x, y = drawn(8, 0.1)
    model = PlainGP(x, y + level, scaled(kernels.RBFKernel()), likelihood=known_noise(y, 1.0)).double()
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise_covar.noise = 1e-3, 0 * y
    return bvm.Problem(model, "natural", fixed="covar_module.base_kernel", likelihood="reml"), y


@pytest.mark.parametrize("level", [0.0, 1e6])
def test_a_variance_is_the_unbiased_one_and_the_model_gets_the_mean(level):
    problem, y = independent(level)
    fitted = bvm.mle(problem).to_model()
    assert fitted.covar_module.outputscale.item() == pytest.approx(y.var().item(), rel=1e-7)
    assert fitted.mean_module.constant.item() == pytest.approx(level + y.mean().item(), abs=1e-7)


def test_the_bootstrap_and_a_study_are_unbiased_too():
    problem, y = independent()
    error = y.var() * math.sqrt(2 / 7)
    assert abs(bvm.bootstrap(problem, 4000, progress=False).bias) < 4 * error / math.sqrt(4000)
    fitted = bvm.Problem(bvm.mle(problem).to_model(), "natural", fixed="covar_module.base_kernel", likelihood="reml")
    study = bvm.simulate(fitted, replicates=1000, progress=False)
    assert abs(study.average("theta") - y.var()) < 4 * error / math.sqrt(1000)


def test_its_posterior_is_the_marginal_one_under_a_flat_mean():
    model = PlainGP(*drawn(20, 0.1), scaled(kernels.MaternKernel()))
    prior = dict.fromkeys(["covar_module", "likelihood"], torch.distributions.LogNormal(-1.5, 1.0))
    whole = bvm.posterior(bvm.Problem(model, prior=prior), progress=False)
    report = bvm.diagnose(bvm.Problem(model, prior=prior, likelihood="reml"), progress=False)
    others = [0, 2, 3]
    assert (
        (report.posterior.mean - whole.mean[others]).abs() < 4.5 * report.posterior.mcse.hypot(whole.mcse[others])
    ).all()
    assert "restricted maximum likelihood" in str(report)
    assert report.check.residuals.isnan().sum() == 1


def test_a_truth_with_another_mean_is_no_misspecification():
    model = PlainGP(*drawn(20, 0.1), scaled(kernels.RBFKernel())).double()
    problem = bvm.Problem(model, likelihood="reml")
    truth = bvm.mle(problem).to_model()
    truth.mean_module.constant = 50.0
    found = bvm.information(problem, truth=truth)
    assert_near(found.theta, bvm.mle(problem).theta, 1e-6)
    assert_near(found.sandwich, found.expected_covariance, 1e-6)


def test_without_a_mean_it_is_the_full_likelihood():
    model = PlainGP(*drawn(9, 0.1), kernels.RBFKernel(), means.ZeroMean())
    assert bvm.mle(bvm.Problem(model, likelihood="reml")).theta.equal(bvm.mle(model).theta)


@pytest.mark.parametrize(
    ("mean", "options", "message"),
    [
        (lambda: ProductMean(1), {}, "linear in its parameters.*mean_module.weights"),
        (means.ConstantMean, {"prior": {MEAN: bvm.Box(0, 1)}}, "flat prior"),
        (means.ConstantMean, {"fixed": ["likelihood", "covar_module"]}, "no other parameter is free"),
        (lambda: means.LinearMean(1), {"x": 1.0}, "cannot tell the mean's coefficients"),
    ],
)
def test_refusals(mean, options, message):
    x, y = drawn(9, 0.1)
    model = PlainGP(0 * x + options["x"] if "x" in options else x, y, kernels.RBFKernel(), mean())
    with pytest.raises(bvm.ArgumentError, match=message):
        bvm.Problem(model, likelihood="reml", **{key: value for key, value in options.items() if key != "x"})


def test_only_models_with_one_mean_are_compared():
    def problem(kernel, mean):
        return bvm.Problem(PlainGP(*drawn(12, 0.1), kernel, mean), likelihood="reml")

    models = {"rbf": problem(kernels.RBFKernel(), means.ConstantMean())}
    assert bvm.compare(models | {"matern": problem(kernels.MaternKernel(), means.ConstantMean())}).converged.all()
    with pytest.raises(bvm.ArgumentError, match="same mean"):
        bvm.compare(models | {"trend": problem(kernels.RBFKernel(), means.LinearMean(1))})
