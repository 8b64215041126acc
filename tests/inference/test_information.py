"""The information matrices against high-precision values and finite differences."""

import math

import pytest
import torch
from gpytorch import kernels, means
from torch.distributions import MultivariateNormal

import torchbvm as bvm
from tests.inference import published
from tests.inference.published import NOISE, OUTPUTSCALE, X, drawn
from tests.model.oracles import assert_near, built, differences
from tests.zoo import F64, PlainGP, reference_loglik, scaled


def test_a_correct_truth_on_five_points():
    truth = MultivariateNormal(0 * X, (-5 * (X[:, None] - X).square()).exp() + 0.01 * torch.eye(5, dtype=F64))
    found = bvm.information(published.five_points(), truth=truth)
    values = found.theta.item(), found.expected.item(), found.score_covariance.item(), 1 / found.sandwich.item()
    assert values == pytest.approx((10, 0.04304844026, 0.04304844026, 0.04304844026), rel=1e-8)


def test_a_wrong_model_on_five_points():
    truth = MultivariateNormal(0 * X, (-2 * (X[:, None] - X).abs()).exp())
    found = bvm.information(published.five_points(), truth=truth)
    values = found.theta.item(), found.expected.item(), found.score_covariance.item(), found.sandwich.item()
    assert values == pytest.approx((22.9462338, 0.004549834979, 0.00564302212, 272.5966172), rel=1e-8)


def test_a_given_point_on_five_points():
    found = bvm.information(published.five_points(), [10.0])
    assert (found.expected.item(), found.score_covariance.item()) == pytest.approx([0.04304844026] * 2, rel=1e-8)


def test_a_model_as_the_truth_is_recovered():
    model = PlainGP(*drawn(30, 0.1), scaled(kernels.RBFKernel()))
    problem, natural = bvm.Problem(model), torch.tensor([0.05, 2.0, 1.5, 0.2], dtype=F64)
    found = bvm.information(problem, truth=bvm.Problem(model.double()).model_at(natural))
    assert_near(problem.to_natural(found.theta), natural, 1e-8)
    assert_near(found.sandwich, found.expected.inverse(), 1e-7)


def test_many_observations_give_the_same_point_as_a_search_without_random_probes():
    x, y = drawn(150, 0.1, noise=0.05)
    squares, identity = (x[:, None] - x).square(), torch.eye(150, dtype=F64)
    covariance = (-5 * squares.sqrt()).exp() + 0.05 * identity
    model = PlainGP(x, y, scaled(kernels.RBFKernel()), means.ZeroMean()).double()
    found = bvm.information(model, truth=MultivariateNormal(0 * x, covariance))

    def expected(theta):
        noise, scale, length = theta.exp()
        own = scale * (-0.5 * squares / length**2).exp() + noise * identity
        return -0.5 * (own.logdet() + torch.linalg.solve(own, covariance).trace())

    assert torch.func.grad(expected)(found.theta).abs().max() < 1e-3
    assert_near(found.expected, -torch.func.hessian(expected)(found.theta), 1e-8)
    elsewhere = found.theta + torch.cartesian_prod(*[found.theta.new_tensor([-3.0, -1.0, 0.5, 2.0])] * 3)
    assert expected(found.theta) > torch.vmap(expected)(elsewhere).max()


def test_davis_elevations_standard_errors(dataset):
    found = bvm.information(published.spatial(dataset("topo"), 1.5))
    assert found.standard_error[[2, 3, 0]].tolist() == pytest.approx([0.4939, 0.2549, 1.0267], abs=2e-4)
    assert found.sandwich.diagonal().sqrt()[[2, 3, 0]].tolist() == pytest.approx([0.4793, 0.2518, 0.9598], abs=1e-4)
    assert found.flat_directions == ()


@pytest.mark.parametrize("coordinates", ["log", "natural", "precision"])
@pytest.mark.parametrize("kernel", [kernels.RBFKernel, kernels.MaternKernel])
def test_observed_information_matches_differences_of_gpytorchs_own_density(kernel, coordinates):
    problem = bvm.Problem(PlainGP(*drawn(12, 0.3), scaled(kernel()), means.ZeroMean()).double(), coordinates)

    def values(points):
        return torch.tensor([reference_loglik(problem.model_at(n)) for n in problem.to_natural(points)], dtype=F64)

    def gradients(points):
        return torch.stack([differences(values, point, 1e-3) for point in points])

    assert_near(-bvm.information(problem, problem.theta).observed, differences(gradients, problem.theta, 1e-3), 1e-6)


