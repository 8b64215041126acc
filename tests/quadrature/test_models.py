"""The integral of a model against averages of its own predictions."""

import functools

import pytest
import scipy.special
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize, Warp
from gpytorch import kernels, means
from gpytorch.distributions import MultivariateNormal
from torch.distributions import LogNormal

import torchbvm as bvm
from tests.inference.published import drawn
from tests.model.oracles import built, fingerprint
from tests.zoo import F64, PlainGP, scaled
from torchbvm import quadrature as bq

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")

X, Y = drawn(12, 0.2)
X, Y = 10 + 5 * X[:, None], 100 + 20 * Y[:, None]
BOX, WIDE = bq.Uniform([10.5], [14.5]), bq.Uniform([5], [20])


class Bending(PlainGP):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x) + x[:, 0].sin(), self.covar_module(x.square() / 20))


class Folded(PlainGP):
    """Like its kernel except in one tail."""

    def forward(self, x):
        return super().forward(x.clamp_min(11.6))


class Kinked(PlainGP):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x) + 100 * (x[:, 0] - 13.4).relu(), self.covar_module(x))


class Moody(PlainGP):
    def forward(self, x):
        return super().forward(x if self.training else 2 * x)


def conditioned_beyond_its_bounds():
    model = SingleTaskGP(X[:8], Y[:8], input_transform=Normalize(1))
    model.posterior(X[:1])
    return model.condition_on_observations(X[8:], Y[8:])


def sparse():
    model = PlainGP(X, Y[:, 0], kernels.RBFKernel())
    model.covar_module = kernels.InducingPointKernel(model.covar_module, X[::4].clone(), model.likelihood)
    return model.double()


def with_gap():
    return PlainGP(X, Y[:, 0].index_fill(0, torch.tensor(3), torch.nan) - 100, scaled(kernels.MaternKernel()))


MODELS = {  # and whether they have a closed form
    "linear_mean": (lambda: PlainGP(X, Y[:, 0], scaled(kernels.MaternKernel(1.5)), means.LinearMean(1)), True),
    "botorch": (lambda: SingleTaskGP(X, Y, input_transform=Normalize(1)), True),
    "botorch_in_eval_mode": (lambda: SingleTaskGP(X, Y, input_transform=Normalize(1)).eval(), True),
    "botorch_warp": (lambda: SingleTaskGP(X, Y, input_transform=warp()), False),
    "own_forward": (lambda: Bending(X, Y[:, 0] - 100, scaled(kernels.RBFKernel())), False),
    "folded": (lambda: Folded(X[4:], Y[4:, 0] - 100, scaled(kernels.RBFKernel())), False),
    "kinked_mean": (lambda: Kinked(X[:8], Y[:8, 0] - 100, scaled(kernels.RBFKernel())), False),
    "conditioned": (conditioned_beyond_its_bounds, True),
    "periodic": (lambda: PlainGP(X, Y[:, 0] - 100, kernels.PeriodicKernel()), False),
}


def warp():
    transform = Warp(1, [0], bounds=torch.tensor([[10.0], [15.0]], dtype=F64)).double()
    transform.concentration0.data.fill_(2.0)
    return transform


LEGENDRE = scipy.special.roots_legendre(300)


@torch.no_grad()
def by_prediction(model, measure):
    nodes, weights = map(torch.tensor, LEGENDRE)
    if isinstance(measure, bq.Uniform):
        x, weights = measure.from_unit((nodes[:, None] + 1) / 2), weights / 2
    else:
        x, weights = measure.mean + 7 * nodes[:, None] * measure.factor, weights * (-24.5 * nodes.square()).exp()
    law = model.posterior(x).distribution if hasattr(model, "posterior") else model.eval()(x)
    weights = weights / weights.sum()
    return weights @ law.mean, weights @ law.covariance_matrix @ weights


