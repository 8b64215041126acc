"""Interpolation, the Mercer expansion and linear functionals, against exact values."""

import math

import pytest
import torch
from gpytorch import kernels as stock

import torchbvm as bvm
from tests.model.oracles import assert_near
from tests.quadrature.cases import NODES, UNIT, VALUES, having, rbf
from tests.zoo import F64
from torchbvm import kernels
from torchbvm import quadrature as bq

TABLE = {  # the interpolant and the power function at 0.3, then the integral and its variance
    "matern": (
        lambda: having(kernels.ProductMaternKernel(1.5), lengthscale=0.5),
        1.719837835,
        0.3069734112,
        1.175940054,
        0.005520685768,
    ),
    "gaussian": (lambda: rbf(0.5**0.5), 1.915898401, 0.02255388374, 1.138774885, 6.960657799e-5),
    "multiquadric": (
        lambda: having(kernels.InverseMultiquadricKernel(1), lengthscale=1.0),
        1.880573984,
        0.05416147455,
        1.160182214,
        0.0002701174843,
    ),
    "askey": (
        lambda: having(kernels.AskeyKernel(), lengthscale=1.0),
        1.425572519,
        0.6300369552,
        1.097658544,
        0.03783356169,
    ),
    "wendland": (
        lambda: having(kernels.WendlandKernel(), lengthscale=1.0),
        1.741467437,
        0.407308948,
        1.1723392,
        0.009264931459,
    ),
    "brownian": (kernels.BrownianKernel, 1.5, 0.1**0.5, 1.125, 31 / 3000),
}


@pytest.mark.parametrize("name", TABLE)
def test_three_evaluations(name):
    make, *expected = TABLE[name]
    fit, result = (
        bq.interpolate(make(), NODES, VALUES),
        bq.integrate((NODES, VALUES), UNIT, kernel=make(), calibration="fixed"),
    )
    found = fit([0.3]), bq.power_function(make(), NODES, [0.3]), result.mean, result.variance
    assert [each.item() for each in found] == pytest.approx(expected, rel=1e-8)
    assert bq.worst_case_error(make(), UNIT, NODES).square().item() == pytest.approx(expected[-1], rel=1e-8)
    assert_near(result.weights, bq.optimal_weights(make(), UNIT, NODES), 1e-10)
    assert_near(fit.cardinal(NODES), torch.eye(3, dtype=F64), 1e-10)
    assert fit.jitter == result.jitter == 0


def test_the_norm_equal_weights_and_the_student_scale():
    kernel = TABLE["matern"][0]().requires_grad_(False)
    assert bq.interpolate(kernel, NODES, VALUES).norm.square().item() == pytest.approx(6.17569854, rel=1e-8)
    assert bq.worst_case_error(kernel, UNIT, NODES, [1 / 3] * 3).square().item() == pytest.approx(
        0.00637749775, rel=1e-8
    )
    for calibration, reach, variance in [("marginal", 3.182446305, 3), ("empirical", 1.959963985, 1)]:
        result = bq.integrate((NODES, VALUES), UNIT, kernel=kernel, calibration=calibration)
        assert (result.interval()[1] - result.mean).item() == pytest.approx(reach * 0.1066053329, rel=1e-8)
        assert result.variance.item() == pytest.approx(variance * 0.1066053329**2, rel=1e-8)


def test_the_error_bound_holds_and_is_attained():
    kernel, x = TABLE["matern"][0](), torch.linspace(0, 1, 101, dtype=F64)
    centres = torch.cat([NODES, x[[30]]])
    truth = bq.interpolate(kernel, centres, [1.0, 2.0, 0.5, -1.0])
    fit = bq.interpolate(kernel, NODES, VALUES)
    errors, bounds = (truth(x) - fit(x)).abs(), fit.error_bound(x, truth.norm)
    assert (errors <= bounds + 1e-6).all()
    assert errors[30].item() == pytest.approx(bounds[30].item(), rel=1e-9)
    with pytest.raises(bvm.ArgumentError, match="at least"):
        fit.error_bound(x, 1.0)


def test_repeats_a_brownian_origin_and_crowded_nodes():
    brownian = kernels.BrownianKernel()
    assert bq.interpolate(brownian, [0.0, 0.5, 0.5, 1.0], [0.0, 1.0, 1.0, 3.0])([0.25, 0.75]).tolist() == pytest.approx(
        [0.5, 2.0]
    )
    assert bq.optimal_weights(brownian, UNIT, [0.0, 0.5, 0.5, 1.0]).tolist() == pytest.approx([0, 0.5, 0, 0.25])
    prior = bq.integrate(([0.0], [0.0]), UNIT, kernel=brownian, calibration="fixed")
    assert (prior.mean.item(), prior.variance.item()) == pytest.approx((0, 1 / 3))
    for nodes, message in [([0.0, 0.5], "all zero at"), ([0.5, 0.5], "repeated with different values")]:
        with pytest.raises(bvm.ArgumentError, match=message):
            bq.integrate((nodes, [1.0, 2.0]), UNIT, kernel=brownian)
    x = torch.linspace(0, 1, 200, dtype=F64)
    crowded = bq.interpolate(rbf(0.5), x, x.sin())
    assert 0 < crowded.jitter < 1e-10
    assert_near(crowded(x[:-1] + 0.002), (x[:-1] + 0.002).sin(), 1e-6)


