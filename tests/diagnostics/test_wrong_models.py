"""The sandwich against simulation, and the check of a model against data with known faults."""

import functools
import math
from dataclasses import replace

import pytest
import scipy.stats
import torch
from botorch.models import SingleTaskGP
from gpytorch import kernels, likelihoods, means
from torch.distributions import MultivariateNormal

import torchbvm as bvm
from scripts.wrong_models import ROUGH, Model, failures
from tests.diagnostics.cases import diagnosed, replicated, sound_report, two_like_terms, unknown_mean
from tests.inference.published import X, drawn, five_points, normals
from tests.model.oracles import assert_near, built
from tests.zoo import F64, PlainGP, scaled
from torchbvm.inference import plateaus

INPUTS = torch.arange(12, dtype=F64) / 4


def test_v0_is_the_covariance_of_simulated_scores():
    x, y = drawn(12, 0.2)
    problem = bvm.Problem(PlainGP(x, y, scaled(kernels.RBFKernel()), means.LinearMean(1)))
    truth = MultivariateNormal((5 * x).sin(), (-3 * (x[:, None] - x).abs()).exp())
    found, count = bvm.information(problem, truth=truth), 20_000
    targets = truth.mean + normals(count, 12) @ truth.scale_tril.T
    simulated = replace(problem.natural_likelihood, columns=targets[:, None, :, None]).composed(problem.to_natural)
    scores = simulated.value_and_gradient(found.theta.expand(count, -1))[1]
    products = scores[:, :, None] * scores[:, None]
    assert (scores.mean(0).abs() < 4.5 * scores.std(0) / math.sqrt(count)).all()
    assert ((products.mean(0) - found.score_covariance).abs() < 4.5 * products.std(0) / math.sqrt(count)).all()
    assert not found.score_covariance.allclose(found.expected, rtol=0.2)


@functools.cache
def rbf_on_rough_data():
    """Several target vectors give a small matrix the information of a long series."""
    model = Model(INPUTS, kernels.RBFKernel())
    model.train_targets = torch.zeros(32, len(INPUTS), dtype=F64)
    truth = Model(INPUTS, ROUGH())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plateaus, "_SWEPT_ENTRIES", 0)  # most of the work, and so much information leaves no plateau
        study = bvm.simulate(model, replicates=300, truth=truth, progress=False)
    return study, bvm.information(model, truth=truth)


def test_the_sandwich_is_the_spread_of_simulated_estimates():
    study, central = rbf_on_rough_data()
    squares = (study.theta[0] - central.theta).square()
    error = squares.std(0) / math.sqrt(300)
    assert ((squares.mean(0) - central.sandwich.diagonal()).abs() < 4 * error).all()
    assert ((squares.mean(0) - central.expected_covariance.diagonal()) > 4 * error).any()


def test_the_adjusted_posterior_restores_the_coverage_that_the_plain_one_loses():
    study, _ = rbf_on_rough_data()
    assert (study.interval("credible_coverage", 0.999)[1] < 0.95).any()
    for name in ("adjusted_coverage", "sandwich_coverage"):
        lower, upper = study.interval(name, 0.999)
        assert ((lower < 0.95) & (upper > 0.95)).all()
    assert "adjusted 95% covers" in str(study)


def test_the_adjusted_posterior_has_the_sandwich_for_its_covariance():
    study, central = rbf_on_rough_data()
    plain = bvm.posterior(study.replicate(len(INPUTS), 0), progress=False)
    adjusted = bvm.sandwich_posterior(plain, study.experiment.truth)
    stretch = torch.linalg.lstsq(plain.points.points - plain.mean, adjusted.points.points - plain.mean).solution.T
    assert_near(stretch @ central.expected_covariance @ stretch.T, central.sandwich, 1e-4)
    assert_near(adjusted.mean, plain.mean, 1e-6)
    assert adjusted.log_evidence.isnan()
    with pytest.raises(bvm.ArgumentError, match="already adjusted"):
        bvm.diagnose(adjusted)


def test_a_normal_posterior_and_intervals_that_miss_are_separate_statements():
    problem = unknown_mean()
    mean, covariance = problem.moments(problem.theta)
    report = diagnosed(problem, truth=MultivariateNormal(mean[0], 4 * covariance[0]))
    assert (report.normality, report.verdict) == ("trustworthy", "unreliable")
    assert report.coverage.item() == pytest.approx(2 * scipy.stats.norm.cdf(1.959964 / 2) - 1)
    assert "normal?  Yes.\nDo its intervals cover?   No, " in str(report)
    assert "Quote the posterior" not in str(report)
    assert_near(report.information.robust_standard_error, 2 * report.wald.standard_error, 1e-8)


