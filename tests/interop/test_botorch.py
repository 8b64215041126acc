import copy
import runpy
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import InputPerturbation
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler

import torchbvm as bvm
from tests.inference.mixing import brute_force, equally_likely, mixture_of
from tests.model.oracles import assert_near, built, differences, fingerprint
from tests.zoo import F64, ZOO, sample_data

BOTORCH = [name for name in ZOO if name.startswith("botorch")]
UNBATCHABLE = {"multitask_task_major", "multitask_kronecker", "botorch_warp_log", "custom_kernel", "deep_kernel"}
UNBATCHABLE |= {"forward_warps_inputs"}


def averaged(name):
    """With the models that it averages, and some inputs."""
    posterior, _, (x,) = mixture_of(name)
    problem = posterior.problem
    return posterior.to_botorch(3), list(map(problem.model_at, posterior.components(3))), x


@pytest.mark.parametrize("name", [*BOTORCH, "botorch_mixed"])
@pytest.mark.parametrize("noisy", [False, True])
def test_each_component_is_botorchs_own_posterior(name, noisy):
    model, each, x = averaged(name)
    sets = torch.stack([x[:3], x[2:]])
    ours, theirs = (
        model.posterior(sets, observation_noise=noisy),
        [one.posterior(sets, observation_noise=noisy) for one in each],
    )
    assert_near(ours.mean, torch.stack([one.mean for one in theirs], 1), 1e-7)
    assert_near(ours.variance, torch.stack([one.variance for one in theirs], 1), 1e-7)
    if name != "botorch_warp_log":
        assert_near(ours.covariance_matrix, torch.stack([one.covariance_matrix for one in theirs], 1), 1e-7)
    assert fingerprint(built(name)[0]) == built(name)[1]


@pytest.mark.parametrize(
    "name", ["custom_kernel", "deep_kernel", "bessel", "multitask_kronecker", "nan_targets", "rbf_float32"]
)
def test_plain_gpytorch_models_serve_too(name):
    posterior, theta, (x,) = mixture_of(name)
    means, variances = brute_force(posterior.problem, theta, (x,), True)
    found = posterior.to_botorch(3).posterior(x.double()[:, None], observation_noise=True)
    assert_near(found.mixture_mean.view_as(means[0]), means.mean(0), 1e-6)
    assert_near(found.mixture_variance.view_as(means[0]), variances.mean(0) + means.var(0, correction=0), 1e-6)


def test_expected_improvement_is_the_average_of_the_components():
    model, each, x = averaged("botorch_normalize_eval")
    expected = torch.stack([LogExpectedImprovement(one, 2.0)(x[:, None]) for one in each]).exp().mean(0).log()
    acquisition = LogExpectedImprovement(model, 2.0)
    assert_near(acquisition(x[:, None]), expected, 1e-7)
    point = x[0].clone().requires_grad_()
    slope = differences(lambda points: acquisition(points[:, None]), x[0], 0.01)
    assert_near(torch.autograd.grad(acquisition(point[None]), point)[0], slope, 1e-6)


@pytest.mark.parametrize("name", ["botorch_default", "botorch_warp_log"])
def test_noisy_expected_improvement_is_maximised(name):
    model, each, _ = averaged(name)
    data, bounds = each[0].train().train_inputs[0][:6], torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=F64)
    options = {"sampler": SobolQMCNormalSampler(torch.Size([256]), seed=0), "prune_baseline": False}
    with warnings.catch_warnings(action="ignore"):
        acquisition = qLogNoisyExpectedImprovement(model, data, **options)
        best, value = optimize_acqf(acquisition, bounds, q=1, num_restarts=3, raw_samples=32)
        assert value >= acquisition(torch.rand(100, 1, 2, dtype=F64)).max() - 0.01
        theirs = [qLogNoisyExpectedImprovement(one, data, **copy.deepcopy(options))(best) for one in each]
    assert abs(value - torch.stack(theirs).exp().mean().log()) < 0.02


@pytest.mark.parametrize("name", BOTORCH)
def test_conditioning_is_botorchs_own(name):
    model, each, x = averaged(name)
    y = each[0].posterior(x[:3]).mean.detach() * 1.2
    known = {"noise": torch.full_like(y[:1], 0.3)} if name == "botorch_normalize_eval" else {}
    for index in range(3):
        model = model.condition_on_observations(x[[index]], y[[index]], **known)
    for component, one in enumerate(each):
        one.posterior(x)
        # BoTorch wants the noise in the model's units.
        scaled = {name: (value / one.outcome_transform.stdvs**2).expand(3, 1) for name, value in known.items()}
        theirs = one.condition_on_observations(x[:3], y, **scaled).posterior(x)
        assert_near(model.posterior(x).mean[component], theirs.mean, 1e-7)
        assert_near(model.posterior(x).variance[component], theirs.variance, 1e-6)


