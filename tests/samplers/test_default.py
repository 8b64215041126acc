"""The choice of method, the hand-over when one fails, and bad arguments."""

from dataclasses import replace

import gpytorch
import pytest
import torch

import torchbvm as bvm
from scripts.hard_problems import hard_problem
from scripts.workloads import WORKLOADS, Model
from tests.model.more_models import plain
from tests.zoo import PlainGP, scaled
from torchbvm.inference import cascade


def run(problem, method=None):
    return bvm.posterior(problem, method, progress=False)


def starve(monkeypatch, **limits):
    """Cuts the budgets of the default's methods, by name."""
    usual = cascade._cheapest_first

    def starved(dimension):
        return [replace(method, **limits.get(type(method).__name__, {})) for method in usual(dimension)]

    monkeypatch.setattr(cascade, "_cheapest_first", starved)


@pytest.mark.parametrize(("fixed", "successor"), [(["mean_module"], "Grid"), ([], "NUTS")])
def test_a_failed_method_hands_over(monkeypatch, fixed, successor):
    problem = bvm.Problem(Model(WORKLOADS["small"]), fixed=fixed)
    usual = run(problem)
    assert usual.reason == "Importance passed its checks"
    starve(monkeypatch, Importance={"max_evaluations": 128})
    result = run(problem)
    assert (result.converged, result.method) == (True, successor)
    assert [attempt.method for attempt in result.attempts] == ["Importance", successor]
    assert "Importance failed, because it reached an effective sample size" in result.reason
    assert ((result.mean - usual.mean).abs() < 4.5 * result.mcse.hypot(usual.mcse)).all()


def test_the_verdict_is_undetermined_if_no_method_passes(monkeypatch):
    starve(monkeypatch, Importance={"max_evaluations": 128}, NUTS={"draws": 32, "chains": 1, "ess": 10**4, "warmup": 8})
    report = bvm.diagnose(Model(WORKLOADS["small"]), progress=False)
    assert report.verdict == "undetermined"
    assert all(attempt.failure for attempt in report.posterior.attempts)
    assert len(report.posterior.attempts) == 2


def test_importance_gives_up_early_on_a_hopeless_budget():
    result = run(hard_problem("twenty-parameters", "flat"), bvm.Importance(5000, max_evaluations=12_000))
    assert not result.converged
    assert result.evaluations < 6000


def test_chains_that_cannot_move_do_not_pass():
    result = run(hard_problem("two-modes", "flat"), bvm.NUTS(32, chains=4, target_accept=0.001, warmup=40))
    assert not result.converged


@pytest.mark.parametrize(("name", "most"), [("small", 1600), ("ard", 3500)])
def test_the_default_needs_few_likelihood_values(name, most):
    result = run(Model(WORKLOADS[name]))
    assert result.ess.min() >= 1000
    assert result.evaluations <= most


def test_a_larger_ess_is_reached():
    assert run(plain(), bvm.Importance(ess=5000)).ess.min() >= 5000


def test_threads_change_nothing():
    model, before = Model(WORKLOADS["small"]), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(run(model))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[0].mean, results[1].mean, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: run(plain(), "nuts"), "takes an object"),
        (lambda: run(plain(), bvm.NUTS), "takes an object"),
        (lambda: run(plain(), bvm.Grid()), "up to 3 parameters"),
        (lambda: bvm.posterior(plain(), seed=-1), "seed"),
        (lambda: bvm.NUTS(draws=0), "draws"),
        (lambda: bvm.NUTS(max_depth=0), "max_depth"),
        (lambda: bvm.HMC(chains=1.5), "chains"),
        (lambda: bvm.HMC(target_accept=1.0), "target_accept"),
        (lambda: bvm.Importance(ess=3), "ess"),
        (lambda: bvm.Grid(tolerance=0.0), "tolerance"),
        (lambda: run(plain(), bvm.Importance(50)).quantile(95), "between 0 and 1"),
        (lambda: run(plain(), bvm.Importance(50)).sample(0), "at least 1"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(bvm.ArgumentError, match=words):
        call()


def growing(count):
    x = torch.rand(60, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
    y = (5 * x[:, 0]).sin() + x[:, 1] * x[:, 2] + 0.1 * (40 * x.sum(1)).sin()
    prior = gpytorch.priors.LogNormalPrior(0.0, 1.5)
    return PlainGP(x[:count], y[:count], scaled(gpytorch.kernels.MaternKernel(ard_num_dims=4, lengthscale_prior=prior)))


@pytest.mark.parametrize("earlier", [6, 58])
def test_a_warm_start_gives_the_same_posterior_however_poor_it_is(earlier):
    start, problem = bvm.posterior(growing(earlier), progress=False), bvm.Problem(growing(60))
    cold, warm = (bvm.posterior(problem, progress=False, seed=seed, start=s) for seed, s in enumerate([None, start]))
    assert warm.converged
    assert ((cold.mean - warm.mean).abs() < 4 * cold.mcse.hypot(warm.mcse)).all()
    assert (cold.log_evidence - warm.log_evidence).abs() < 4 * cold.log_evidence_error.hypot(warm.log_evidence_error)
    assert earlier < 58 or warm.evaluations < cold.evaluations


def test_a_start_with_other_parameters_is_refused():
    start = bvm.posterior(bvm.Problem(growing(8), fixed=["covar_module", "mean_module"]), progress=False)
    with pytest.raises(bvm.ArgumentError, match="same parameters"):
        bvm.posterior(growing(9), start=start)