@pytest.mark.parametrize("name", ["rbf_ard_priors", "nan_targets", "botorch_warp_log"])
def test_observed_information_matches_differences_at_the_estimate(name):
    problem = built(name)[2]
    found = bvm.information(problem)
    hessian = differences(
        lambda points: torch.stack([differences(problem.log_likelihood, point, 1e-3) for point in points]),
        found.theta,
        1e-3,
    )
    assert_near(-found.observed, hessian, 1e-6)


def test_two_scales_of_one_kernel_are_a_flat_direction():
    x, y = drawn(30, 0.1)
    found = bvm.information(PlainGP(x, y, scaled(scaled(kernels.RBFKernel()))))
    (direction,) = found.flat_directions
    assert direction.keys() == {OUTPUTSCALE, "covar_module.base_kernel.outputscale"}
    assert sorted(direction.values()) == pytest.approx([-1, 1])
    # The other parameters have the errors that they have without the redundant scale.
    single = bvm.information(PlainGP(x, y, scaled(kernels.RBFKernel()))).standard_error.tolist()
    assert found.standard_error.tolist() == pytest.approx([*single[:2], math.inf, math.inf, single[3]], rel=1e-6)


def test_two_white_noises_are_a_flat_direction():
    class White(kernels.Kernel):
        def forward(self, x1, x2, **_):
            return (x1 == x2.mT).to(x1.dtype)

    found = bvm.information(PlainGP(*drawn(30, 0.1), scaled(White()) + scaled(kernels.RBFKernel())))
    assert [set(direction) for direction in found.flat_directions] == [{NOISE, "covar_module.kernels.0.outputscale"}]


def test_an_unused_parameter_is_a_flat_direction():
    model = PlainGP(*drawn(30, 0.1), scaled(kernels.RBFKernel()))
    model.spare = torch.nn.Parameter(torch.tensor(0.5))
    found = bvm.information(model)
    assert found.flat_directions == ({"spare": 1.0},)
    assert found.standard_error.isinf().tolist() == [name == "spare" for name in found.names]


def test_errors_beside_a_boundary_are_those_with_that_parameter_held(dataset):
    problem = bvm.Problem(published.spatial(dataset("s100"), 0.5).double())
    held = bvm.Problem(bvm.mle(problem).to_model(), fixed=[NOISE])
    expected = [math.inf, *bvm.information(held).standard_error.tolist()]
    assert bvm.information(problem).standard_error.tolist() == pytest.approx(expected, rel=1e-6)


def test_a_point_that_is_no_maximum_has_no_standard_errors():
    found = bvm.information(published.five_points(), [60.0])
    assert found.observed.item() < 0
    assert found.standard_error.item() == math.inf


def test_a_lack_of_curvature_spares_the_parameters_that_have_no_part_in_it():
    problem = built("multitask_task_major")[2]  # two independent GPs
    at_estimate = bvm.information(problem)
    first = torch.tensor([".0." in name or "[0]" in name for name in problem.names])
    silenced = torch.tensor([name == "task_kernels.0.outputscale" for name in problem.names])
    found = bvm.information(problem, at_estimate.theta - 6 * silenced)
    assert found.standard_error[first].isinf().any()
    assert_near(found.standard_error[~first], at_estimate.standard_error[~first], 1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"theta": [1.0, 2.0]}, "last axis must hold the 1 parameters"),
        ({"theta": [[1.0], [2.0]]}, "one point"),
        ({"theta": [math.nan]}, "from_natural"),
        ({"theta": [-1.0]}, "precision coordinates"),
        ({"theta": "mle"}, "must be a tensor"),
        ({"truth": "rbf"}, "ExactGP or a MultivariateNormal"),
        ({"truth": MultivariateNormal(torch.zeros(3), torch.eye(3))}, "targets have shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(bvm.Error, match=message):
        bvm.information(published.five_points(), **arguments)