def test_without_a_truth_coverage_is_only_assumed():
    report = sound_report()
    assert report.coverage is None
    assert "Assumed, not shown" in str(report)
    with pytest.raises(bvm.ArgumentError, match="by assumption"):
        _ = report.information.robust_standard_error


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (None, "by assumption"),
        (MultivariateNormal(0 * X, torch.eye(5, dtype=F64)), "on the boundary for covar_module.lengthscale"),
        (MultivariateNormal(torch.zeros(4), torch.eye(4)), r"shape \(4,\), but the targets have shape \(5,\)"),
    ],
)
def test_a_truth_without_a_sandwich_is_refused(truth, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        bvm.sandwich_posterior(five_points(), truth)


def test_a_truth_that_is_not_positive_definite_is_refused():
    class Indefinite(kernels.Kernel):
        def forward(self, x1, x2, **_):
            return 9 * (x1 - x2.mT).abs()

    with pytest.raises(bvm.ArgumentError, match="positive semi-definite"):
        bvm.information(five_points(), truth=PlainGP(X, X, Indefinite()))


def test_the_residuals_are_those_of_leaving_each_point_out():
    problem = built("nan_targets")[2]
    model, found = bvm.mle(problem).to_model(), bvm.check(problem)
    (mean,), (covariance,) = problem.moments(bvm.mle(problem).theta)
    seen = ~model.train_targets.isnan()
    residual, expected = model.train_targets[seen] - mean, []
    for others in ~torch.eye(len(mean), dtype=torch.bool):
        weights = torch.linalg.solve(covariance[others][:, others], covariance[others][:, ~others])[:, 0]
        variance = covariance[~others, ~others] - covariance[~others][0, others] @ weights
        expected.append((residual[~others] - weights @ residual[others]) / variance.sqrt())
    assert_near(found.residuals[seen], torch.cat(expected), 1e-8)
    assert found.residuals[~seen].isnan().all()


def test_a_right_model_seldom_fails():
    assert 200 * failures("right: Matérn 3/2", 40, 200) <= scipy.stats.binom(200, 0.01).ppf(0.999)


def spoilt(fault):
    x, y = replicated(8, 40, 0.1)
    if fault == "tails":
        y[0, 7] += 4
    elif fault == "spread":
        y += normals(8, 40, seed=99) * (x > 0.6) * 0.6
    else:
        y = normals(8, 40).cumsum(1) / 4
    return PlainGP(x, y, scaled(kernels.RBFKernel()))


@pytest.mark.parametrize(
    ("fault", "words"), [("tails", "too large"), ("spread", "some regions"), ("smoothness", "rougher")]
)
def test_each_fault_is_a_finding_of_the_default_report(fault, words):
    report = diagnosed(spoilt(fault))
    (finding,) = (each for each in report.findings if each.code == "model_check")
    assert words in finding.message
    assert report.check.p_values[fault] <= 0.01
    assert report.verdict != "trustworthy"
    assert "In doubt" in str(report)
    assert report.to_dict()["model_check"]["p_value"] == bvm.check(report.problem).p_value.item()


@pytest.mark.parametrize("kernel", [kernels.LinearKernel, lambda: kernels.PolynomialKernel(2)])
def test_a_curve_that_a_low_rank_kernel_misses(kernel):
    x = torch.linspace(0, 10, 60, dtype=F64)
    assert bvm.check(PlainGP(x, x / 2 + (2 * x).sin() + 0.1 * normals(60), kernel())).failed


def test_robust_errors_follow_the_estimates_labels():
    problem = two_like_terms()
    found = bvm.information(problem, truth=bvm.mle(problem).to_model())
    assert_near(found.robust_standard_error, bvm.information(problem).expected_covariance.diagonal().sqrt(), 1e-5)


@pytest.mark.parametrize("standardised_truth", [True, False])
def test_a_truth_is_read_in_the_users_units(standardised_truth):
    x, y = drawn(25, 0.1)
    pair = [PlainGP(x, 20 * y + 100, scaled(kernels.RBFKernel())).double()]
    pair.append(
        SingleTaskGP(
            x[:, None],
            20 * y[:, None] + 100,
            covar_module=scaled(kernels.RBFKernel()),
            likelihood=likelihoods.GaussianLikelihood(),
        )
    )
    model, truth = pair if standardised_truth else pair[::-1]
    found = bvm.information(model, truth=bvm.mle(truth).to_model())
    assert_near(found.theta, bvm.mle(model).theta, 1e-5)
