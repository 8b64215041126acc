import math

import numpy as np
import pytest
import torch
from gpytorch import kernels
from scipy.spatial.distance import cdist, pdist
from torch.utils._python_dispatch import TorchDispatchMode

import torchbvm as bvm
from scripts import spatial
from tests.model.oracles import assert_near, built, differences, fingerprint, moved
from tests.zoo import F64, ZOO, PlainGP, reference_moments, sample_data, scaled
from torchbvm.model import vecchia
from torchbvm.numerics import conditionals, neighbors

SHAPED = {"multitask_kronecker", "multitask_task_major", "hadamard_index", "rbf_grad", "botorch_two_outputs"}
ENTANGLED = {"sgpr", "kiss_gp", "deep_kernel", "bessel"}


def approximate(model, count=30, **options):
    return bvm.Problem(model, likelihood=bvm.Vecchia(count), **options)


@pytest.mark.parametrize("name", sorted({*ZOO, "heteroskedastic", "botorch_multitask"} - SHAPED - ENTANGLED))
def test_all_the_neighbours_give_the_exact_likelihood_and_information(name):
    model, before, exact = built(name)
    problem, theta = approximate(model, exact.observations - 1), exact.from_natural(moved(exact))[0]
    ours, theirs = bvm.information(problem, theta), bvm.information(exact, theta)
    assert_near(problem.log_likelihood(theta), exact.log_likelihood(theta), 1e-9)
    assert_near(ours.observed, theirs.observed, 1e-8)
    assert_near(ours.expected, theirs.expected, 1e-8)
    assert fingerprint(model) == before


@pytest.mark.parametrize("name", sorted(SHAPED | ENTANGLED))
def test_other_models_are_refused_with_the_reason(name):
    with pytest.raises(bvm.ModelError, match="no batch" if name in SHAPED else "two points at a time, because"):
        approximate(built(name)[0])


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(vecchia, "_PIECE_ENTRIES", {"cpu": 400, "cuda": 400})


def test_it_is_the_product_of_the_conditionals_given_the_nearest_earlier_points(small_pieces):
    x, y = sample_data(60, 2)
    model = PlainGP(x, y, scaled(kernels.MaternKernel(1.5))).double()
    problem = approximate(model, 5)
    order = torch.cdist(problem.approximation.x, x).argmin(1)
    assert sorted(order.tolist()) == list(range(60))
    mean, covariance, _ = reference_moments(model)

    def log_density(rows):
        return torch.distributions.MultivariateNormal(mean[rows], covariance[rows][:, rows]).log_prob(y[rows])

    expected = log_density(order[:1])
    for place in range(1, 60):
        given = order[(x[order[:place]] - x[order[place]]).norm(dim=1).argsort()[:5]]
        expected = expected + log_density(torch.cat([given, order[[place]]])) - log_density(given)
    assert_near(problem.log_likelihood(problem.theta), expected, 1e-10)


@pytest.mark.parametrize("kept", [0, 100])
def test_its_derivatives_are_those_of_its_values(small_pieces, monkeypatch, kept):
    monkeypatch.setattr(conditionals, "_KEPT_FOR_AUTOGRAD", kept)
    problem = approximate(built("matern32_linear_mean")[0], 4)
    theta, likelihood = problem.theta, problem.natural_likelihood.composed(problem.to_natural)
    gradient = differences(likelihood.value, theta)
    assert_near(likelihood.value_and_gradient(theta[None])[1][0], gradient, 1e-7)
    assert_near(torch.autograd.functional.jacobian(problem.log_likelihood, theta), gradient, 1e-7)
    hessian = differences(lambda points: likelihood.value_and_gradient(points)[1], theta)
    assert_near(bvm.information(problem, theta).observed, -hessian, 1e-7)
    assert_near(torch.autograd.functional.hessian(problem.log_likelihood, theta), hessian, 1e-7)


def test_predecessors_are_the_nearest_earlier_points():
    points = np.random.default_rng(0).standard_cauchy((700, 3))
    distances = np.where(np.tri(700, k=-1), cdist(points, points), np.inf)
    expected = np.where(np.sort(distances)[:, :9] < np.inf, distances.argsort()[:, :9], -1)
    assert (neighbors.predecessors(points, 9) == expected).all()
    assert (neighbors.predecessors(points, 9, 650) == expected[650:]).all()


def test_the_first_points_of_the_order_are_far_apart():
    generator = np.random.default_rng(0)
    points = generator.random((2000, 2))
    first = points[neighbors.spread_first(points, generator)[:50]]
    assert pdist(first).min() > 0.4 / math.sqrt(50) > 3 * pdist(points[:50]).min()


