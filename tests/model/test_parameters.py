"""Names, coordinates, fixed parameters, and copies of the model at other values."""

import itertools
import math

import pytest
import torch
from gpytorch import constraints, kernels

import torchbvm as bvm
from tests.model.more_models import plain
from tests.model.oracles import assert_near, built, differences, moved
from tests.zoo import F64, ZOO, reference_loglik, scaled

NOISE, CONSTANT, SCALE = "likelihood.noise", "mean_module.constant", "covar_module.outputscale"
LENGTH = "covar_module.base_kernel.lengthscale"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rbf_iso", [NOISE, CONSTANT, SCALE, LENGTH]),
        ("rbf_ard_priors", [NOISE, CONSTANT, SCALE, f"{LENGTH}[0]", f"{LENGTH}[1]", f"{LENGTH}[2]"]),
        ("frozen_noise", [CONSTANT, SCALE, LENGTH]),
        ("custom_kernel", [NOISE, "covar_module.log_scales[0]", "covar_module.log_scales[1]"]),
        ("fixed_noise_plus_learned", ["likelihood.second_noise", CONSTANT, SCALE, LENGTH]),
    ],
)
def test_names(name, expected):
    assert list(built(name)[2].names) == expected


@pytest.mark.parametrize("name", [name for name in ZOO if name != "sgpr"])
def test_each_trainable_element_is_one_parameter(name):
    model, _, problem = built(name)
    assert len(problem.names) == sum(p.numel() for p in model.parameters() if p.requires_grad)


def test_inducing_points_are_held_fixed():
    assert len(built("sgpr")[2].names) == 4


@pytest.mark.parametrize(
    ("coordinates", "expected"),
    [
        ("log", [math.log(0.1), -2.0, math.log(3), math.log(0.5)]),
        ("natural", [0.1, -2.0, 3.0, 0.5]),
        ("precision", [0.1, -2.0, 3.0, 4.0]),
    ],
)
def test_coordinates(coordinates, expected):
    model, natural = plain(), torch.tensor([0.1, -2.0, 3.0, 0.5], dtype=F64)
    model.initialize(**dict(zip([NOISE, CONSTANT, SCALE, LENGTH], natural, strict=True)))
    problem = bvm.Problem(model, coordinates=coordinates)
    assert_near(problem.theta, expected, 1e-12)
    assert_near(problem.to_natural(expected), natural, 1e-12)
    assert problem.log_likelihood(expected).item() == pytest.approx(reference_loglik(model), rel=1e-10)
    slopes = differences(problem.from_natural, natural).diagonal()
    assert_near(problem.coordinates.log_slope(natural).exp(), slopes.abs(), 1e-8)
    gradient = torch.autograd.functional.jacobian(problem.log_likelihood, problem.theta)
    assert_near(gradient, differences(problem.log_likelihood, problem.theta), 1e-8)


def test_an_interval_of_precisions_is_reversed_and_may_be_unbounded():
    coordinates = bvm.Problem(plain(), coordinates="precision").coordinates
    ends = coordinates.interval_to_natural(torch.full((4,), -1.0, dtype=F64), torch.full((4,), 4.0, dtype=F64))
    assert ends.tolist() == [[-1, -1, -1, 0.5], [4, 4, 4, math.inf]]


@pytest.mark.parametrize("free", [*itertools.combinations(range(4), 1), (0, 1), (1, 2), (0, 3)])
@pytest.mark.parametrize("name", ["rbf_iso", "item_branch"])
def test_fixing_parameters_takes_a_slice_of_the_likelihood(name, free):
    model, _, whole = built(name)
    free = list(free)
    part = bvm.Problem(model, fixed=[name for i, name in enumerate(whole.names) if i not in free])
    points = whole.to_natural(whole.theta).repeat(2, 1)
    points[:, free] = moved(whole, 2)[:, free]
    value, gradient = whole.natural_likelihood.value_and_gradient(points)
    hessian = whole.natural_likelihood.curvatures(points).negative_hessian
    assert_near(part.natural_likelihood.value(points[:, free]), value, 1e-12)
    assert_near(part.natural_likelihood.value_and_gradient(points[:, free])[1], gradient[:, free], 1e-9)
    assert_near(part.natural_likelihood.curvatures(points[:, free]).negative_hessian, hessian[:, free][..., free], 1e-9)


