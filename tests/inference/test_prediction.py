import math
from dataclasses import replace

import gpytorch
import pytest
import scipy.stats
import torch
from gpytorch import kernels, likelihoods, means

import torchbvm as bvm
from tests.inference.mixing import brute_force, by_hand, equally_likely, mixture_of, new_inputs, own_prediction
from tests.model.oracles import MODELS, assert_near, built, differences, fingerprint
from tests.zoo import F64, PlainGP, sample_data, scaled
from torchbvm.inference import kriging

# GPyTorch or BoTorch raises on these, approximates them, or pairs their tasks wrongly.
BY_HAND = {"multitask_task_major", "multitask_with_gaps", "noise_per_task", "kiss_gp", "botorch_kronecker"}
BY_HAND |= {"replicated_targets", "replicates_with_different_gaps", "heteroskedastic", "overrides_call"}
BY_HAND |= {"in_place_writes"}
APART = {"sgpr", "fixed_noise_plus_learned", "untyped_tensors"}


def assert_mixes(prediction, means, variances):
    assert_near(prediction.mean, means.mean(0), 1e-6)
    assert_near(prediction.gp_variance, variances.mean(0), 1e-6)
    assert_near(prediction.variance, variances.mean(0) + means.var(0, correction=0), 1e-6)


@pytest.mark.parametrize("name", sorted(set(MODELS) - BY_HAND - APART))
def test_it_mixes_the_predictions_of_gpytorch_and_botorch(name):
    posterior, theta, x = mixture_of(name)
    for noisy in (False, True):
        assert_mixes(bvm.predict(posterior, x, noisy, components=3), *brute_force(posterior.problem, theta, x, noisy))
    assert fingerprint(built(name)[0]) == built(name)[1]


@pytest.mark.parametrize("name", sorted(BY_HAND))
def test_it_conditions_the_joint_distribution_where_the_libraries_cannot(name):
    posterior, theta, x = mixture_of(name)
    expected = brute_force(posterior.problem, theta, x, True, by_hand)
    assert_mixes(bvm.predict(posterior, x, True, components=3), *expected)


def test_inducing_points_leave_the_prior_variance_far_from_them():
    model, _, problem = built("sgpr")
    x = torch.tensor([[0.3], [50.0]], dtype=F64)
    prediction = bvm.predict(equally_likely(problem, problem.theta[None]), x)
    with torch.no_grad():
        kernel, points, data = model.covar_module.base_kernel, model.covar_module.inducing_points, model.train_inputs[0]
        features = torch.linalg.solve(
            kernel(points).cholesky().to_dense(), kernel(points, torch.cat([data, x])).to_dense()
        )
        old, new = features[:, :-2], features[:, -2:]
        weights = torch.linalg.solve(old.T @ old + model.likelihood.noise * torch.eye(len(data)), old.T @ new)
        assert_near(prediction.variance, kernel.outputscale - (weights * (old.T @ new)).sum(0), 1e-8)
    assert_near(prediction.mean, own_prediction(model, (x,), False)[0], 1e-8)


def test_fixed_noise_at_new_points_must_be_given():
    model, _, problem = built("fixed_noise_plus_learned")
    posterior, x = equally_likely(problem, problem.theta[None]), model.train_inputs[0].flip(0)
    with pytest.raises(bvm.ArgumentError, match="Pass their variances"):  # GPyTorch would reuse the old ones
        bvm.predict(posterior, x, observation_noise=True)
    known = x[:, 0].square()
    added = bvm.predict(posterior, x, known).variance - bvm.predict(posterior, x).variance
    assert_near(added, known + model.likelihood.second_noise.detach(), 1e-9)


def test_given_noise_is_in_the_users_units():
    posterior, _, (x,) = mixture_of("botorch_normalize_eval")
    known = torch.linspace(1, 2, len(x), dtype=F64)
    assert_near(bvm.predict(posterior, x, known).variance - bvm.predict(posterior, x).variance, known, 1e-9)


def test_quantiles_and_densities_are_the_mixtures():
    posterior, theta, x = mixture_of("botorch_two_outputs")
    prediction = bvm.predict(posterior, x, True, components=3)
    means, variances = brute_force(posterior.problem, theta, x, True)
    each, levels = torch.distributions.Normal(means, variances.sqrt()), torch.tensor([1e-6, 0.3, 0.975], dtype=F64)
    quantiles = prediction.quantile(levels)
    torch.testing.assert_close(each.cdf(quantiles[:, None]).mean(1), levels[:, None, None].expand(3, 5, 2))
    assert_near(prediction.log_prob(quantiles), each.log_prob(quantiles[:, None]).exp().mean(1).log(), 1e-8)
    assert_near(prediction.interval(0.95)[1], quantiles[2], 1e-12)


