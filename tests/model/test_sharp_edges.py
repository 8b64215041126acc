"""Places where GPyTorch's or BoTorch's own numbers are not the exact likelihood."""

import math

import pytest
import scipy.stats
import torch
from gpytorch import constraints, kernels, likelihoods, means

import torchbvm as bvm
from tests.model.more_models import plain
from tests.model.oracles import assert_near, built, differences, fingerprint, wobble
from tests.zoo import F64, ZOO, PlainGP, reference_loglik, scaled
from torchbvm.model import checks


def value(model, **options):
    problem = bvm.Problem(model, **options)
    return problem.log_likelihood(problem.theta).item()


def normal_density(y, covariance):
    return scipy.stats.multivariate_normal(cov=covariance.detach().numpy()).logpdf(y.detach().numpy())


def test_more_than_800_points_are_still_exact():
    x = torch.linspace(0, 1, 810, dtype=F64)
    model = PlainGP(x, (6 * x).sin() + 0.2 * wobble(810), kernels.RBFKernel(), means.ZeroMean()).double()
    assert value(model, fixed=["likelihood"]) == pytest.approx(reference_loglik(model), rel=1e-11)


@pytest.mark.parametrize("kernel", [kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel])
def test_clusters_far_apart_do_not_cancel(kernel):
    x, y = torch.arange(8, dtype=F64) / 8, wobble(2, 8)
    together = value(PlainGP(torch.cat([x, x + 1e7]), y.flatten(), kernel()))
    apart = value(PlainGP(torch.cat([x, x + 1e9]), y.flatten(), kernel()))
    # The rational quadratic's tail is heavy, but at these distances it is below 1e-9.
    assert [together, apart] == pytest.approx([sum(value(PlainGP(x, part, kernel())) for part in y)] * 2, rel=1e-8)


def test_the_exponential_kernel_is_exactly_one_at_zero_distance():
    model, _, problem = built("matern12_replicates")
    covariance = problem.moments(problem.from_natural([0.1, 0.0, 1.0, 0.01, 0.01])).covariance[0]
    assert_near(covariance.diagonal(20), torch.ones(len(model.train_targets) // 2), 1e-15)


def test_a_singular_covariance_gets_no_jitter():
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=constraints.Positive())
    problem = bvm.Problem(plain(likelihood=likelihood), coordinates="natural")
    assert problem.log_likelihood([1e-18, 0.0, 1.0, 5.0]) == -math.inf
    assert not problem.live.jittered


def test_jitter_inside_the_model_is_noticed():
    likelihood = likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(kernels.RBFKernel(), torch.linspace(0, 1, 40), likelihood)
    assert bvm.Problem(plain(kernel, likelihood=likelihood)).live.jittered


def test_a_product_of_structured_kernels_gets_no_jitter():
    model = plain(kernels.LinearKernel() * kernels.LinearKernel(), d=2)
    x = model.train_inputs[0]
    covariance = bvm.Problem(model, coordinates="natural").moments([0.0, 0.0, 2.0, 3.0]).covariance[0]
    assert_near(covariance, 6 * (x @ x.T).square(), 1e-14)


def test_a_kernel_that_is_not_positive_definite_gives_minus_infinity():
    problem = bvm.Problem(plain(kernels.CosineKernel(), d=2), coordinates="natural")
    assert problem.log_likelihood([0.01, 0.0, 0.2]) == -math.inf


def test_task_major_outputs_are_the_sum_of_their_separate_models():
    model, _, problem = built("multitask_task_major")
    x, noises = model.train_inputs[0], model.likelihood.task_noises
    parts = zip(model.train_targets.T, model.task_kernels, noises, strict=True)
    expected = sum(
        normal_density(y, kernel(x).to_dense() + noise * torch.eye(20, dtype=F64)) for y, kernel, noise in parts
    )
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(expected, rel=1e-10)
    assert problem.live.observations.task_major


def test_each_task_gets_its_own_noise():
    model, _, problem = built("noise_per_task")
    natural = problem.to_natural(problem.theta)
    raised = natural + torch.nn.functional.pad(torch.tensor([1.0, 2.0, 3.0]), (0, len(natural) - 3))
    change = problem.natural_likelihood.moments(torch.stack([natural, raised])).covariance.diff(dim=0)
    assert_near(change[0, 0].diagonal(), 1 + model.train_inputs[1][:, 0], 1e-12)


def test_missing_targets_are_dropped_rows():
    model, _, problem = built("nan_targets")
    seen = ~model.train_targets.isnan()
    shorter = PlainGP(model.train_inputs[0][seen], model.train_targets[seen], model.covar_module, model.mean_module)
    shorter.likelihood = model.likelihood
    assert problem.live.observations.count == 39
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(value(shorter), rel=1e-12)


@pytest.mark.parametrize("name", ["sgpr", "kiss_gp", "botorch_warp_log", "deep_kernel"])
def test_eval_mode_and_its_caches_change_nothing(name):
    model = ZOO[name]().train()
    expected, x = value(model), model.train_inputs[0][:3]
    assert model.eval()(0.9 * x).variance.shape == (3,)
    before = fingerprint(model)
    assert value(model) == pytest.approx(expected, rel=1e-12)
    assert fingerprint(model) == before


def test_a_float32_botorch_model_in_eval_mode():
    model = ZOO["botorch_normalize_eval"]().train().float().eval()
    assert value(model) == pytest.approx(reference_loglik(model), rel=1e-10)


def test_botorch_bounds_apply_although_they_are_not_enforced():
    problem = built("botorch_default")[2]
    assert problem.priors.support[0, [0, 2, 3]].tolist() == pytest.approx([1e-4, 0.025, 0.025], rel=1e-6)


class NetworkGP(PlainGP):
    def forward(self, x):
        return super().forward(self.features(x))


def network_model():
    base = plain()
    return NetworkGP(base.train_inputs[0], base.train_targets, scaled(kernels.RBFKernel())).double()


def test_dropout_is_switched_off():
    model = network_model()
    model.features = torch.nn.Dropout(0.5)
    assert value(model) == pytest.approx(reference_loglik(plain()), rel=1e-10)


def test_a_lambda_that_captured_the_model_follows_the_parameters():
    model = network_model()
    model.power = torch.nn.Parameter(torch.tensor(1.5, dtype=F64))
    model.features = lambda x: x**model.power
    problem = bvm.Problem(model)
    theta = problem.theta.clone()
    theta[problem.names.index("power")] = 1.0
    assert problem.log_likelihood(theta).item() == pytest.approx(reference_loglik(plain()), rel=1e-10)


def test_a_grid_that_moves_with_the_parameters():
    base = plain()
    model = NetworkGP(
        *base.train_inputs, base.train_targets, kernels.GridInterpolationKernel(kernels.RBFKernel(), 12, 1)
    )
    model.features = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.features.weight, 1.3)
    problem = bvm.Problem(model.double())
    theta = problem.theta.repeat(3, 1)
    theta[:, -1] = torch.tensor([1.3, 0.4, 2.5])
    values = problem.log_likelihood(theta)
    assert_near(problem.log_likelihood(theta.flip(0)).flip(0), values, 1e-12)
    assert values.tolist() == pytest.approx([reference_loglik(problem.model_at(x)) for x in problem.to_natural(theta)])
    gradient = torch.autograd.functional.jacobian(problem.log_likelihood, theta[0])
    assert_near(gradient, differences(problem.log_likelihood, theta[0]), 1e-5)