def test_fantasies_average_to_the_posterior():
    model, _, x = averaged("botorch_default")
    fantasy = model.fantasize(torch.stack([x[:2], x[2:4]]), SobolQMCNormalSampler(torch.Size([512]), seed=0))
    assert fantasy.batch_shape == (512, 2, 3)
    before, after = model.posterior(x), fantasy.posterior(x)
    assert_near(after.mean.mean(0), before.mean.expand(2, -1, -1, -1), 1e-3)
    assert_near(after.variance.mean(0) + after.mean.var(0), before.variance.expand(2, -1, -1, -1), 0.01)


def test_fantasies_take_known_noise():
    model, _, x = averaged("botorch_normalize_eval")
    sets, noise = torch.stack([x[:1], x[1:2]]), torch.tensor([0.2, 0.7], dtype=F64).view(2, 1, 1)
    fantasy = model.fantasize(sets[0], SobolQMCNormalSampler(torch.Size([4]), seed=0), observation_noise=noise[0])
    conditioned = model.condition_on_observations(sets, torch.zeros_like(noise), noise)
    expected = 1 / (1 / model.posterior(sets).variance + 1 / noise[:, None])
    assert_near(fantasy.posterior(sets[0]).variance, expected[0].expand(4, 3, 1, 1), 1e-7)
    assert_near(conditioned.posterior(sets).variance, expected, 1e-7)


def test_whole_numbers_are_inputs_like_any_other():
    model, _, _ = averaged("botorch_default")
    x = torch.tensor([[0, 1], [1, 1]])
    assert_near(model.posterior(x).mean, model.posterior(x.double()).mean, 1e-12)


def unfitted(x, y, **options):
    problem = bvm.Problem(SingleTaskGP(x, y[:, None], **options))
    return equally_likely(problem, torch.stack([problem.theta, problem.theta - 0.5]))


def test_the_mixtures_variance_does_not_depend_on_the_outcomes_origin():
    x, y = sample_data(10, 2)
    near, far = (unfitted(x, y + origin).to_botorch(2).posterior(x / 2).mixture_variance for origin in (0.0, 1e8))
    assert_near(far, near, 1e-6)


def test_a_transform_that_multiplies_the_points_is_refused():
    x, y = sample_data(10, 2)
    posterior = unfitted(x, y, input_transform=InputPerturbation(torch.zeros(3, 2, dtype=F64)))
    for call in (posterior.to_botorch, lambda: bvm.predict(posterior, x)):
        with pytest.raises(bvm.ModelError, match="into several"):
            call()


def test_the_example_goes_on_when_a_posterior_fails_its_checks(monkeypatch, capsys):
    computed = bvm.posterior
    monkeypatch.setattr(bvm, "posterior", lambda *given, **named: replace(computed(*given, **named), converged=False))
    monkeypatch.setattr(sys, "argv", ["", "--dimension", "2", "--observations", "6", "--steps", "2"])
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bayesian_optimisation.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("rough posterior") == printed.count("best so far") == 2


def test_two_outputs_can_be_weighed():
    model, _, x = averaged("botorch_two_outputs")
    weights = torch.tensor([1.0, -2.0], dtype=F64)
    weighed = model.posterior(x, posterior_transform=ScalarizedPosteriorTransform(weights))
    assert_near(weighed.mean[..., 0], model.posterior(x).mean @ weights, 1e-9)
    objective = LinearMCObjective(weights.abs())
    acquisition = qLogNoisyExpectedImprovement(copy.deepcopy(model), x[:3], objective=objective, prune_baseline=False)
    old, new = acquisition(torch.stack([x[:1], torch.tensor([[0.2, 0.4]], dtype=F64)]))
    assert new > old + 1


def test_what_botorch_cannot_take_is_refused():
    with pytest.raises(bvm.ModelError, match="one tensor of inputs"):
        mixture_of("hadamard_index")[0].to_botorch()
    model, _, x = averaged("botorch_default")
    with pytest.raises(bvm.ArgumentError, match=r"q, 2\)"):
        model.posterior(x[:, :1])
    for y in (x[:2, :1], x[:, 0]):
        with pytest.raises(bvm.ArgumentError, match="for each row"):
            model.condition_on_observations(x, y)
    for points in (x[:0], x * torch.nan):
        with pytest.raises(bvm.ArgumentError, match="finite inputs"):
            model.posterior(points)


@pytest.mark.parametrize("name", sorted(UNBATCHABLE))
def test_a_model_that_cannot_be_batched_is_refused(name):
    with pytest.raises(bvm.ModelError, match="to_botorch"):
        mixture_of(name)[0].to_model(3)


@pytest.mark.parametrize("name", sorted(set(ZOO) - UNBATCHABLE - {"nan_targets", "sgpr"}))
def test_a_batched_model_predicts_as_its_members_do(name):
    posterior, _, x = mixture_of(name)
    batched = posterior.to_model(3)
    theta = posterior.problem.from_natural(posterior.components(3))
    means, variances = brute_force(posterior.problem, theta, x, False)
    with torch.no_grad():
        law = batched.posterior(*x) if name in BOTORCH else batched.eval()(*x)
    assert_near(law.mean.double().view_as(means), means, 1e-4)
    assert_near(law.variance.double().view_as(means), variances, 1e-4)