@pytest.mark.parametrize("measure", [BOX, bq.Gaussian([12.5], [0.1])], ids=["box", "normal"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model(name, measure):
    make, closed = MODELS[name]
    model = make().double()
    before, result = fingerprint(model), bq.integrate(model, measure)
    assert fingerprint(model) == before
    mean, variance = by_prediction(model, measure)
    assert (result.numerical_error == 0) == closed
    assert abs(result.mean - mean) <= 5 * result.numerical_error + 1e-6 * abs(mean)
    assert result.variance.item() == pytest.approx(variance.item(), rel=1e-4 if closed else 0.01)
    assert result.numerical_error < 0.02 * variance.sqrt()


def test_botorch_values_and_weights_are_in_the_users_units():
    first, second = (SingleTaskGP(X, y) for y in (Y, Y.flip(0)))
    one, other = bq.integrate(first, BOX), bq.integrate(second, BOX)
    torch.testing.assert_close(one.values, Y[:, 0])
    torch.testing.assert_close(one.mean - other.mean, one.weights @ (one.values - other.values))


def test_a_missing_target_is_left_out():
    model, kept = with_gap().double(), torch.arange(12) != 3
    whole = PlainGP(X[kept], Y[kept, 0] - 100, model.covar_module).double()
    torch.testing.assert_close(bq.integrate(model, BOX).mean, bq.integrate(whole, BOX).mean)


@functools.cache
def posterior_under(likelihood):
    model = PlainGP(X, (Y[:, 0] - 100) / 20, scaled(kernels.RBFKernel())).double()
    prior = {"covar_module": LogNormal(0.0, 1.0), "likelihood": LogNormal(-2.0, 1.0)}
    return bvm.posterior(bvm.Problem(model, prior=prior, likelihood=likelihood), progress=False)


@functools.cache
def integrals_of_its_models():
    whole = posterior_under("ml")
    models = map(whole.problem.model_at, whole.problem.to_natural(whole.sample(150, seed=7)))
    return torch.tensor([by_prediction(each, WIDE) for each in models]).T


@pytest.mark.parametrize("likelihood", ["ml", "reml"])
def test_a_posterior_is_the_mixture_of_its_models(likelihood):
    result, (centres, variances) = bq.integrate(posterior_under(likelihood), WIDE), integrals_of_its_models()
    assert abs(result.mean - centres.mean()) < 4 * centres.std() * (1 / 150 + 1 / 128) ** 0.5
    terms = variances + (centres - centres.mean()).square()
    assert abs(result.variance - terms.mean()) < 4 * terms.std() * (1 / 150 + 1 / 128) ** 0.5
    assert result.variance > 1.5 * bq.integrate(bvm.mle(posterior_under("ml").problem).to_model(), WIDE).variance


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: SingleTaskGP(X, Y, outcome_transform=Log()), {}, "Log is not one linear map"),
        (lambda: SingleTaskGP(X, torch.cat([Y, -Y], 1)), {}, "one output"),
        (lambda: Moody(X, Y[:, 0], kernels.RBFKernel()), {}, "ambiguous"),
        (sparse, {}, "its base kernel"),
        (lambda: built("multitask_kronecker")[0], {}, "one output"),
        (lambda: SingleTaskGP(torch.cat([X, X], 1), Y), {}, "2 input columns, but the measure has 1"),
        (lambda: SingleTaskGP(X, Y), {"max_evals": 9}, "no meaning for a fitted model"),
        (lambda: bvm.posterior(SingleTaskGP(X, Y), bvm.Importance(1000, 128)), {}, "failed its checks"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(bvm.Error, match=message):
        bq.integrate(make(), BOX, **options)


def test_a_measure_beyond_the_data_is_pointed_out():
    model = PlainGP(torch.linspace(0, 1, 12, dtype=F64), Y[:, 0] / 100, scaled(kernels.RBFKernel())).double()
    assert not bq.integrate(model, bq.Uniform([0], [1.1])).notes
    (note,) = bq.integrate(model, bq.Uniform([0], [4.4])).notes
    assert note.startswith("75% of the measure lies beyond")
