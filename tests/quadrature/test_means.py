"""Kernel means against numerical integration of the real kernels."""

import functools

import pytest
import scipy.special
import torch
from gpytorch import kernels as stock

import torchbvm as bvm
from tests.quadrature.cases import UNIT, having, rbf
from tests.zoo import F64
from torchbvm import kernels
from torchbvm import quadrature as bq

ARD = {"ard_num_dims": 2}
SCALES = [[0.6, 1.4]]
KERNELS = {
    "rbf": lambda: rbf(SCALES, **ARD),
    "matern_1/2": lambda: having(stock.MaternKernel(0.5, **ARD), lengthscale=SCALES),
    "matern_5/2": lambda: having(stock.MaternKernel(2.5), lengthscale=0.7),
    "rq": lambda: having(stock.RQKernel(**ARD), lengthscale=SCALES, alpha=0.4),
    "nearly_rbf": lambda: having(stock.RQKernel(), lengthscale=0.5, alpha=300.0),
    "multiquadric": lambda: having(kernels.InverseMultiquadricKernel(1.5), lengthscale=0.8),
    "scaled_sum": lambda: (
        having(stock.ScaleKernel(rbf(0.4, active_dims=[1])), outputscale=3.0)
        + having(stock.LinearKernel(), variance=0.5)
        + stock.ConstantKernel().double()
    ),
}
SEPARABLE = {
    "product_1/2": lambda: having(kernels.ProductMaternKernel(0.5, **ARD), lengthscale=SCALES),
    "product_5/2": lambda: having(kernels.ProductMaternKernel(2.5, **ARD), lengthscale=SCALES),
    "product_any": lambda: having(kernels.ProductMaternKernel(1.3), lengthscale=0.5),
    "brownian": lambda: having(kernels.BrownianKernel(), variance=2.0),
    "two_columns": lambda: (
        rbf(0.4, active_dims=[1]) * having(stock.MaternKernel(1.5, active_dims=[0]), lengthscale=0.9)
    ),
}
OTHERS = {
    "periodic": lambda: stock.PeriodicKernel().double(),
    "wendland": lambda: having(kernels.WendlandKernel(), lengthscale=1.5),
    "one_column_twice": lambda: rbf(0.7) * having(stock.MaternKernel(), lengthscale=1.0),
    "a_repeated_column": lambda: rbf(0.7, active_dims=[1, 1]),
    "sobolev_elsewhere": lambda: kernels.SobolevKernel().double(),
}
BOX, NORMAL = bq.Uniform([-0.5, 0.2], [1.0, 1.1]), bq.Gaussian([0.3, -0.2], [0.5, 0.2])
CORRELATED = bq.Gaussian([0.3, -0.2], [[0.5, 0.2], [0.2, 0.3]])
POINTS = torch.tensor([[0.1, 0.4], [-0.9, 2.0], [1.0, 0.2]], dtype=F64)


@functools.cache
def fine_rule(measure, order):
    """A tensor product of Gauss-Legendre rules."""
    nodes, weights = (torch.tensor(part) for part in scipy.special.roots_legendre(order))
    grid, weights = torch.cartesian_prod(nodes, nodes), weights.outer(weights).flatten()
    if isinstance(measure, bq.Uniform):
        return measure.from_unit((grid + 1) / 2), weights / 4
    weights = weights * (-0.5 * (6.5 * grid).square().sum(1)).exp()
    return measure.mean + 6.5 * grid @ measure.factor.T, weights / weights.sum()


@torch.no_grad()
def by_brute_force(kernel, measure):
    points, weights = fine_rule(measure, 500)
    return weights @ kernel(points, POINTS).to_dense()


CLOSED = [(name, measure) for name in KERNELS for measure in (BOX, CORRELATED)]
CLOSED += [(name, measure) for name in SEPARABLE for measure in (BOX, NORMAL)]


@pytest.mark.parametrize(
    ("name", "measure"), CLOSED, ids=lambda each: each if isinstance(each, str) else type(each).__name__
)
def test_closed_forms(name, measure):
    kernel = (KERNELS | SEPARABLE)[name]()
    found = bq.kernel_mean(kernel, measure, POINTS)
    assert not found.error.any()
    assert found.total_error == 0
    # A kink limits the brute force.
    tolerance = 1e-4 if name in ("matern_1/2", "product_1/2", "brownian") else 1e-6
    torch.testing.assert_close(found.values, by_brute_force(kernel, measure), rtol=0, atol=tolerance)
    points, weights = fine_rule(measure, 60)
    averaged = weights @ bq.kernel_mean(kernel, measure, points).values
    assert found.total.item() == pytest.approx(averaged.item(), abs=1e-2 if name == "brownian" else 1e-6)


