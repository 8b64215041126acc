"""Bad input gets an error that names the cause and the fix."""

import math
import random
import threading

import gpytorch
import pytest
import torch
from gpytorch import constraints, kernels, likelihoods, priors
from torch import distributions

import torchbvm as bvm
from tests.model.more_models import TaskNoiseGP, plain
from tests.model.oracles import built, fingerprint
from tests.zoo import F64, ZOO, PlainGP, scaled
from torchbvm.model import checks

X = torch.linspace(0, 1, 10, dtype=F64)
NOISE, LENGTH = "likelihood.noise", "covar_module.base_kernel.lengthscale"


def gp(x=X, y=X, **parts):
    return PlainGP(x, y, scaled(kernels.RBFKernel()), **parts)


def spoilt(value):
    return X.index_fill(0, torch.tensor([3]), value)


def with_forward(change):
    class Changed(PlainGP):
        def forward(self, x):
            return change(super().forward, x)

    return Changed(X, X, scaled(kernels.RBFKernel()))


def variational():
    points = gpytorch.variational.CholeskyVariationalDistribution(3)
    model = gpytorch.models.ApproximateGP(None)
    model.variational_strategy = gpytorch.variational.VariationalStrategy(model, X[:3], points)
    return model


def with_attribute(name, value):
    model = gp()
    setattr(model, name, value)
    return model


def with_raw_scale(value):
    model = gp()
    model.covar_module.raw_outputscale.data.fill_(value)
    return model


def negative_botorch_noise():
    model = ZOO["botorch_default"]()
    model.likelihood.raw_noise.data.fill_(-0.1)
    return model


def reads_the_original():
    model = with_forward(lambda forward, x: forward(x * model.covar_module.outputscale))
    return model


def works_only_at_its_start():
    class Fragile(PlainGP):
        def forward(self, x):
            return super().forward(x * math.sqrt(self.covar_module.base_kernel.lengthscale.item() - 0.6))

    return Fragile(X, X, scaled(kernels.RBFKernel()))


def prior_reads_another_model():
    model, other = gp(), gp()
    model.register_prior("elsewhere", priors.NormalPrior(0, 1), lambda _: other.likelihood.noise)
    return model


