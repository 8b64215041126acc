"""The ranking of models against a quadrature that shares no code with the library."""

import functools
import math

import pytest
import torch
from gpytorch import kernels, means
from gpytorch.priors import NormalPrior
from torch.distributions import LogNormal, MultivariateNormal, Normal

import torchbvm as bvm
from tests.inference.published import LENGTHSCALE, MEAN, OUTPUTSCALE, drawn, known_noise
from tests.zoo import F64, PlainGP, scaled

X, Y = drawn(25, 0.15, noise=0.02, seed=1)
KERNELS = {
    "rough": (lambda: kernels.MaternKernel(0.5), lambda r: (-r).exp()),
    "smooth": (kernels.RBFKernel, lambda r: (-0.5 * r.square()).exp()),
    "between": (lambda: kernels.MaternKernel(1.5), lambda r: (1 + 3**0.5 * r) * (-(3**0.5) * r).exp()),
}


def model(name, mean=means.ZeroMean, y=Y):
    return PlainGP(X, y, scaled(KERNELS[name][0]()), mean(), known_noise(y, 0.02))


def with_priors(name):
    return bvm.Problem(model(name), prior={OUTPUTSCALE: LogNormal(0.0, 1.0), LENGTHSCALE: LogNormal(-1.5, 1.0)})


def compared(models, *arguments, **options):
    return bvm.compare(models, *arguments, progress=False, **options)


def log_joint(name, logs):
    """Of the targets and the logs (..., 2) of the outputscale and the lengthscale."""
    outputscale, lengthscale = logs.exp()[..., None, None].unbind(-3)
    covariance = outputscale * KERNELS[name][1]((X[:, None] - X).abs() / lengthscale) + 0.02 * torch.eye(25, dtype=F64)
    log_prior = Normal(torch.tensor([0.0, -1.5], dtype=F64), 1.0).log_prob(logs).sum(-1)
    return MultivariateNormal(0 * X, covariance).log_prob(Y) + log_prior


@functools.cache
def evidence_and_laplace(name):
    side = torch.arange(-6, 6, 0.1, dtype=F64)
    nodes = torch.cartesian_prod(side, side - 1.5)
    values = torch.cat([log_joint(name, piece) for piece in nodes.split(1000)])
    density, mode = functools.partial(log_joint, name), nodes[values.argmax()]
    for _ in range(5):
        curvature = -torch.autograd.functional.hessian(density, mode)
        mode = mode + torch.linalg.solve(curvature, torch.autograd.functional.jacobian(density, mode))
    laplace = density(mode) + math.log(2 * math.pi) - 0.5 * curvature.logdet()
    return values.logsumexp(0).item() + 2 * math.log(0.1), laplace.item()


@pytest.mark.parametrize("method", [None, bvm.Grid()])
def test_the_ranking_and_the_evidence(method):
    result = compared({name: with_priors(name) for name in KERNELS}, method)
    assert result.names == tuple(sorted(KERNELS, key=evidence_and_laplace, reverse=True)) != tuple(KERNELS)
    exact, laplace = torch.tensor([evidence_and_laplace(name) for name in result.names], dtype=F64).T
    assert ((result.log_evidence - exact).abs() < 5 * result.error + 1e-6).all()
    assert (result.error < 0.05).all()
    torch.testing.assert_close(result.probability, exact.softmax(0), rtol=0, atol=3 * result.error.max() + 1e-6)
    torch.testing.assert_close(result.laplace, laplace, rtol=0, atol=1e-4)
    assert (result.decided_by_default_prior, result.notes) == (False, ())
    assert [line.split()[0] for line in str(result).splitlines()[2:]] == list(result.names)


