"""The default box follows the units of the data, whatever values the model starts from."""

import math

import pytest
import torch
from gpytorch import constraints, kernels, likelihoods, means

import torchbvm as bvm
from tests.model.more_models import RECORDABLE, plain
from tests.zoo import F64, BrownianKernel, PlainGP, scaled

# Each kernel, and the powers of the units of x and y in its parameters.
KERNELS = {
    "rbf": (lambda: scaled(kernels.RBFKernel()), [(0, 2), (1, 0)]),
    "matern_ard": (lambda: scaled(kernels.MaternKernel(ard_num_dims=1)), [(0, 2), (1, 0)]),
    "rq": (lambda: scaled(kernels.RQKernel()), [(0, 2), (1, 0), (0, 0)]),
    "periodic": (lambda: scaled(kernels.PeriodicKernel()), [(0, 2), (0, 0), (1, 0)]),
    "sum": (lambda: scaled(kernels.RBFKernel()) + kernels.LinearKernel(), [(0, 2), (1, 0), (-2, 2)]),
    "spectral": (lambda: kernels.SpectralMixtureKernel(1), [(0, 2), (-1, 0), (-1, 0)]),
    "kiss": (lambda: scaled(kernels.GridInterpolationKernel(kernels.RBFKernel(), 16, 1)), [(0, 2), (1, 0)]),
}


def rescaled(kernel, x_unit, y_unit, offset, mean=None):
    base = plain(n=30)
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=constraints.Positive())
    model = PlainGP(x_unit * base.train_inputs[0], y_unit * base.train_targets + offset, kernel, mean, likelihood)
    return bvm.Problem(model.double())


def marks(problem):
    return torch.cat([problem.priors.support, problem.scales.typical[None], problem.scales.starts(4)])


@pytest.mark.parametrize(("x_unit", "y_unit", "offset"), [(1e-3, 60.0, 850.0), (1e5, 1e-4, 0.0), (1e5, 1e6, -3e7)])
@pytest.mark.parametrize("name", KERNELS)
def test_the_box_and_the_starts_follow_the_units(name, x_unit, y_unit, offset):
    make, powers = KERNELS[name]
    units = torch.tensor([x_unit**i * y_unit**j for i, j in [(0, 2), (0, 1), *powers]], dtype=F64)
    converted = marks(rescaled(make(), x_unit, y_unit, offset))
    converted[:, 1] -= offset
    torch.testing.assert_close(converted / units, marks(rescaled(make(), 1.0, 1.0, 0.0)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("y_unit", [1e-7, 1e7])
def test_the_box_of_loadings_follows_the_units(y_unit):
    def support(unit):
        model = RECORDABLE["coregionalisation"]()
        model.likelihood = likelihoods.MultitaskGaussianLikelihood(2, noise_constraint=constraints.Positive())
        model.train_targets *= unit
        problem = bvm.Problem(model)
        powers = [
            0 if "lengthscale" in name else 1 if "factor" in name or "mean" in name else 2 for name in problem.names
        ]
        return problem.priors.support / unit ** torch.tensor(powers, dtype=F64)

    torch.testing.assert_close(support(y_unit), support(1.0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("y_unit", [1e-7, 1e7])
def test_the_box_of_logarithms_shifts_with_the_units(y_unit):
    usual, other = (rescaled(BrownianKernel(), 1.0, unit, 0.0).priors.support[:, 2:] for unit in (1.0, y_unit))
    torch.testing.assert_close(other - 2 * math.log(y_unit), usual, rtol=0, atol=1e-4)


class PrecisionKernel(kernels.RBFKernel):
    def __init__(self):
        super().__init__()
        self.log_precision = torch.nn.Parameter(torch.tensor(0.0))

    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params) / self.log_precision.exp()


def test_the_box_of_a_precision_shifts_the_other_way():
    usual, other = (rescaled(PrecisionKernel(), 1.0, unit, 0.0).priors.support[:, -1] for unit in (1.0, 1e7))
    torch.testing.assert_close(other + 2 * math.log(1e7), usual, rtol=0, atol=1e-4)


def test_the_box_of_a_linear_mean_follows_the_units():
    unit, other = (
        rescaled(scaled(kernels.RBFKernel()), *units, means.LinearMean(1)).priors.support
        for units in [(1.0, 1.0, 0.0), (1e5, 60.0, 0.0)]
    )
    units = torch.tensor([60**2, 60 / 1e5, 60, 60**2, 1e5], dtype=F64)
    torch.testing.assert_close(other / units, unit, rtol=1e-6, atol=0)


def test_the_box_ignores_the_starting_values():
    model = plain()
    usual = bvm.Problem(model).priors.support
    model.covar_module.outputscale, model.covar_module.base_kernel.lengthscale = 1e6, 1e-5
    model.likelihood.noise, model.mean_module.constant = 1e3, -400.0
    torch.testing.assert_close(bvm.Problem(model).priors.support, usual, rtol=1e-6, atol=0)


def test_each_column_gets_its_own_lengthscale_box():
    base = plain(d=2)
    x, y = base.train_inputs[0], base.train_targets
    units = torch.tensor([1e-3, 1e5], dtype=F64)
    usual, other = (bvm.Problem(PlainGP(u * x, y, kernels.RBFKernel(ard_num_dims=2))) for u in (1, units))
    torch.testing.assert_close(other.priors.support[:, 2:] / units, usual.priors.support[:, 2:], rtol=1e-9, atol=0)


def test_only_the_edges_that_are_not_constraints_count_as_invented():
    problem = bvm.Problem(plain(scaled(kernels.RBFKernel(lengthscale_constraint=constraints.Interval(0.1, 2.0)))))
    assert problem.priors.invented.tolist() == [[False, True, True, False], [True, True, True, False]]


def test_the_true_period_is_among_the_starts():
    x = torch.linspace(0, 700, 120, dtype=F64)
    problem = bvm.Problem(PlainGP(x, (2 * math.pi * x / 37).sin() + x / 100, scaled(kernels.PeriodicKernel())))
    assert (problem.scales.starts(8)[:, -1] / 37 - 1).abs().min() < 0.01


@pytest.mark.parametrize(
    ("x", "y"),
    [([0.5], [1.0]), ([0.0, 1.0], [1.0, 2.0]), ([0.0, 0.5, 1.0], [0.0] * 3), ([2.0] * 3, [1.0, 2.0, 4.0])],
    ids=["one point", "two points", "zero targets", "one location"],
)
@pytest.mark.parametrize("name", ["rbf", "periodic", "spectral"])
def test_degenerate_data_still_get_a_finite_box(name, x, y):
    problem = bvm.Problem(PlainGP(torch.tensor(x), torch.tensor(y), KERNELS[name][0]()))
    lower, upper = problem.from_natural(problem.priors.support)
    assert ((upper - lower).isfinite() & (lower < upper)).all()
    assert problem.natural_likelihood.value(problem.scales.typical[None]).isfinite().all()
