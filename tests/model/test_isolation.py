"""The caller's state neither changes the answer nor is changed."""

import contextlib
import subprocess
import sys

import gpytorch
import pytest
import torch
from gpytorch import kernels

import torchbvm as bvm
from tests.model.more_models import FarBranchKernel, plain
from tests.model.oracles import MODELS, assert_near, built, moved
from tests.zoo import F64, ZOO, PlainGP, default_dtype, reference_loglik, scaled


def global_state():
    settings = {
        (name, key): value
        for name, setting in vars(gpytorch.settings).items()
        if isinstance(setting, type)
        for key in ("_state", "_global_value", "_global_float_value", "_global_double_value")
        if (value := getattr(setting, key, None)) is not None
    }
    return settings, torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.is_grad_enabled()


def answers(problem, points):
    likelihood = problem.natural_likelihood
    points = points.clone()
    return (
        problem.log_likelihood(problem.from_natural(points)),
        problem.log_prior(problem.from_natural(points)),
        likelihood.value_and_gradient(points)[1],
        likelihood.curvatures(points).negative_hessian,
        problem.expected_likelihood(problem.model_at(points[0])).value(points),
        problem.priors.search_box,
        problem.scales.starts(3),
    )


@contextlib.contextmanager
def inexact_gpytorch():
    settings = gpytorch.settings
    with settings.max_cholesky_size(1), settings.fast_computations(True, True, True), settings.prior_mode(True):
        yield


SURROUNDINGS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "meta_by_default": lambda: torch.device("meta"),  # a tensor made without naming a device is then unusable
    "float64_by_default": lambda: default_dtype(F64),
    "inexact_gpytorch": inexact_gpytorch,
}


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@pytest.mark.parametrize(
    "name", ["closure_priors", "spectral_mixture", "sgpr", "multitask_with_gaps", "untyped_tensors", "item_branch"]
)
def test_the_surroundings_change_nothing(name, surroundings):
    model, _, usual = built(name)
    points = moved(usual, 2)
    with SURROUNDINGS[surroundings]():
        problem = bvm.Problem(model)
        results = answers(problem, points)
    assert problem.route == usual.route
    for result, expected in zip(results, answers(usual, points), strict=True):
        assert_near(result, expected, 1e-12)


def test_a_branch_first_met_in_inference_mode_keeps_exact_derivatives():
    model = plain(scaled(FarBranchKernel()))
    usual, problem = bvm.Problem(model), bvm.Problem(model)
    far = torch.tensor([[0.1, 0.0, 1.0, 50.0]], dtype=F64)
    with torch.inference_mode():
        gradient = problem.natural_likelihood.value_and_gradient(far)[1]
    assert_near(gradient, usual.natural_likelihood.value_and_gradient(far)[1], 1e-13)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        x = torch.linspace(0, 1, 10, dtype=F64)
        model = PlainGP(x, x.sin(), scaled(kernels.RBFKernel()))
    problem = bvm.Problem(model)
    assert problem.route == "recorded"
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(reference_loglik(model), rel=1e-12)


def test_global_state_is_untouched():
    models = [plain(scaled(kernels.RFFKernel(num_samples=4))), MODELS["bessel"](), ZOO["closure_priors"]()]
    broken = plain(kernels.RBFKernel(ard_num_dims=3), d=2)
    before = global_state()
    for model in models:
        problem = bvm.Problem(model)
        answers(problem, moved(problem))
    with pytest.raises(bvm.ModelError):
        bvm.Problem(broken)
    assert global_state() == before


def test_slow_or_meddling_libraries_are_not_imported():
    """BoTorch changes GPyTorch's settings, and the others take several times as long as a small diagnosis."""
    code = (
        "import sys, torchbvm; from gpytorch.kernels import *; at_first = {*sys.modules}; "
        "from tests.model.more_models import plain; "
        "torchbvm.Problem(plain(RBFKernel() * PeriodicKernel() + SpectralMixtureKernel(2) + RQKernel())); "
        "found = at_first & {'botorch', 'scipy.stats', 'scipy.optimize', 'matplotlib', 'arviz_stats'}; "
        "sys.exit(str(found | {'torch._dynamo'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.endswith("set()\n")


def test_later_changes_to_the_model_do_not_reach_the_problem():
    model = MODELS["item_branch"]()
    problem, expected = bvm.Problem(model, fixed=["likelihood"]), reference_loglik(model)
    model.likelihood.noise = 5.0
    model.train_targets.add_(1)
    model.train_inputs[0].mul_(2)
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(expected, rel=1e-12)
    assert reference_loglik(problem.model_at(problem.to_natural(problem.theta))) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", ["rbf_ard_priors", "closure_priors", "nan_targets", "kiss_gp", "botorch_warp_log"])
def test_every_device_gives_the_same_answers(name, device):
    model, _, usual = built(name)
    points = moved(usual, 2)
    with torch.device("cpu"):
        on_cpu = MODELS[name]()
    moved_there, moved_back = bvm.Problem(on_cpu, device=device), bvm.Problem(model, device="cpu")
    for result, expected in zip(answers(moved_there, points), answers(moved_back, points.cpu()), strict=True):
        assert (result.device, result.dtype, expected.device.type) == (device, F64, "cpu")
        assert_near(result, expected, 1e-8)