def test_the_brownian_total_under_a_normal():
    x = torch.special.ndtri(torch.linspace(0, 1, 400_001, dtype=F64)[1::2]) * 0.7 + 0.3
    found = bq.kernel_mean(kernels.BrownianKernel(), bq.Gaussian(0.3, 0.49), x)
    assert found.total.item() == pytest.approx(found.values.mean().item(), rel=1e-6)


@pytest.mark.parametrize("name", [*OTHERS, "product_5/2"])
@torch.no_grad()
def test_the_numerical_route_knows_its_error(name):
    kernel, (points, weights) = (OTHERS | SEPARABLE)[name](), fine_rule(CORRELATED, 50)
    points, weights = points[weights > 1e-8], weights[weights > 1e-8]
    values, total = by_brute_force(kernel, CORRELATED), weights @ kernel(points).to_dense() @ weights
    for measure, most_error in [(CORRELATED, 1e-3), (bq.Samples(bq.monte_carlo(CORRELATED, 5000)), 0.01)]:
        found = bq.kernel_mean(kernel, measure, POINTS)
        assert ((found.values - values).abs() < 5 * found.error + 1e-6).all()
        assert 0 < found.error.max() < most_error
        assert abs(found.total - total) < 5 * found.total_error + 3e-3 < 0.1


def test_a_matern_kernel_of_any_smoothness():
    found = bq.kernel_mean(having(kernels.ProductMaternKernel(1.3), lengthscale=0.5), UNIT, [0.3])
    assert (found.values.item(), found.total.item()) == pytest.approx((0.7198676144, 0.6775560454), rel=1e-9)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_the_sobolev_kernels_integrate_to_one(order):
    kernel, box = having(kernels.SobolevKernel(order), variance=3.0), bq.Uniform([0, 0], [1, 1])
    found = bq.kernel_mean(kernel, box, POINTS)
    assert found.values.tolist() == [found.total.item()] * 3 == [1.0] * 3
    assert by_brute_force(kernel, box).tolist() == pytest.approx([1.0] * 3, abs=1e-5)


@pytest.mark.parametrize("lengthscale", [1e-7, 1e7])
@pytest.mark.parametrize("nu", [0.5, 1.3, 2.5])
def test_extreme_lengthscales_keep_their_digits(nu, lengthscale):
    found = bq.kernel_mean(having(kernels.ProductMaternKernel(nu), lengthscale=lengthscale), UNIT, [0.5])
    area = lengthscale * (2 * torch.pi / nu) ** 0.5 * scipy.special.poch(nu, 0.5)
    assert [found.values.item(), found.total.item()] == pytest.approx([min(1, area)] * 2, rel=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bq.Uniform([0, 1], [1, 1]), "lower < upper"),
        (lambda: bq.Uniform([0], [1, 1]), "one length"),
        (lambda: bq.Uniform([0], [float("inf")]), "infinite"),
        (lambda: bq.Gaussian([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: bq.Gaussian([0, 0], [1, 1, 1]), r"Give \(d,\) and \(d, d\)"),
        (lambda: bq.Samples([[1.0]]), "at least 16"),
        (lambda: bq.kernel_mean("rbf", UNIT, [0.5]), "Give a GPyTorch kernel"),
        (lambda: bq.kernel_mean(rbf(1.0), (0, 1), [0.5]), "Give a measure"),
        (lambda: bq.kernel_mean(rbf(1.0), BOX, [[0.5]]), r"shape \(n, 2\)"),
        (lambda: bq.kernel_mean(stock.RBFKernel(ard_num_dims=2), UNIT, [0.5]), "several columns"),
        (lambda: bq.kernel_mean(stock.RBFKernel(ard_num_dims=3), BOX, POINTS), "cannot take points with 2"),
        (lambda: bq.kernel_mean(stock.RBFKernel(batch_shape=torch.Size([2])), UNIT, [0.5]), "a batch"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        make()