def test_a_log_transform_gives_log_normal_predictions():
    model, _, problem = built("botorch_warp_log")
    (x,) = new_inputs(model)
    prediction = bvm.predict(equally_likely(problem, problem.theta[None]), x, True)
    mean, variance = own_prediction(model, (x,), True)
    square = (variance / mean**2).log1p()
    law = torch.distributions.LogNormal(mean.log() - square / 2, square.sqrt())
    assert_near(prediction.quantile(0.9), law.icdf(torch.tensor(0.9, dtype=F64)), 1e-7)
    assert_near(prediction.log_prob(mean[:, None]), law.log_prob(mean), 1e-7)
    assert (prediction.log_prob(-mean) == -math.inf).all()
    assert (prediction.sample(100) > 0).all()


def test_an_unknown_mean_gives_ordinary_kriging():
    x, y = sample_data(12)
    model = PlainGP(x, y, kernels.RBFKernel()).double()
    model.covar_module.lengthscale = 0.2
    problem, new = bvm.Problem(model, fixed=["covar_module", "likelihood"]), torch.tensor([[0.5], [3.0]], dtype=F64)
    prediction = bvm.predict(bvm.posterior(problem, progress=False), new)
    with torch.no_grad():
        inverse = (model.covar_module(x).to_dense() + model.likelihood.noise * torch.eye(12)).inverse()
        cross = model.covar_module(x, new).to_dense()
    level, left = (inverse @ y).sum() / inverse.sum(), 1 - (inverse @ cross).sum(0)
    assert ((prediction.mean - level - cross.T @ inverse @ (y - level)).abs() < 0.03 * prediction.variance.sqrt()).all()
    assert_near(prediction.gp_variance, 1 - (cross * (inverse @ cross)).sum(0), 1e-9)
    assert_near(
        prediction.hyperparameter_variance, left.square() / inverse.sum(), 3 * math.sqrt(2 / 1000)
    )  # of 1,000 draws


def test_reml_counts_the_uncertainty_of_the_mean():
    x, y = sample_data(25)
    model, far = PlainGP(x, y, scaled(kernels.RBFKernel()), means.LinearMean(1)).double(), [[6.0]]
    options = {"fixed": ["covar_module"]}
    model.covar_module.base_kernel.lengthscale = 0.2
    plain, restricted = (bvm.predict(bvm.Problem(model, likelihood=kind, **options), far) for kind in ("ml", "reml"))
    assert plain.hyperparameter_variance > 10 * plain.gp_variance
    assert_near(restricted.variance, plain.variance, 0.1)


def test_samples_are_joint_and_seeded():
    posterior, theta, (x,) = mixture_of("matern32_linear_mean", 2)
    x = torch.cat([x[:2], x[:1], x[:1] + 0.05])
    prediction, count = bvm.predict(posterior, x, components=2), 20_000
    laws = [posterior.problem.model_at(natural).eval()(x) for natural in posterior.problem.to_natural(theta)]
    means = torch.stack([law.mean for law in laws]).detach()
    expected = sum(law.covariance_matrix for law in laws).detach() / 2 + means.T.cov(correction=0)
    draws, spread = prediction.sample(count), expected.diagonal().sqrt()
    assert ((draws.T.cov() - expected).abs() < 5 * math.sqrt(2 / count) * spread.outer(spread)).all()
    assert ((draws.mean(0) - means.mean(0)).abs() < 4 * spread / math.sqrt(count)).all()
    assert_near(draws[:, 0], draws[:, 2], 1e-5)
    assert prediction.sample(3, seed=1).equal(prediction.sample(3, seed=1))


@pytest.mark.parametrize("name", ["botorch_two_outputs", "multitask_task_major", "batch_of_models", "nan_targets"])
def test_noisy_samples_follow_the_quantiles(name):
    posterior, _, x = mixture_of(name)
    prediction = bvm.predict(posterior, x, True)
    below = (prediction.sample(4000) < prediction.quantile(0.8)).double().mean(0)
    assert ((below - 0.8).abs() < 4.5 * math.sqrt(0.16 / 4000)).all()


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("name", ["botorch_warp_log", "deep_kernel"])
def test_it_is_differentiable_in_x(name, recomputed, monkeypatch):
    monkeypatch.setattr(kriging, "_KEPT_FOR_AUTOGRAD", 0 if recomputed else 2**30)
    posterior, _, (x,) = mixture_of(name)

    def summary(point):
        prediction = bvm.predict(posterior, point[None], components=3)
        parts = prediction.mean, prediction.variance, prediction.quantile(0.9), prediction.log_prob([1.0]) / 100
        return torch.cat([*parts, prediction.sample(1)[0]])

    expected = differences(lambda points: torch.stack(list(map(summary, points))), x[0])
    assert_near(torch.autograd.functional.jacobian(summary, x[0]).T, expected, 1e-6)