def test_fill_distances():
    assert bq.fill_distance(NODES, UNIT).item() == pytest.approx(0.2)
    assert bq.fill_distance([0.4, 0.5], UNIT).item() == 0.5
    side, square = torch.linspace(0, 1, 5, dtype=F64), bq.Uniform([0, 0], [1, 1])
    assert bq.fill_distance(torch.cartesian_prod(side, side), square).item() == pytest.approx(0.125 * 2**0.5, rel=1e-4)
    assert bq.fill_distance([[0.2, 0.4]], square).item() == pytest.approx(1.0)


def test_the_mercer_expansion_of_brownian_motion():
    found, rates = bq.mercer(kernels.BrownianKernel(), UNIT, 5, 512), (torch.arange(5, dtype=F64) + 0.5) * math.pi
    assert ((found.eigenvalues - rates**-2).abs() < found.error).all()
    assert found.error.max() < 1e-5
    x = torch.linspace(0, 1, 9, dtype=F64)
    assert_near(found.eigenfunctions(x).abs(), (2**0.5 * (x[:, None] * rates).sin()).abs(), 1e-3)


def test_the_mercer_eigenvalues_of_an_rbf_kernel_under_a_normal():
    found, total = bq.mercer(rbf(1.0), bq.Gaussian(0.0, 1.0), 4), 0.75 + 5**0.5 / 4
    assert found.eigenvalues.tolist() == pytest.approx([(0.5 / total) ** (j + 0.5) for j in range(4)], rel=0.01)


def test_poissons_equation():
    inside = torch.tensor([0.25, 0.5, 0.75], dtype=F64)
    observations = [(bq.Value([0.0, 1.0]), [0, 0]), (-bq.Laplacian(inside), math.pi**2 * (math.pi * inside).sin())]
    found = bq.condition(rbf(0.1**0.5), observations).predict(bq.Value([0.5]))
    assert (found.mean.item(), found.variance.item()) == pytest.approx((0.957507816, 0.002026446436), rel=1e-8)


