"""Values worked out elsewhere: in high precision, in closed form, or by others on published data."""

import math

import pytest
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from gpytorch.distributions import MultitaskMultivariateNormal
from torch.distributions import MultivariateNormal

import torchbvm as bvm
from tests.model.oracles import assert_near, built, differences, moved
from tests.zoo import F64, PlainGP, reference_moments, scaled

X = torch.tensor([0.0, 0.2, 0.5, 0.7, 1.0], dtype=F64)
Y = torch.tensor([0.3, 1.1, 0.8, -0.4, -0.9], dtype=F64)
EXPONENTIAL = (-2 * (X[:, None] - X).abs()).exp()


class SineMean(means.Mean):
    def __init__(self):
        super().__init__()
        self.frequency = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return (self.frequency * x[..., 0]).sin()


def five_points(mean):
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(X, 0.01))
    return bvm.Problem(PlainGP(X, Y, kernels.RBFKernel(), mean, likelihood), coordinates="precision")


def close(expected):
    return pytest.approx(expected, rel=1e-8)


def test_correct_model_on_five_points():
    problem = five_points(means.ZeroMean())
    theta = torch.tensor([[10.0]], dtype=F64)
    value, gradient = problem.natural_likelihood.composed(problem.to_natural).value_and_gradient(theta)
    assert (value.item(), gradient.item()) == close((-4.527371903, 0.00820056987))

    covariance = (-5 * (X[:, None] - X).square()).exp() + 0.01 * torch.eye(5, dtype=F64)
    expected = problem.expected_likelihood(MultivariateNormal(0 * X, covariance)).composed(problem.to_natural)
    assert expected.value(theta).item() == close(-4.970122809)
    assert [matrix.item() for matrix in expected.curvatures(theta)] == close([0.04304844026] * 3)


def test_wrong_covariance_on_five_points():
    problem = five_points(means.ZeroMean())
    expected = problem.expected_likelihood(MultivariateNormal(0 * X, EXPONENTIAL)).composed(problem.to_natural)
    curvatures = expected.curvatures(torch.tensor([[22.9462338]], dtype=F64))
    assert curvatures.negative_hessian.item() == close(0.004549834979)
    assert curvatures.score_covariance.item() == close(0.00564302212)


def test_wrong_mean_and_covariance_on_five_points():
    problem = five_points(SineMean())
    expected = problem.expected_likelihood(MultivariateNormal(X**2, EXPONENTIAL)).composed(problem.to_natural)
    theta = torch.tensor([[0.5, 10.0]], dtype=F64)
    value, gradient = expected.value_and_gradient(theta)
    assert (value.item(), *gradient[0].tolist()) == close((-8.780851828, 0.4362506539, 0.7986251889))
    hessian, _, score = (matrix.flatten().tolist() for matrix in expected.curvatures(theta))
    assert hessian == close([1.175417558, 0.006107046592, 0.006107046592, 0.254366183])
    assert score == close([1.009792151, 0.04024058594, 0.04024058594, 1.435359774])


@pytest.mark.parametrize(
    "name",
    [
        "nan_targets",
        "multitask_with_gaps",
        "multitask_task_major",
        "replicated_targets",
        "replicates_with_different_gaps",
        "batch_of_models",
        "botorch_two_outputs",
        "botorch_normalize_eval",
        "sgpr",
    ],
)
def test_a_model_that_is_its_own_truth_has_zero_score_and_one_information(name):
    problem = built(name)[2]
    point = moved(problem)
    expected = problem.expected_likelihood(problem.model_at(point[0]))
    fisher = problem.natural_likelihood.curvatures(point).fisher
    assert expected.value_and_gradient(point)[1].abs().max() < 1e-8
    for matrix in expected.curvatures(point):
        assert_near(matrix, fisher, 1e-9)


def test_score_covariance_of_replicates_adds_up():
    model, _, problem = built("replicated_targets")
    x = model.train_inputs[0]
    truth = MultivariateNormal(x[:, 0], (-(x - x.T).abs()).exp())
    single = bvm.Problem(PlainGP(x, model.train_targets[0], scaled(kernels.RBFKernel())))
    point = moved(problem)
    three, one = (each.expected_likelihood(truth) for each in (problem, single))
    assert_near(three.value(point), 3 * one.value(point), 1e-12)
    for together, alone in zip(three.curvatures(point), one.curvatures(point), strict=True):
        assert_near(together, 3 * alone, 1e-10)
    hessian = differences(lambda points: three.value_and_gradient(points)[1], point[0])
    assert_near(-three.curvatures(point).negative_hessian[0], hessian, 1e-7)


def test_a_truth_in_the_other_multitask_layout_is_reordered():
    model, _, problem = built("multitask_task_major")
    mean, covariance, _ = reference_moments(model)
    order = torch.arange(40).view(2, 20).T.flatten()
    truth = MultitaskMultivariateNormal(mean.view(2, 20).T.contiguous(), covariance[order][:, order])
    point = moved(problem)
    expected = problem.expected_likelihood(model).value(point)
    assert_near(problem.expected_likelihood(truth).value(point), expected, 1e-12)


def test_a_truth_needs_no_data_of_its_own():
    model, _, problem = built("rbf_float32")
    empty = PlainGP(None, None, scaled(kernels.RBFKernel()), means.ZeroMean())
    point = moved(problem)
    assert problem.expected_likelihood(empty).value(point) == problem.expected_likelihood(model).value(point)


def test_posteriordb_likelihood_and_prior(dataset):
    data = dataset("gp_pois_regr")
    kernel = scaled(kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(25.0, 4.0)))
    kernel.register_prior("amplitude_prior", priors.HalfNormalPrior(2.0), lambda m: m.outputscale.sqrt())
    likelihood = likelihoods.GaussianLikelihood(priors.HalfNormalPrior(1.0), constraints.Positive())
    problem = bvm.Problem(PlainGP(data["x"], data["y"], kernel, means.ZeroMean(), likelihood), coordinates="natural")
    assert problem.log_likelihood([1.5, 4.0, 6.0]).item() == close(-25.768132582)
    # The published density is of the amplitude, 2, and d outputscale / d amplitude is 4 there.
    assert problem.log_prior([1.5, 4.0, 6.0]).item() + math.log(4) == close(-3.894872994)
    assert problem.priors.normalised


def test_davis_elevations_likelihood_and_standard_errors(dataset):
    data = dataset("topo")
    problem = bvm.Problem(PlainGP(torch.stack([data["x"], data["y"]], 1), data["z"], scaled(kernels.MaternKernel(1.5))))
    theta = problem.from_natural([48.0748, 848.3141, 3511.412, 2.075876])
    assert problem.log_likelihood(theta).item() == close(-242.101583)
    curvatures = problem.natural_likelihood.composed(problem.to_natural).curvatures(theta[None])
    observed, expected = (matrix[0].inverse().diagonal().sqrt()[[2, 3, 0]].tolist() for matrix in curvatures[:2])
    assert observed == pytest.approx([0.4939, 0.2549, 1.0267], abs=2e-4)
    assert expected == pytest.approx([0.4793, 0.2518, 0.9598], abs=1e-4)