BAD_MODELS = {
    "variational": (variational, "variational.*Pass a gpytorch.models.ExactGP"),
    "not a model": (lambda: torch.nn.Linear(1, 1), "not an exact GP.*Pass a"),
    "list": (lambda: gpytorch.models.IndependentModelList(gp(), gp()), "several.*Pass each"),
    "not Gaussian": (lambda: with_attribute("likelihood", likelihoods.StudentTLikelihood()), "not Gaussian.*Use"),
    "no likelihood": (lambda: with_attribute("likelihood", None), "no likelihood.*Pass a SingleTaskGP"),
    "no data": (lambda: gp(None, None), "no training data.*set_train_data"),
    "empty data": (lambda: gp(X[:0], X[:0]), "no training data.*set_train_data"),
    "NaN input": (lambda: gp(spoilt(math.nan)), "inputs contain NaN.*Drop"),
    "infinite input": (lambda: gp(spoilt(math.inf)), "inputs contain NaN or infinite.*Drop"),
    "infinite target": (lambda: gp(y=spoilt(math.inf)), "targets contain infinite.*Drop"),
    "all missing": (lambda: gp(y=X * math.nan), "Every target is NaN.*Give"),
    "array targets": (lambda: gp(y=X.numpy()), "ndarray.*torch.as_tensor"),
    "short targets": (lambda: gp(y=X[:7]), r"shape \(7,\).*one target for each"),
    "column targets": (lambda: gp(y=X[:, None]), r"shape \(10, 1\).*squeeze"),
    "wrong ARD": (lambda: plain(kernels.RBFKernel(ard_num_dims=3), d=2), r"failed.*\(20, 2\).*Check"),
    "ARD on one column": (lambda: plain(kernels.RBFKernel(ard_num_dims=3)), r"ard_num_dims"),
    "short noise": (lambda: gp(likelihood=likelihoods.FixedNoiseGaussianLikelihood(X[1:])), "9 fixed noise.*Set"),
    "NaN noise": (lambda: gp(likelihood=likelihoods.FixedNoiseGaussianLikelihood(spoilt(math.nan))), "NaN.*Look"),
    "NaN parameter": (lambda: with_raw_scale(math.nan), "outputscale is NaN.*Give"),
    "infinite parameter": (lambda: with_raw_scale(math.inf), "outputscale is inf.*Give"),
    "negative variance": (negative_botorch_noise, "noise is -0.1.*Give"),
    "random": (lambda: with_forward(lambda f, x: f(x + torch.rand_like(x))), "random.*buffer"),
    "random in Python": (lambda: with_forward(lambda f, x: f(x * random.random())), "random.*buffer"),
    "NaN forward": (lambda: with_forward(lambda f, x: f((x - 0.5).sqrt())), "NaN.*Look for"),
    "fails elsewhere": (works_only_at_its_start, "failed at the parameters.*Register constraints"),
    "not a distribution": (lambda: with_forward(lambda f, x: f(x).mean), "MultivariateNormal"),
    "not copyable": (lambda: with_attribute("lock", threading.Lock()), "cannot be copied.*Keep"),
    "global model": (reads_the_original, "original's covar_module.raw_outputscale.*through self"),
    "foreign closure": (prior_reads_another_model, "another model.*its argument"),
    "unclear tasks": (lambda: TaskNoiseGP(X.round(), X.round(), X), "which training input.*integer dtype"),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_a_bad_model(case):
    make, message = BAD_MODELS[case]
    model = make()
    before = fingerprint(model)
    with pytest.raises(bvm.ModelError, match=message):
        bvm.Problem(model)
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinates": "raw"}, "Unknown coordinates.*precision"),
        ({"likelihood": "map"}, 'Unknown likelihood.*"ml"'),
        ({"device": "abacus"}, "abacus.*Choose"),
        ({"device": "meta"}, "meta.*Choose"),
        ({"fixed": ["likelihood.nose"]}, f"Did you mean '{NOISE}'.*The model has: {NOISE}, mean_module.constant"),
        ({"fixed": [f"{LENGTH}[4]"]}, "Unknown parameter.*The model has"),
        ({"fixed": 3}, "names as strings"),
        ({"fixed": torch.ones(2)}, "names as strings"),
        ({"fixed": ["likelihood", "mean_module", "covar_module"]}, "no free parameter.*Shorten"),
        ({"prior": {"lengthscale": bvm.Box(1, 2)}}, f"Unknown parameter 'lengthscale' in prior=.*{LENGTH}"),
        ({"prior": bvm.Box(1, 2)}, "takes a dictionary"),
        ({"prior": {NOISE: (1, 2)}}, "tuple.*Give a torchbvm.Box"),
        ({"prior": {NOISE: bvm.Box(1, 2)}, "fixed": [NOISE]}, "is fixed.*Remove"),
        ({"prior": {NOISE: bvm.Box(1e-8, 1e-6)}}, f"No value of {NOISE}.*loosen"),
        ({"prior": {NOISE: distributions.Uniform(-2.0, -1.0)}}, f"No value of {NOISE}.*loosen"),
        ({"prior": {NOISE: distributions.Normal(-100.0, 1.0)}}, "no mass.*loosen"),
        ({"prior": {LENGTH: bvm.Box(0, 1)}}, "reaches 0.*positive lower end"),
        ({"prior": {LENGTH: bvm.Box(torch.ones(3), 2)}}, "must broadcast"),
        ({"prior": {LENGTH: distributions.HalfNormal(torch.ones(3))}}, "does not broadcast.*Give"),
        ({"prior": {LENGTH: distributions.Poisson(1.0)}}, "discrete.*continuous"),
        ({"prior": {LENGTH: priors.NormalPrior(0, 1, transform=torch.log)}}, "transform.*TransformedDistribution"),
    ],
)
def test_a_bad_option(options, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        bvm.Problem(gp(), **options)


@pytest.mark.parametrize(
    "ends", [(2, 1), (1, 1), (0, math.inf), (math.nan, 1), ("a", 1), (None, 1), (torch.zeros(2), torch.ones(3))]
)
def test_a_bad_box(ends):
    with pytest.raises(bvm.ArgumentError, match="finite ends with lower < upper"):
        bvm.Box(*ends)


def test_a_derived_prior_that_the_constraint_excludes():
    model = gp(likelihood=likelihoods.GaussianLikelihood(noise_constraint=constraints.GreaterThan(1.0)))
    model.likelihood.register_prior("deviation", priors.UniformPrior(0.1, 0.5), lambda m: m.noise.sqrt())
    with pytest.raises(bvm.ArgumentError, match=r"no mass.*loosen"):
        bvm.Problem(model)


def test_a_joint_prior_cannot_be_split():
    prior = priors.MultivariateNormalPrior(torch.ones(2), torch.eye(2))
    model = plain(scaled(kernels.RBFKernel(ard_num_dims=2, lengthscale_prior=prior)), d=2)
    with pytest.raises(bvm.ArgumentError, match=r"at once.*Replace it"):
        bvm.Problem(model, fixed=[f"{LENGTH}[0]"])


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("log_likelihood", [1.0, 2.0], f"last axis must hold the 4 parameters {NOISE}"),
        ("log_prior", "theta", "must be a tensor"),
        ("model_at", [[1.0] * 4] * 2, "one finite value"),
        ("model_at", [math.nan] * 4, "one finite value"),
        ("model_at", [1e-6, 0.0, 1.0, 1.0], f"{NOISE} cannot be.*GreaterThan"),
        ("expected_likelihood", torch.eye(40), "ExactGP or a MultivariateNormal"),
        ("expected_likelihood", distributions.MultivariateNormal(X, torch.eye(10, dtype=F64)), r"shape \(10,\).*Give"),
    ],
)
def test_a_bad_argument(method, argument, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        getattr(built("rbf_iso")[2], method)(argument)


def test_too_many_observations_are_refused_before_the_model_runs():
    model = with_forward(lambda forward, x: pytest.fail("the model ran"))
    model.set_train_data(torch.zeros(10**6), torch.zeros(10**6), strict=False)
    with pytest.raises(bvm.TooLargeError, match=r"1,000,000 observations.*GiB.*subset"):
        bvm.Problem(model)


def test_a_batch_of_kernels_counts_towards_the_memory(monkeypatch):
    monkeypatch.setattr(checks, "free_memory", lambda device: 200_000)
    assert bvm.Problem(gp()).route == "recorded"
    with pytest.raises(bvm.TooLargeError):
        bvm.Problem(PlainGP(X, X.expand(8, -1), kernels.RBFKernel(batch_shape=torch.Size([8]))))


def test_too_many_parameters():
    model = with_attribute("network", torch.nn.Linear(30, 30))
    with pytest.raises(bvm.TooLargeError, match=r"934 free parameters.*fixed="):
        bvm.Problem(model)
    assert len(bvm.Problem(model, fixed=["network"]).names) == 4