def test_a_default_box_that_decides_the_ranking_is_pointed_out():
    """The targets have an offset, yet the model with a free mean loses through the width of its box."""
    y, fixed = Y - Y.mean() + 1.2, ["covar_module"]

    def problem(mean, prior=None):
        built = model("smooth", mean, y)
        built.covar_module.initialize(outputscale=1.0).base_kernel.initialize(lengthscale=0.15)
        built.spare = torch.nn.Parameter(torch.tensor(0.0))  # a problem needs a free parameter
        return bvm.Problem(built, prior={"spare": Normal(0.0, 1.0), **(prior or {})}, fixed=fixed)

    default = compared({"constant": problem(means.ConstantMean), "zero": problem(means.ZeroMean)})
    assert default.names == ("zero", "constant")
    assert default.decided_by_default_prior
    assert "zero over constant" in " ".join(str(default).split())
    believed = compared(
        {"constant": problem(means.ConstantMean, {MEAN: Normal(0.0, 1.5)}), "zero": problem(means.ZeroMean)}
    )
    assert believed.names == ("constant", "zero")
    assert not believed.decided_by_default_prior


def test_default_boxes_that_both_models_share_do_not_decide():
    x, y = drawn(60, 0.06, noise=0.02)
    result = compared(
        {
            name: PlainGP(x, y, scaled(KERNELS[name][0]()), means.ZeroMean(), known_noise(y, 0.02))
            for name in ("between", "smooth")
        }
    )
    assert result.names == ("smooth", "between")
    assert not result.decided_by_default_prior


def test_posteriors_and_reports_in_hand_are_not_computed_again():
    rough, smooth = bvm.posterior(with_priors("rough"), progress=False), bvm.diagnose(with_priors("smooth"), seed=3)
    found = compared({"rough": rough, "smooth": smooth})
    assert found.posteriors["rough"] is rough and found.posteriors["smooth"] is smooth.posterior
    assert found.log_evidence.tolist() == pytest.approx(
        [evidence_and_laplace(name)[0] for name in found.names], abs=0.1
    )
    assert bvm.mle(smooth).problem is bvm.profile(smooth.mle).mle.problem is smooth.problem


def test_a_tie_is_called_one():
    result = compared({"one": with_priors("smooth"), "same": with_priors("smooth")}, bvm.Grid())
    assert "closer than the numerical error" in result.notes[0]


def test_an_evidence_that_failed_its_checks_is_flagged():
    result = compared({name: with_priors(name) for name in ("rough", "smooth")}, bvm.Importance(10_000, 256))
    assert sum("is undetermined" in note for note in result.notes) == 2
    assert not result.converged.any()


def test_a_prior_that_is_not_normalised_is_flagged():
    penalised = model("smooth")
    penalised.covar_module.register_prior(
        "ratio", NormalPrior(0.0, 9.0), lambda m: (m.outputscale / m.base_kernel.lengthscale).log()
    )
    result = compared({"penalised": penalised, "rough": with_priors("rough")})
    assert any("penalised does not integrate to one" in note for note in result.notes)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (lambda: [model("rough"), model("smooth")], {}, "dictionary of two or more"),
        (lambda: {"only": model("rough")}, {}, "dictionary of two or more"),
        (lambda: {1: model("rough"), "1": model("smooth")}, {}, "distinct names"),
        (lambda: {"a": model("rough"), "b": model("rough", y=2 * Y)}, {}, "'a' and 'b' have different targets"),
        (lambda: {"a": model("rough"), "b": kernels.RBFKernel()}, {}, "'b'.*ExactGP"),
        (lambda: {"a": model("rough"), "b": model("smooth")}, {"seed": None}, "seed must be an integer"),
        (lambda: {"a": model("rough"), "b": model("smooth")}, {"method": "grid"}, "method= takes an object"),
    ],
)
def test_bad_arguments(models, options, message):
    with pytest.raises(bvm.Error, match=message):
        compared(models(), **options)


def test_a_result_that_a_model_carries_does_not_stand_for_the_model():
    own = model("rough")
    own.posterior = bvm.posterior(with_priors("smooth"), progress=False)
    own.problem = own.posterior.problem
    expected = bvm.mle(model("rough")).log_likelihood
    assert bvm.diagnose(own, progress=False).mle.log_likelihood.item() == pytest.approx(expected.item())