@pytest.mark.parametrize("name", ["item_branch", "bessel"])
def test_torch_func_never_runs_over_live_modules(name):
    problem = built(name)[2]
    with pytest.raises(bvm.ModelError, match=r"Use torch\.autograd"):
        torch.func.grad(problem.log_likelihood)(problem.theta)


def test_a_point_at_which_the_model_raises_is_rejected_alone():
    base, kernel = plain(), kernels.GridInterpolationKernel(kernels.RBFKernel(), 12, grid_bounds=[(-3.0, 3.0)])
    model = NetworkGP(*base.train_inputs, base.train_targets, kernel)
    model.features = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.features.weight, 1.3)
    problem = bvm.Problem(model.double())
    theta = problem.theta.repeat(2, 1)
    theta[1, -1] = 50.0  # off the grid
    assert problem.log_likelihood(theta).tolist() == pytest.approx([reference_loglik(model), -math.inf], rel=1e-10)


def test_the_multitask_tutorial_model_has_two_flat_directions():
    problem = built("multitask_kronecker")[2]
    fisher = problem.natural_likelihood.curvatures(problem.to_natural(problem.theta)[None]).fisher[0]
    scale = fisher.diagonal().rsqrt()
    assert torch.linalg.matrix_rank(fisher * scale.outer(scale), rtol=1e-11) == len(fisher) - 2


def test_a_linear_kernel_takes_more_columns_than_their_differences_would_allow(monkeypatch):
    monkeypatch.setattr(checks, "free_memory", lambda device: 10**7)
    model = PlainGP(torch.randn(30, 5000, dtype=F64) / 70, torch.randn(30, dtype=F64), kernels.LinearKernel()).double()
    problem = bvm.Problem(model)
    assert problem.log_likelihood(problem.theta).item() == pytest.approx(reference_loglik(model), rel=1e-10)
