import functools
import math
import pickle

import pytest
import torch
from gpytorch import kernels

import torchbvm as bvm
from scripts import spatial
from tests.inference.mixing import equally_likely, new_inputs
from tests.model.oracles import assert_near, built, differences, moved
from tests.vecchia.test_likelihood import approximate
from tests.zoo import F64, PlainGP, reference_moments, sample_data, scaled
from torchbvm import quadrature as bq
from torchbvm.inference import local_kriging, stand_in
from torchbvm.studies.data import simulated


@functools.cache
def field():
    """The default posterior of enough points for a stand-in."""
    return bvm.posterior(approximate(spatial.model("field-3000"), 8), progress=False)


@functools.cache
def both(name="matern52_eval_cached"):
    model, _, exact = built(name)
    return approximate(model, 100), exact


def assert_same_posterior(first, second):
    assert first.converged and second.converged
    assert ((first.mean - second.mean).abs() < 4 * first.mcse.hypot(second.mcse)).all()
    errors = first.log_evidence_error.hypot(second.log_evidence_error)
    assert abs(first.log_evidence - second.log_evidence) < 4 * errors


def test_the_estimate_and_the_posterior_are_the_exact_ones_with_all_the_neighbours():
    problem, exact = both("rbf_ard_priors")
    assert_near(bvm.mle(problem).theta, bvm.mle(exact).theta, 1e-4)
    assert_same_posterior(*(bvm.posterior(each, bvm.Importance(300), progress=False) for each in (problem, exact)))
    assert (bvm.neighbor_shift(problem).abs() < 1e-3).all()


def test_chains_sample_it():
    model = built("rbf_iso")[0]
    problem = approximate(model, 5, fixed=["covar_module.outputscale", "covar_module.base_kernel"])
    chains = bvm.posterior(problem, bvm.BatchedHMC(draws=64, chains=6), progress=False)
    grid = bvm.posterior(problem, bvm.Grid(), progress=False)
    assert ((chains.mean - grid.mean).abs() < 4 * chains.mcse).all()


def test_the_stand_in_gives_the_posterior_of_the_whole_likelihood():
    cheap = field()
    assert "of the conditionals passed" in cheap.reason
    whole = bvm.posterior(cheap.problem, bvm.Importance(), progress=False, seed=1)
    assert_same_posterior(cheap, whole)
    assert (cheap.mcse > cheap.checks["stand_in_error"] * cheap.covariance.diagonal().sqrt() / 2).all()
    ratios = (cheap.covariance.diagonal() / whole.covariance.diagonal()).sqrt()
    assert ((ratios - 1).abs() < 4 * math.sqrt(0.5 / cheap.ess.min() + 0.5 / whole.ess.min())).all()


@pytest.mark.parametrize(("fault", "reason"), [("tilted", "was off by"), ("cramped", "reaches too far")])
def test_a_stand_in_that_is_wrong_is_found_out(monkeypatch, fault, reason):
    if fault == "cramped":
        monkeypatch.setattr(stand_in, "_REACH", 2.0)
    else:
        right = stand_in._quadratic
        tilted = lambda space, centre, slope, natural: right(space, centre, slope, natural) + natural[1] - centre[1]  # noqa: E731
        monkeypatch.setattr(stand_in, "_quadratic", tilted)
    problem = field().problem
    candidate = next(stand_in.stand_ins(problem))
    points = bvm.posterior(candidate.problem, bvm.Importance(100), progress=False).points
    assert reason in candidate.judged(points)[1]


def test_the_report_names_it_and_says_what_more_neighbours_do(tmp_path):
    report = bvm.diagnose(field())
    doubled = bvm.mle(approximate(spatial.model("field-3000"), 16))
    actual = (doubled.theta - report.mle.theta) / report.information.standard_error
    assert_near(report.neighbor_shift, actual, 0.2)
    assert "Vecchia(neighbors=8" in str(report)
    assert f"{report.neighbor_shift.abs().max():.2f} standard" in str(report)
    assert report.check.residuals.shape == (3000,)
    bvm.save(report, tmp_path / "report")
    assert str(bvm.load(tmp_path / "report")) == str(report)
    x = [[0.5, 0.5]]
    loaded = bvm.load(tmp_path / "report", spatial.model("field-3000"))
    assert_near(bvm.predict(loaded, x).variance, bvm.predict(report, x).variance, 1e-9)


def test_too_few_neighbours_spoil_the_verdict():
    report = bvm.diagnose(approximate(spatial.model("field-600"), 1), progress=False)
    assert report.neighbor_shift.abs().max() > 0.5
    assert report.verdict != "trustworthy"
    assert report.findings[0].code == "too_few_neighbors"
    assert "the same approximation" in " ".join(str(report).split())
    assert "too few neighbours" in bvm.advise(report).notes[-1]


