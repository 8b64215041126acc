"""Every model gives the right value and derivatives, and is left as it was."""

import pytest
import torch
from gpytorch import kernels

from tests.model.more_models import RECORDABLE, UNRECORDABLE, FarBranchKernel, plain
from tests.model.oracles import MODELS, assert_near, built, differences, fingerprint, moved
from tests.zoo import ZOO, reference_loglik, scaled
from torchbvm import Problem

every_model = pytest.mark.parametrize("name", MODELS)
# The reference itself is this far out: GPyTorch's distances cancel under a root, or the model rounds to float32.
REFERENCE_ERROR = {"matern12_replicates": 1e-6, "matern12": 1e-6, "rbf_float32": 1e-6}


@every_model
def test_log_likelihood_matches_the_dense_reference(name):
    model, _, problem = built(name)
    tolerance = REFERENCE_ERROR.get(name, 1e-10)
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(reference_loglik(model), rel=tolerance)
    points = moved(problem, 2)
    expected = [reference_loglik(problem.model_at(point)) for point in points]
    assert problem.log_likelihood(problem.from_natural(points)).tolist() == pytest.approx(expected, rel=tolerance)
    assert problem.natural_likelihood.value(points).tolist() == pytest.approx(expected, rel=tolerance)


@every_model
def test_derivatives_match_finite_differences(name):
    problem = built(name)[2]
    theta = problem.from_natural(moved(problem)[0])
    likelihood = problem.natural_likelihood.composed(problem.to_natural)
    tolerance = 1e-5 if "finite differences" in problem.route else 1e-7

    gradient = differences(problem.log_likelihood, theta)
    assert_near(likelihood.value_and_gradient(theta[None])[1][0], gradient, tolerance)
    assert_near(torch.autograd.functional.jacobian(problem.log_likelihood, theta), gradient, tolerance)

    hessian = differences(lambda points: likelihood.value_and_gradient(points)[1], theta)
    curvatures = likelihood.curvatures(theta[None])
    assert_near(-curvatures.negative_hessian[0], hessian, tolerance)
    assert_near(torch.autograd.functional.hessian(problem.log_likelihood, theta), hessian, tolerance)

    mean, covariance = problem.moments(theta)
    precision = covariance.inverse()
    d_mean = differences(lambda points: problem.moments(points).mean, theta)
    d_covariance = differences(lambda points: problem.moments(points).covariance, theta)
    relative, replicates = precision @ d_covariance, likelihood.replicates
    in_mean = replicates * torch.einsum("iba,bac,jbc->ij", d_mean, precision, d_mean)
    fisher = in_mean + 0.5 * replicates * torch.einsum("ibac,jbca->ij", relative, relative)
    assert_near(curvatures.fisher[0], fisher, tolerance)

    slope = likelihood.slope(theta[None], torch.full_like(theta, 1e-7))
    pulled = d_covariance @ precision @ (likelihood.columns[0] - mean[..., None])
    assert_near(slope.gradient[0], gradient, tolerance)
    average_information = in_mean + 0.5 * torch.einsum("ibak,bac,jbck->ij", pulled, precision, pulled)
    assert_near(slope.curvature[0], average_information, 1e-4)  # it takes forward differences


@every_model
def test_the_default_box_and_the_starts_are_usable(name):
    problem = built(name)[2]
    lower, upper = problem.priors.search_box
    assert (lower < upper).all()
    assert problem.from_natural(problem.priors.search_box).isfinite().all()
    starts = torch.cat([problem.scales.typical[None], problem.scales.starts(4)])
    assert problem.natural_likelihood.value(starts).isfinite().all()
    assert problem.log_prior(problem.from_natural(starts)).isfinite().all()
    assert all(problem.priors.descriptions())
    assert len(set(problem.names)) == len(problem.names)


@every_model
def test_the_model_is_left_as_it_was(name):
    model, before, problem = built(name)
    problem.natural_likelihood.value_and_gradient(moved(problem))
    problem.model_at(moved(problem)[0]).double().requires_grad_(False)
    assert fingerprint(model) == before


@pytest.mark.parametrize("name", ZOO | RECORDABLE)
def test_models_written_in_torch_are_recorded(name):
    assert built(name)[2].route == "recorded"


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_models_that_leave_torch_are_called_in_a_loop(name):
    assert built(name)[2].route.startswith("called in a loop")
    assert ("finite differences" in built(name)[2].route) == (name != "item_branch")


def test_a_branch_far_from_the_recording_is_followed():
    problem = Problem(plain(scaled(FarBranchKernel())), coordinates="natural")
    points = problem.theta.repeat(3, 1)
    points[:, -1] = torch.tensor([0.3, 50.0, 0.4])
    values, gradients = problem.natural_likelihood.value_and_gradient(points)
    assert values.tolist() == pytest.approx([reference_loglik(problem.model_at(x)) for x in points], rel=1e-10)
    assert_near(gradients[1], differences(problem.log_likelihood, points[1]), 1e-7)
    hessian = differences(lambda x: problem.natural_likelihood.value_and_gradient(x)[1], points[1])
    assert_near(-problem.natural_likelihood.curvatures(points).negative_hessian[1], hessian, 1e-7)


@pytest.mark.parametrize("name", ["rbf_iso", "multitask_kronecker", "sgpr"])
def test_torch_func_agrees_with_the_formulas(name):
    problem = built(name)[2]
    points = problem.from_natural(moved(problem, 2))
    expected = problem.natural_likelihood.composed(problem.to_natural).curvatures(points).negative_hessian
    assert_near(-torch.func.hessian(problem.log_likelihood)(points[0]), expected[0], 1e-9)
    assert_near(torch.vmap(problem.log_likelihood)(points), problem.log_likelihood(points), 1e-12)


def test_random_features_are_drawn_once():
    model = plain(scaled(kernels.RFFKernel(num_samples=6)))
    first, second = Problem(model), Problem(model)
    assert first.log_likelihood(first.theta) == second.log_likelihood(first.theta)
    copy = first.model_at(first.to_natural(first.theta))
    assert reference_loglik(copy) == pytest.approx(first.log_likelihood(first.theta).item(), rel=1e-6)