def test_neighbours_are_found_in_units_of_the_estimated_lengthscales():
    x = torch.rand(400, 2, dtype=F64) * torch.tensor([1.0, 1000.0])
    truth = PlainGP(x, x[:, 0], kernels.MaternKernel(1.5, ard_num_dims=2)).double()
    truth.covar_module.lengthscale, truth.likelihood.noise = torch.tensor([0.05, 500.0]), 0.01
    y = torch.linalg.cholesky(reference_moments(truth)[1]) @ torch.randn(400, dtype=F64)
    model = PlainGP(x, y, kernels.MaternKernel(1.5, ard_num_dims=2)).double()
    problem = approximate(model, 10)
    ((across, along),) = problem.approximation.scaled(torch.tensor([[0.05, 500.0]], dtype=F64))
    assert 0.6 < across / along < 1 / 0.6
    model.covar_module.lengthscale = torch.tensor([7.0, 0.1])
    assert_near(approximate(model, 10).log_likelihood(problem.theta), problem.log_likelihood(problem.theta), 1e-12)


def test_repeated_locations_and_missing_targets_work():
    x = torch.rand(40, 2, dtype=F64).repeat(10, 1)
    y = (5 * x).sin().sum(1) + 0.3 * torch.randn(400, dtype=F64)
    y[::7] = math.nan
    model = PlainGP(x, y, scaled(kernels.MaternKernel(0.5))).double()
    problem, exact = approximate(model, 60), bvm.information(model)
    assert problem.observations == exact.problem.observations == 342
    assert ((bvm.mle(problem).theta - exact.theta).abs() < 0.2 * exact.standard_error).all()


def test_botorchs_scalings_are_those_of_all_the_rows():
    from botorch.models import SingleTaskGP
    from botorch.models.transforms.input import InputStandardize

    x, y = sample_data(330, 1)
    model = SingleTaskGP(50 * x, y[:, None], 0.03 + 0.1 * x, input_transform=InputStandardize(1))
    exact = bvm.Problem(model)
    assert abs(approximate(model, 100).log_likelihood(exact.theta) - exact.log_likelihood(exact.theta)) < 0.5


def argo(dataset, rows=slice(None)):
    columns = dataset("argo_north_pacific")
    return spatial.Spatial(torch.stack([columns["lon"], columns["lat"]], 1)[rows], columns["temp100"][rows])


def test_the_estimate_is_near_the_exact_one_on_2000_argo_floats(dataset):
    """For this subset. Others reach 0.4 standard errors; see docs/benchmarks.md."""
    model = argo(dataset, torch.randperm(7317, generator=torch.Generator().manual_seed(0))[:2000])
    fit, exact = bvm.information(approximate(model)), bvm.Problem(model)
    likelihood, theta = exact.natural_likelihood.composed(exact.to_natural), fit.theta
    for _ in range(2):
        step = fit.covariance @ likelihood.value_and_gradient(theta[None])[1][0]
        theta = theta + step
    assert (step.abs() < 0.01 * fit.standard_error).all()
    assert ((theta - fit.theta).abs() < 0.2 * fit.standard_error).all()


def test_all_the_argo_floats_give_gpboosts_answer(dataset):
    """GPBoost 1.8.0 with 30 neighbours, as in scripts/peers. It takes the points in a random order, unlike us."""
    fit = bvm.information(approximate(argo(dataset), coordinates="natural"))
    estimate, error = torch.tensor([[1.2722, 16.580, 29.781, 3.9270], [0.02496, 0.6254, 2.995, 0.1803]], dtype=F64)
    assert ((fit.theta - estimate).abs() < 0.6 * error).all()
    assert ((fit.expected_covariance.diagonal().sqrt() / error - 1).abs() < 0.1).all()


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_nothing_is_as_large_as_the_covariance():
    model = spatial.model("field-3000")
    with LargestTensor() as largest:
        problem = approximate(model, 4)
        bvm.information(problem, problem.theta)
    assert 3000 < largest.entries < 3000**2 / 10


def test_an_exact_problem_that_is_too_large_points_to_it():
    model = spatial.Spatial(torch.rand(400_000, 2), torch.rand(400_000))
    with pytest.raises(bvm.TooLargeError, match=r"likelihood=torchbvm\.Vecchia"):
        bvm.mle(model)
    with pytest.raises(bvm.TooLargeError, match="with 5,000 neighbors"):
        approximate(model, 5000)


@pytest.mark.parametrize("count", [0, 2.5, "30"])
def test_the_neighbours_are_a_count(count):
    with pytest.raises(bvm.ArgumentError, match="neighbors must be an integer"):
        bvm.Vecchia(count)
