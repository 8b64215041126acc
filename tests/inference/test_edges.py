"""Intervals for a variance component that may be zero, whose posterior runs into the default box."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels, means

import torchbvm as bvm
from tests.inference.published import known_noise, normals
from tests.zoo import F64, PlainGP

GROUPS, MEMBERS, VARIANCE = 10, 4, 0.3
X = torch.eye(GROUPS, dtype=F64).repeat_interleave(MEMBERS, 0)
Y = normals(GROUPS * MEMBERS) + 0.3 * X @ normals(GROUPS, seed=1)
MEANS = X.T @ Y / MEMBERS


def grouped():
    model = PlainGP(X, Y, kernels.LinearKernel(), means.ZeroMean(), known_noise(Y, 0.7)).double()
    model.covar_module.variance = VARIANCE
    return model


def masses(problem, prior):
    """By quadrature over the logarithm, where the prior's density is this function of the variance."""
    variances = np.geomspace(*problem.priors.support[:, 0].tolist(), 200_001)
    of_a_mean = variances + 0.7 / MEMBERS
    density = prior(variances) * of_a_mean ** (-GROUPS / 2) * np.exp(-0.5 * MEANS.square().sum().item() / of_a_mean)
    return variances, density / density.sum()


def quantiles(problem, power):
    variances, mass = masses(problem, lambda variance: variance**power)
    return np.interp([0.025, 0.975], mass.cumsum(), variances)


def test_the_interval_covers_those_under_priors_that_are_flat_in_the_logarithm_and_in_the_root():
    report = bvm.diagnose(grouped(), progress=False)
    plain, tilted = (quantiles(report.problem, power) for power in (0.0, 0.5))
    assert tilted[1] > 1.5 * plain[1]
    assert report.rows[0].posterior_interval == pytest.approx((plain[0], tilted[1]), rel=0.02)
    assert report.posterior.quantile([0.025, 0.975]).exp()[:, 0].tolist() == pytest.approx(plain, rel=0.02)
    root = bvm.derived(report, lambda values: values["covar_module.variance"].sqrt())
    assert root.posterior_interval.square().tolist() == pytest.approx([plain[0], tilted[1]], rel=0.02)


def test_a_box_that_the_user_gives_is_taken_at_its_word():
    report = bvm.diagnose(bvm.Problem(grouped(), prior={"covar_module": bvm.Box(1e-8, 100.0)}), progress=False)
    assert "box_edge" in [finding.code for finding in report.findings]
    assert report.rows[0].posterior_interval == pytest.approx(quantiles(report.problem, 0.0), rel=0.02)


def test_it_covers_the_true_variance():
    count = 1000
    covered = bvm.simulate(grouped(), replicates=count, progress=False).average("credible_coverage")
    assert covered > 0.95 - 4 * math.sqrt(0.95 * 0.05 / count)


def test_predictions_take_a_prior_that_fades_below_the_variance_of_the_targets():
    posterior = bvm.posterior(grouped(), progress=False)
    found = bvm.predict(posterior, torch.eye(GROUPS, dtype=F64), components=4096)

    def shrinkage(prior):
        variances, mass = masses(posterior.problem, prior)
        return float(mass @ (variances / (variances + 0.7 / MEMBERS)))

    expected = shrinkage(lambda variance: np.minimum(variance, Y.square().mean().item()) ** 0.5)
    assert expected > 2 * shrinkage(np.ones_like)
    torch.testing.assert_close(found.mean, expected * MEANS, rtol=0.02, atol=0)
    assert found.gp_variance.tolist() == pytest.approx([expected * 0.7 / MEMBERS] * GROUPS, rel=0.02)


@pytest.mark.parametrize(("signal", "faded"), [(0.0, True), (3.0, False)])
def test_long_lengthscales_fade_only_if_together_they_flatten_the_function(signal, faded):
    x = torch.rand(30, 2, dtype=F64)
    y = signal * (4 * x[:, 0]).sin() + normals(30)
    model = PlainGP(x, y, kernels.RBFKernel(ard_num_dims=2), likelihood=known_noise(y, 1.0)).double()
    posterior = bvm.posterior(model, progress=False)
    shift = posterior.components(4096)[:, 2].log().mean() - posterior.mean[2]
    assert shift < -0.5 if faded else shift.abs() < 4 * (posterior.covariance[2, 2] / 4096).sqrt()