@pytest.mark.parametrize(
    ("fixed", "left"),
    [
        ([f"{LENGTH}[1]"], [0, 1, 2, 3, 5]),
        ([LENGTH], [0, 1, 2]),
        (["covar_module", "likelihood.noise_covar.raw_noise"], [1]),
        (CONSTANT, [0, 2, 3, 4, 5]),
    ],
)
def test_fixed_takes_elements_tensors_modules_and_raw_names(fixed, left):
    model, _, whole = built("rbf_ard_priors")
    part = bvm.Problem(model, fixed=fixed)
    assert part.names == tuple(whole.names[i] for i in left)
    theta = whole.theta.clone()
    theta[left] += 0.2
    expected = whole.log_likelihood(theta).item()
    assert part.log_likelihood(theta[left]).item() == pytest.approx(expected, rel=1e-12)
    assert reference_loglik(part.model_at(part.to_natural(theta[left]))) == pytest.approx(expected, rel=1e-10)


def test_a_tied_parameter_answers_to_either_name_and_stays_tied():
    model, _, problem = built("tied_lengthscale")
    part = bvm.Problem(model, fixed=["covar_module.kernels.1.base_kernel.lengthscale"])
    assert not any("lengthscale" in name for name in part.names)
    first, second = problem.model_at(moved(problem)[0]).covar_module.kernels
    assert first.base_kernel.raw_lengthscale is second.base_kernel.raw_lengthscale


@pytest.mark.parametrize("name", ["rbf_float32", "matern52_eval_cached", "botorch_warp_log"])
def test_a_copy_keeps_the_dtype_and_mode_and_can_be_trained(name):
    model, _, problem = built(name)
    with torch.inference_mode():
        copy = problem.model_at(moved(problem)[0])
    assert copy.training == model.training
    assert [p.dtype for p in copy.parameters()] == [p.dtype for p in model.parameters()]
    copy.train().zero_grad()
    copy.likelihood(copy(*copy.train_inputs)).log_prob(copy.train_targets).backward()
    assert all(p.grad.isfinite().all() for p in copy.parameters())


@pytest.mark.parametrize("end", [0, 1])
def test_values_on_a_bound_are_exact_and_can_be_stored(end):
    model = plain(scaled(kernels.RBFKernel(lengthscale_constraint=constraints.Interval(0.1, 0.7)))).float()
    problem = bvm.Problem(model, coordinates="natural")
    point = problem.theta.clone()
    point[0], point[3] = problem.priors.constraints[0, 0], problem.priors.constraints[end, 3] * (1 + 1e-15)
    gradient = problem.natural_likelihood.value_and_gradient(point[None])[1][0]
    assert_near(gradient, differences(problem.log_likelihood, point, 1e-7), 1e-6)
    copy = problem.model_at(point)
    assert all(p.isfinite().all() for p in copy.parameters())
    assert_near(bvm.Problem(copy, coordinates="natural").theta, point, 1e-7)


def test_a_raw_value_of_minus_infinity_is_the_bound():
    model = plain()
    model.likelihood.raw_noise.data.fill_(-math.inf)
    problem = bvm.Problem(model)
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(reference_loglik(model), rel=1e-9)


def test_a_constraint_with_a_wrong_inverse():
    model = plain(scaled(kernels.RBFKernel(), outputscale_constraint=constraints.Positive(transform=torch.exp)))
    problem = bvm.Problem(model, coordinates="natural")
    copy = problem.model_at([0.1, 0.0, 2.0, 0.3])
    assert copy.covar_module.outputscale.item() == pytest.approx(2.0, rel=1e-12)
    assert problem.log_likelihood([0.1, 0.0, 2.0, 0.3]).item() == pytest.approx(reference_loglik(copy), rel=1e-10)
