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


def grouped():
    model = PlainGP(X, Y, kernels.LinearKernel(), means.ZeroMean(), known_noise(Y, 0.7)).double()
    model.covar_module.variance = VARIANCE
    return model


def quantiles(problem, power):
    """By quadrature over the logarithm, under a prior that is this power of the variance there."""
    variances = np.geomspace(*problem.priors.support[:, 0].tolist(), 200_001)
    of_a_mean, squares = variances + 0.7 / MEMBERS, (X.T @ Y / MEMBERS).square().sum().item()
    below = (variances**power * of_a_mean ** (-GROUPS / 2) * np.exp(-0.5 * squares / of_a_mean)).cumsum()
    return np.interp([0.025, 0.975], below / below[-1], variances)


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
