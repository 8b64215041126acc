"""The bootstrap against closed forms, and against fitting each replicate alone."""

import functools
import math
from dataclasses import replace

import pytest
import scipy.stats
import torch
from gpytorch import kernels, means

import torchbvm as bvm
from scripts.hard_problems import Regression, hard_problem
from tests.inference.published import drawn, known_noise
from tests.model.oracles import built, fingerprint, moved
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.samplers.test_contract import assert_within_errors, pure_scale
from tests.zoo import F64, PlainGP, scaled
from torchbvm.studies.data import simulated


def run(problem, replicates, **options):
    return bvm.bootstrap(problem, replicates, progress=False, **options)


def test_a_mean_and_a_scale_have_their_exact_sampling_distributions(device):
    problem, y, correlation = pure_scale(means.ConstantMean(), device)
    n, count = len(y), 2000
    result = run(problem, count)
    assert result.converged.all()
    assert (result.theta.shape, result.theta.device, result.notes) == ((count, 2), device, ())

    (centre, scale), refitted = result.mle.natural.tolist(), problem.to_natural(result.theta).cpu()
    spread = math.sqrt(scale / correlation.inverse().sum())
    exact = scipy.stats.norm(centre, spread), scipy.stats.chi2(n - 1, scale=scale / n)
    levels = torch.tensor([0.05, 0.95], dtype=F64)
    for values, ends, law in zip(refitted.T, problem.to_natural(result.interval(0.9)).cpu().T, exact, strict=True):
        assert scipy.stats.ks_1samp(values, law.cdf).pvalue > 1e-3
        assert_within_errors(torch.tensor(law.cdf(ends)), math.sqrt(0.05 * 0.95 / count), levels)

    shape = torch.tensor((n - 1) / 2, dtype=F64)
    errors = torch.tensor([spread, shape.polygamma(1).sqrt()], dtype=F64)
    assert_within_errors(result.standard_error, errors * math.sqrt(0.6 / count), errors)
    assert_within_errors(result.bias, errors / math.sqrt(count), [0.0, shape.digamma() + math.log(2 / n)])
    torch.testing.assert_close(
        result.interval(0.9, "basic").flip(0) + result.interval(0.9), 2 * result.mle.theta.repeat(2, 1)
    )


@pytest.mark.parametrize("name", ["funnel", "boundary"])
def test_each_refit_is_the_estimate_of_its_own_data(name):
    problem = hard_problem(name, "flat")
    result, model = run(problem, 12, seed=3), problem.model_at(problem.to_natural(problem.theta))
    targets = simulated(problem, result.mle.natural, 3, range(12)).columns.flatten(1)
    for row, y in enumerate(targets):
        alone = bvm.mle(Regression(model.train_inputs[0], y, model.covar_module.base_kernel, model.mean_module))
        assert result.log_likelihood[row].item() == pytest.approx(alone.log_likelihood.item(), abs=1e-4)
        assert result.at_boundary[row].equal(alone.at_boundary)
    assert result.at_boundary.any() == (name == "boundary")


@pytest.mark.parametrize(
    "name", ["multitask_with_gaps", "replicated_targets", "replicates_with_different_gaps", "batch_of_models"]
)
def test_simulated_targets_come_from_the_model(name):
    """Twice the fall in log likelihood from that of targets equal to the mean is chi-squared."""
    problem = built(name)[2]
    points = moved(problem, 2)
    likelihood = simulated(problem, points[0], 0, range(300))
    everyone = torch.arange(300)
    table = likelihood.table(points).T
    torch.testing.assert_close(table, torch.stack([likelihood.value(x.expand(300, -1), everyone) for x in points]))
    centre = replace(
        likelihood, columns=likelihood.moments(points[:1]).mean[..., None].expand_as(likelihood.columns[:1])
    )
    squares = 2 * (centre.value(points[:1]) - table[0])
    assert scipy.stats.ks_1samp(squares, scipy.stats.chi2(problem.live.observations.count).cdf).pvalue > 1e-3


def small_model():
    x, y = drawn(15, 0.1)
    return PlainGP(x.float(), y.float(), scaled(kernels.RBFKernel()), means.ZeroMean(), known_noise(y.float(), 0.1))


@functools.cache
def six_refits():
    return run(small_model(), 6)


def test_a_replicate_depends_only_on_the_seed_and_its_index(device):
    usual = six_refits()
    on_the_cpu = run(bvm.Problem(small_model(), device="cpu"), 5, chunk_size=2)
    torch.testing.assert_close(on_the_cpu.theta.to(device), usual.theta[:5], rtol=0, atol=1e-4)
    assert not torch.isin(run(small_model(), 6, seed=1).log_likelihood, usual.log_likelihood).any()


@pytest.mark.parametrize("surroundings", ["inference_mode", "meta_by_default", "float64_by_default"])
def test_the_surroundings_change_nothing_and_are_not_changed(surroundings, tmp_path):
    model = small_model()
    usual, before = six_refits(), fingerprint(model)
    with SURROUNDINGS[surroundings]():
        state = global_state()
        fresh, resumed = (run(model, 6, checkpoint=tmp_path) for _ in range(2))
        assert str(fresh) == str(resumed) == str(usual)
        assert global_state() == state
    assert fingerprint(model) == before
    torch.testing.assert_close(fresh.theta, usual.theta)


def test_trouble_is_counted_and_shown():
    result = run(hard_problem("two-modes", "flat"), 100)
    text = " ".join(str(result).split())
    assert result.diverging[:, 2].any()
    assert f"no finite maximum ({result.diverging[:, 2].sum()} for covar_module.base_kernel.lengthscale)" in text
    assert f"on a boundary ({result.at_boundary[:, 0].sum()} for likelihood.noise" in text

    failing = replace(result, converged=torch.arange(100) >= 7)
    assert "7 of the 100 refits reached no maximum" in failing.notes[0]
    torch.testing.assert_close(failing.covariance, result.theta[7:].T.cov())
    torch.testing.assert_close(
        failing.interval(0.5), result.theta[7:].quantile(torch.tensor([0.25, 0.75], dtype=F64), 0)
    )
    assert "not valid" in run(hard_problem("boundary", "flat"), 5).notes[-1]


def test_a_posterior_is_not_computed_again():
    posterior = bvm.posterior(small_model(), progress=False)
    assert run(posterior, 2).posterior is posterior


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicates": 1}, "replicates must be an integer of at least 2"),
        ({"replicates": 10**12}, "limit is 1,000,000"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"seed": -1}, "seed must be"),
        ({"executor": 4}, "get_executor"),
        ({"checkpoint": True}, "path of a folder"),
        ({"checkpoint": __file__}, "must be a folder"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(bvm.Error, match=message):
        bvm.bootstrap(small_model(), **options)


def test_bad_intervals():
    result = six_refits()
    with pytest.raises(bvm.ArgumentError, match="between 0 and 1"):
        result.interval(95)
    with pytest.raises(bvm.ArgumentError, match="basic"):
        result.interval(kind="bca")