@pytest.mark.parametrize("name", ["rbf_iso", "hadamard_index", "multitask_kronecker"])
def test_pieces_give_what_the_whole_does(name, monkeypatch):
    posterior, _, x = mixture_of(name)
    whole = bvm.predict(posterior, x, True, components=3)
    draws = whole.sample(2)
    monkeypatch.setattr(kriging, "_DENSE_ROWS", 1)
    monkeypatch.setattr(kriging, "how_many_fit", lambda entries, device: 1)
    monkeypatch.setattr(kriging, "_ROWS_PER_TARGET", 0)
    pieces = bvm.predict(replace(posterior), x, True, components=3)
    assert_near(pieces.variance, whole.variance, 1e-12)
    assert_near(pieces.sample(2), draws, 1e-9)


def test_a_few_dozen_components_keep_the_answer():
    x, y = sample_data(125, 2)
    model = PlainGP(x[:25], y[:25], scaled(kernels.MaternKernel(ard_num_dims=2))).double()
    posterior = bvm.posterior(model, progress=False)
    few, many = (bvm.predict(posterior, x[25:], True, components=count) for count in (32, 400))
    plug_in = bvm.predict(bvm.mle(posterior.problem), x[25:], True)
    assert ((few.mean - many.mean).square() / many.variance).mean().sqrt() < 0.05
    assert (
        abs((few.variance / many.variance).sqrt().mean() - 1)
        < 0.04
        < 1 - (plug_in.variance / many.variance).sqrt().mean()
    )
    assert (plug_in.hyperparameter_variance == 0).all()


def test_the_plug_in_prediction_is_the_fitted_models():
    estimate = bvm.mle(built("botorch_default")[2])
    x = new_inputs(estimate.to_model())
    mean, variance = own_prediction(estimate.to_model(), x, True)
    lower = mean + scipy.stats.norm.ppf(0.1) * variance.sqrt()
    assert_near(bvm.predict(estimate, x, True).interval(0.8)[0], lower, 1e-8)


class CentringGP(PlainGP):
    def forward(self, x):
        return super().forward(x / x.std())


def test_a_model_whose_prediction_depends_on_the_other_inputs_is_refused():
    problem = bvm.Problem(CentringGP(*sample_data(20), kernels.RBFKernel()))
    with pytest.raises(bvm.ModelError, match="depends on which others"):
        bvm.predict(equally_likely(problem, problem.theta[None]), [0.5])


def test_a_grid_does_not_move_to_meet_new_inputs():
    posterior, _, x = mixture_of("kiss_gp")
    before = bvm.predict(posterior, x).mean
    with pytest.raises(bvm.ModelError, match="grid_bounds"):
        bvm.predict(posterior, [30.0])
    assert bvm.predict(posterior, x).mean.equal(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: bvm.predict(p, torch.rand(4, 3)), r"\(m, 2\)"),
        (lambda p: bvm.predict(p, torch.rand(2)), r"\(m, 2\)"),
        (lambda p: bvm.predict(p, "here"), "list of numbers"),
        (lambda p: bvm.predict(p, [[0.0, math.nan]]), "finite inputs"),
        (lambda p: bvm.predict(p, torch.rand(0, 2)), "empty"),
        (lambda p: bvm.predict(p, (torch.rand(1, 2),) * 2), "takes 1 input"),
        (lambda p: bvm.predict(p, [[0.0, 0.0]], torch.ones(1)), "fixed noise"),
        (lambda p: bvm.predict(p, [[0.0, 0.0]], components=0), "components"),
        (lambda p: bvm.predict(p, torch.rand(3, 2)).log_prob(torch.rand(4)), r"shape \(3,\)"),
        (lambda p: bvm.predict(p, torch.rand(3, 2)).quantile(95), "between 0 and 1"),
        (lambda p: bvm.predict(replace(p, converged=False), [[0.0, 0.0]]), "strict=False"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        call(mixture_of("botorch_default")[0])


def test_joint_draws_that_cannot_fit_are_refused():
    likelihood = likelihoods.GaussianLikelihood()
    problem = bvm.Problem(PlainGP(*sample_data(4), kernels.RBFKernel(), likelihood=likelihood))
    prediction = bvm.predict(equally_likely(problem, problem.theta[None]), torch.rand(500_000), components=1)
    with pytest.raises(bvm.TooLargeError, match="Joint draws of 500,000"):
        prediction.sample(1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_state_does_not_matter_and_stays(mode):
    posterior, _, (x,) = mixture_of("botorch_default")
    state, lazily = torch.get_rng_state(), gpytorch.settings.lazily_evaluate_kernels.on()
    with mode():
        prediction = bvm.predict(posterior, x, True)
        found = prediction.log_prob(prediction.sample(2)) + prediction.interval()
    prediction = bvm.predict(posterior, x.clone().requires_grad_(), True)
    assert_near(found, (prediction.log_prob(prediction.sample(2)) + prediction.interval()).detach(), 1e-12)
    assert torch.get_rng_state().equal(state)
    assert (gpytorch.settings.lazily_evaluate_kernels.on(), gpytorch.settings.prior_mode.on()) == (lazily, False)