SMOOTH = {
    "rbf": lambda: rbf([[0.5, 0.7]], ard_num_dims=2),
    "matern": lambda: having(stock.MaternKernel(2.5), lengthscale=1.5),
    "product_matern": lambda: having(kernels.ProductMaternKernel(4.5), lengthscale=1.0),
    "sum": lambda: (
        having(stock.RQKernel(), lengthscale=0.7, alpha=2.0) + stock.ConstantKernel() + rbf(0.5, active_dims=[0])
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_poissons_equation_on_a_square(name):
    side, square = torch.linspace(0, 1, 9, dtype=F64), bq.Uniform([0, 0], [1, 1])
    grid = torch.cartesian_prod(side, side)
    edge, x = ((grid == 0) | (grid == 1)).any(1), bq.sobol(square, 32)

    def solution(x):
        return (math.pi * x).sin().prod(1)

    solved = bq.condition(
        SMOOTH[name](),
        [(bq.Value(grid[edge]), solution(grid[edge])), (-bq.Laplacian(grid), 2 * math.pi**2 * solution(grid))],
    )
    slope = math.pi * (math.pi * x[:, 0]).cos() * (math.pi * x[:, 1]).sin()
    for functional, truth in [
        (bq.Value(x), solution(x)),
        (bq.Derivative(x, (1, 0)), slope),
        (bq.Average(square), 4 / math.pi**2),
    ]:
        mean, variance = solved.predict(functional)
        assert (mean - truth).abs().max() < 0.1 * mean.abs().max()
        assert ((mean - truth).abs() < 15 * variance.sqrt() + 1e-5).all()


@pytest.mark.parametrize("name", SMOOTH)
def test_every_functional_of_the_mean_is_that_of_its_values(name):
    x, square, step = bq.sobol(bq.Uniform([0, 0], [1, 1]), 4), bq.Uniform([0, 0], [1, 1]), 1e-3
    half, operator = bq.Uniform([0, 0], [0.5, 1]), bq.Derivative(x[2:], (1, 1)) - 2 * bq.Value(x[2:])
    given = bq.condition(
        SMOOTH[name](), [(bq.Average(square), 1.0), (bq.Laplacian(x[:2]), [3.0, -1.0]), (operator, [0.5, 1.0])]
    )
    y = torch.tensor([[0.31, 0.77]], dtype=F64)

    def values(*offsets):
        return given.predict(bq.Value(y + step * torch.tensor(offsets, dtype=F64))).mean

    laplacian = (values([1, 0], [-1, 0], [0, 1], [0, -1]).sum() - 4 * values([0, 0])) / step**2
    assert_near(given.predict(bq.Laplacian(y)).mean, laplacian, 1e-4)
    for box in (square, half):
        assert given.predict(bq.Average(box)).mean.item() == pytest.approx(
            given.predict(bq.Value(bq.sobol(box, 1024))).mean.mean().item(), abs=1e-3
        )
    assert given.predict(bq.Average(square)).variance < 1e-12


@pytest.mark.parametrize("seed", range(2))
def test_an_average_over_samples_has_their_monte_carlo_error(seed):
    x, count = torch.linspace(0, 1, 8, dtype=F64), 20_000
    samples, values = bq.Samples(bq.monte_carlo(UNIT, count, seed)), (bq.Value(x), (3 * x).sin())
    truth, error = (1 - math.cos(3)) / 3, (3 * samples.points).sin().std() / math.sqrt(count)
    mean, variance = bq.condition(rbf(0.3), [values]).predict(bq.Average(samples))
    assert abs(mean - truth) < 4 * error
    assert 0.45 < variance.sqrt() / error < 1.7  # from 16 streams
    mean, variance = bq.condition(rbf(0.3), [values, (bq.Average(samples), truth)]).predict(bq.Value([0.05]))
    assert abs(mean - math.sin(0.15)) < variance.sqrt() < 0.01


def test_averages_over_several_boxes():
    def average(lower, upper):
        return bq.Average(bq.Uniform(lower, upper)), (math.cos(3 * lower) - math.cos(3 * upper)) / 3 / (upper - lower)

    x = torch.linspace(0, 1, 6, dtype=F64)
    bins = [average(index / 4, (index + 1) / 4) for index in range(4)]
    for observations in (bins, [(bq.Value(x), (3 * x).sin()), average(0, 1)]):
        given = bq.condition(rbf(0.3), observations)
        for functional, truth in [average(0, 0.5), (bq.Value([0.3]), math.sin(0.9))]:
            mean, variance = given.predict(functional)
            assert abs(mean - truth) < 4 * variance.sqrt() < 0.25


def test_the_fourth_derivative_of_a_matern_kernel_at_zero():
    far = bq.condition(having(stock.MaternKernel(2.5), lengthscale=0.5), [(bq.Value([1e3]), 0.0)])
    variances = [far.predict(bq.Derivative([0.0], order)).variance.item() for order in (1, 2)]
    assert variances == pytest.approx([5 / 3 / 0.5**2, 25 / 0.5**4], rel=1e-10)


@pytest.mark.parametrize(
    ("kernel", "observations", "message"),
    [
        (lambda: stock.MaternKernel(1.5), lambda: [(bq.Laplacian([0.5]), 1.0)], "too rough for derivatives of order 2"),
        (lambda: stock.MaternKernel(0.5), lambda: [(bq.Average(UNIT), 1.0), (bq.Derivative([0.5]), 1.0)], "too rough"),
        (kernels.WendlandKernel, lambda: [(bq.Laplacian([0.5]), 1.0)], "Derivatives need a kernel"),
        (stock.RBFKernel, lambda: [(bq.Value([0.5, 0.5]), [1.0, 2.0])], "contradict each other"),
        (stock.RBFKernel, lambda: [(bq.Value([0.5]), [1.0, 2.0])], r"shape \(1,\)"),
        (stock.RBFKernel, lambda: [(bq.Value([0.5]), 1.0), (bq.Value([[0.5, 0.5]]), 1.0)], r"shape \(n, 1\)"),
        (stock.RBFKernel, lambda: [([0.5], 1.0)], "Give a Value"),
        (stock.RBFKernel, lambda: [(bq.Derivative([[0.5, 0.5]]), 1.0)], "one for each column"),
        (stock.RBFKernel, list, "list of pairs"),
    ],
)
def test_bad_observations(kernel, observations, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        bq.condition(kernel(), observations())


@pytest.mark.parametrize("nu", [4.2, 4.5, 7.0])
def test_the_fourth_derivative_of_a_barely_smooth_kernel_has_its_prior_variance_far_from_the_data(nu):
    kernel = kernels.ProductMaternKernel(nu).double().initialize(lengthscale=torch.tensor(1.0, dtype=F64))
    found = bq.condition(kernel, [(bq.Value([0.0]), [1.0])]).predict(bq.Derivative([50.0], 4))
    assert found.variance.item() == pytest.approx(105 * nu**4 * math.gamma(nu - 4) / math.gamma(nu), rel=1e-9)