def test_simulated_targets_have_the_models_distribution():
    model = PlainGP(*sample_data(12, 2), scaled(kernels.RBFKernel())).double()
    model.mean_module.constant = 3.0
    problem, count = approximate(model, 11), 4000
    draws = simulated(problem, problem.to_natural(problem.theta), 0, range(count)).columns[:, 0, :, 0]
    order = torch.cdist(problem.approximation.x, model.train_inputs[0]).argmin(1)
    covariance = reference_moments(model)[1][order][:, order]
    assert ((draws.mean(0) - 3).abs() < 4 * (covariance.max() / count).sqrt()).all()
    assert ((draws.T.cov() - covariance).abs() < 4.5 * covariance.max() * math.sqrt(2 / count)).all()


def test_the_bootstrap_scatters_as_the_information_says():
    problem = approximate(spatial.model("field-300"), 6, fixed=["covar_module"])
    result = bvm.bootstrap(pickle.loads(pickle.dumps(problem)), 60, progress=False)
    assert result.converged.all()
    ratios = result.standard_error / result.information.expected_covariance.diagonal().sqrt()
    assert ((ratios - 1).abs() < 3.5 / math.sqrt(120)).all()


@pytest.mark.parametrize("name", ["matern32_linear_mean", "botorch_normalize_eval", "botorch_warp_log", "nan_targets"])
@pytest.mark.parametrize("noisy", [False, True])
def test_predictions_are_the_exact_ones_with_all_the_neighbours(name, noisy):
    theta, x = both(name)[1].from_natural(moved(both(name)[1], 3)), new_inputs(built(name)[0])
    ours, exact = (bvm.predict(equally_likely(each, theta), x, noisy, components=3) for each in both(name))
    assert_near(ours.mean, exact.mean, 1e-7)
    assert_near(ours.variance, exact.variance, 1e-7)
    first, second = ours.sample(3000), exact.sample(3000, seed=1)
    below = (first < exact.quantile(0.8)).double().mean(0)
    assert ((below - 0.8).abs() < 4.5 * math.sqrt(0.16 / 3000)).all()
    assert ((first.T.corrcoef() - second.T.corrcoef()).abs() < 4.5 * math.sqrt(2 / 3000)).all()


def test_predictions_from_the_nearest_points_are_nearly_exact():
    model = spatial.model("field-600")
    estimate, x = bvm.mle(approximate(model, 20)), torch.rand(50, 2, dtype=F64)
    x[1] = x[0]
    ours = bvm.predict(estimate, x)
    exact = bvm.predict(equally_likely(bvm.Problem(model), estimate.theta[None]), x, components=1)
    assert ((ours.mean - exact.mean).abs() < 0.25 * exact.variance.sqrt()).all()
    assert ((ours.variance / exact.variance - 1.01).abs() <= 0.01).all()  # fewer data never say more
    draws = ours.sample(2)
    assert_near(draws[:, 0], draws[:, 1], 1e-4)


@pytest.mark.parametrize("kept", [0, 2**30])
def test_predictions_are_differentiable_in_x(monkeypatch, kept):
    monkeypatch.setattr(local_kriging, "_KEPT_FOR_AUTOGRAD", kept)
    problem, point = both()[0], torch.tensor([0.3, 0.6], dtype=F64)
    posterior = equally_likely(problem, problem.from_natural(moved(problem, 2)))

    def summary(point):
        prediction = bvm.predict(posterior, torch.stack([point, point.square()]), True, components=2)
        return torch.cat([prediction.mean, prediction.variance])

    expected = differences(lambda points: torch.stack(list(map(summary, points))), point)
    assert_near(torch.autograd.functional.jacobian(summary, point).T, expected, 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda posterior: bvm.information(posterior.problem, truth=posterior.problem.original),
        lambda posterior: bvm.simulate(posterior.problem),
        lambda posterior: bvm.assumptions(posterior.problem),
        lambda posterior: posterior.problem.moments(posterior.mean),
        lambda posterior: posterior.to_botorch(),
        lambda posterior: posterior.to_model(),
        lambda posterior: bq.integrate(posterior, bq.Uniform([0, 0], [1, 1])),
    ],
)
def test_what_needs_the_whole_covariance_is_refused(call):
    with pytest.raises(bvm.ArgumentError, match="never forms"):
        call(field())


def test_no_tensor_strays_to_the_default_device():
    model = spatial.model("field-400")
    x = model.train_inputs[0][:3] + 0.01
    with torch.device("meta"):
        result = bvm.bootstrap(approximate(model, 3, fixed=["covar_module"]), 2, progress=False)
        draws = bvm.predict(bvm.diagnose(result.posterior), x, True).sample(2)
    assert draws.isfinite().all() and result.theta.isfinite().all()


def test_profiles_and_evidence_are_the_exact_ones_with_all_the_neighbours():
    problem, exact = both("rbf_iso")
    assert_near(bvm.profile(problem).interval, bvm.profile(exact).interval, 0.01)
    ranking = bvm.compare({"approximate": problem, "exact": exact}, progress=False)
    assert ranking.log_evidence.diff().abs() < 4 * ranking.error.norm()
