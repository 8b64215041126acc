"""What must hold for any model: kernels, priors and data are drawn by Hypothesis, the same on every run."""

import operator
from typing import NamedTuple

import gpytorch
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from hypothesis import given, settings
from hypothesis import strategies as st

import torchbvm as bvm
from tests.inference.mixing import equally_likely
from tests.model.oracles import assert_near, fingerprint, moved
from tests.zoo import F64, PlainGP, reference_loglik, scaled

quickly = settings(max_examples=12, derandomize=True, database=None, deadline=None)

PRIORS = {
    "none": lambda: None,
    "gamma": lambda: priors.GammaPrior(2.0, 3.0),
    "log": lambda: priors.LogNormalPrior(0.0, 1.0),
}
LEAVES = {
    "rbf": lambda d, prior: kernels.RBFKernel(ard_num_dims=d, lengthscale_prior=prior),
    "rough": lambda d, prior: kernels.MaternKernel(0.5, lengthscale_prior=prior),
    "matern": lambda d, prior: kernels.MaternKernel(2.5, ard_num_dims=d, lengthscale_prior=prior),
    "first column": lambda d, prior: kernels.RQKernel(active_dims=[0], lengthscale_prior=prior),
    "periodic": lambda d, prior: kernels.PeriodicKernel(period_length_prior=prior),
    "linear": lambda d, prior: kernels.LinearKernel(variance_prior=prior),
}
MEANS = {"zero": lambda d: means.ZeroMean(), "constant": lambda d: means.ConstantMean(), "linear": means.LinearMean}


class Recipe(NamedTuple):
    kernel: tuple  # a leaf and its prior, or an operation and its operands
    mean: str
    rows: int
    columns: int
    seed: int

    def data(self):
        generator = torch.Generator().manual_seed(self.seed)
        x = torch.rand(self.rows, self.columns, dtype=F64, generator=generator)
        return x, (5 * x).sin().sum(1) + 0.3 * torch.randn(self.rows, dtype=F64, generator=generator)

    def model(self, rows=slice(None)):
        def kernel(head, *rest):
            if head in LEAVES:
                return LEAVES[head](self.columns, PRIORS[rest[0]]())
            return head(*(kernel(*part) for part in rest))

        torch.default_generator.manual_seed(self.seed)  # a linear mean starts at random
        return PlainGP(
            *(part[rows] for part in self.data()), kernel(*self.kernel), MEANS[self.mean](self.columns)
        ).double()


def combined(parts):
    return st.tuples(st.just(scaled), parts) | st.tuples(st.sampled_from([operator.add, operator.mul]), parts, parts)


KERNELS = st.recursive(st.tuples(st.sampled_from(list(LEAVES)), st.sampled_from(list(PRIORS))), combined, max_leaves=3)
RECIPES = st.builds(
    Recipe, KERNELS, st.sampled_from(list(MEANS)), st.integers(2, 25), st.integers(1, 3), st.integers(0, 99)
)


@quickly
@given(RECIPES)
def test_the_likelihood_is_the_dense_one_alone_or_in_a_batch(recipe):
    problem = bvm.Problem(recipe.model())
    natural = moved(problem, 3)
    together = problem.log_likelihood(problem.from_natural(natural))
    assert_near(together, [reference_loglik(problem.model_at(point)) for point in natural], 1e-6)
    assert_near(
        together, torch.stack([problem.log_likelihood(point) for point in problem.from_natural(natural)]), 1e-12
    )


@quickly
@given(RECIPES)
def test_vecchia_with_all_the_neighbours_is_exact(recipe):
    exact, approximate = (bvm.Problem(recipe.model(), likelihood=kind) for kind in ("ml", bvm.Vecchia(30)))
    theta = exact.from_natural(moved(exact))[0]
    assert_near(bvm.information(approximate, theta).observed, bvm.information(exact, theta).observed, 1e-7)


@quickly
@given(RECIPES)
def test_the_order_of_the_rows_changes_nothing(recipe):
    order = torch.randperm(recipe.rows, generator=torch.Generator().manual_seed(0))
    first, second = bvm.Problem(recipe.model()), bvm.Problem(recipe.model(order))
    theta, x = first.from_natural(moved(first, 2)), recipe.data()[0] + 0.1
    assert_near(bvm.information(second, theta[0]).observed, bvm.information(first, theta[0]).observed, 1e-8)
    assert_near(second.log_prior(theta), first.log_prior(theta), 1e-6)
    variances = (bvm.predict(equally_likely(problem, theta), x, components=2).variance for problem in (first, second))
    assert_near(*variances, 1e-8)


@quickly
@given(RECIPES)
def test_the_model_and_the_global_state_are_untouched(recipe):
    def state():
        flags = gpytorch.settings.trace_mode, gpytorch.settings.lazily_evaluate_kernels, gpytorch.settings.prior_mode
        return (
            fingerprint(model),
            torch.get_rng_state().tolist(),
            torch.get_default_dtype(),
            [flag.on() for flag in flags],
        )

    model = recipe.model()
    before = state()
    bvm.standard_errors(model)
    bvm.predict(bvm.mle(model), recipe.data()[0], True).sample(2)
    assert state() == before


@settings(quickly, max_examples=8)
@given(st.sampled_from([0.5, 1.5, 2.5]), st.integers(-6, 9), st.integers(-6, 6), st.integers(0, 99))
def test_other_units_change_only_the_units_of_the_answer(nu, x_power, y_power, seed):
    def fit(x_unit, y_unit):
        x, y = Recipe((), "", 60, 1, seed).data()
        likelihood = likelihoods.GaussianLikelihood(noise_constraint=constraints.Positive())
        model = PlainGP(x * x_unit, y * y_unit, scaled(kernels.MaternKernel(nu)), likelihood=likelihood).double()
        found, units = bvm.information(model), torch.tensor([y_unit**2, y_unit, y_unit**2, x_unit], dtype=F64)
        natural = found.problem.to_natural(found.theta)
        return natural / units, found.standard_error * torch.where(torch.arange(4) == 1, 1, natural) / units

    (estimate, error), (other_estimate, other_error) = fit(1.0, 1.0), fit(10.0**x_power, 10.0**y_power)
    assert ((other_estimate - estimate).abs() <= 1e-3 * error).all()
    torch.testing.assert_close(other_error, error, rtol=1e-3, atol=0)
