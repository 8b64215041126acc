"""A study's replicates are a tensor dimension, and each still gets the answer that it would get alone."""

import math

import pytest
import torch
from gpytorch import kernels, means
from torch.distributions import LogNormal, Normal
from torch.overrides import TorchFunctionMode

import torchbvm as bvm
from scripts.paper_model import paper_problem
from tests.model.oracles import assert_near, built, moved
from tests.zoo import F64, PlainGP, scaled
from torchbvm.model.designs import Design
from torchbvm.model.recorder import Unrecordable
from torchbvm.samplers import importance
from torchbvm.studies.experiment import Experiment


def model(kernel, mean):
    x = torch.linspace(0, 1, 30, dtype=F64)
    made = PlainGP(x, 0 * x, scaled(kernel), mean).double()
    made.covar_module.base_kernel.lengthscale, made.likelihood.noise = 0.08, 0.1
    return made


def problem_of(**options):
    """With priors throughout, so that a data set has the same ones alone."""
    prior = {"covar_module": LogNormal(-1.5, 1.0), "likelihood": LogNormal(-2.0, 1.0), "mean_module": Normal(0.0, 2.0)}
    prior = {name: value for name, value in prior.items() if name not in options.get("fixed", ())}
    return bvm.Problem(model(kernels.MaternKernel(), means.LinearMean(1)), prior=prior, **options)


def alone(study, index, method=None, truth=None):
    return bvm.diagnose(study.replicate(study.sizes[0], index), method, truth, seed=1, progress=False)


def assert_as_alone(study, method=None, truth=None, indices=None, as_noisy=None):
    """``as_noisy`` is a report with errors like the study's, if that used another method."""
    for index in indices or range(study.failed.shape[1]):
        report = alone(study, index, method, truth)
        errors, mcse = (as_noisy or report).errors, (as_noisy or report).posterior.mcse
        assert study.at_boundary[0, index].equal(report.mle.at_boundary)
        inside = report.wald.standard_error.isfinite()
        assert_near(study.theta[0, index, inside], report.mle.theta[inside], 1e-4)
        torch.testing.assert_close(study.standard_error[0, index], report.wald.standard_error, rtol=1e-3, atol=0)
        if truth:
            assert_near(study.target[0, index], report.information.theta, 1e-4)
        # Two runs, each with up to about that error.
        gap = (study.posterior_mean[0, index] - report.posterior.mean).abs()
        assert (gap <= 4.5 * math.sqrt(2) * mcse + 1e-6).all()
        for name in ("hellinger", "tail_probability", "total_variation"):
            assert abs(getattr(study, name)[0, index] - getattr(report, name)) <= 6.4 * errors[name] + 1e-6


@pytest.mark.parametrize("fixed_design", [False, True])
def test_by_default(fixed_design):
    assert_as_alone(bvm.simulate(problem_of(), [25], 3, fixed_design=fixed_design, progress=False))


def two_parameters(method):
    return bvm.simulate(problem_of(fixed=["mean_module", "likelihood"]), [25], 2, method=method, progress=False)


def test_by_a_grid():
    assert_as_alone(two_parameters(bvm.Grid()), bvm.Grid())


@pytest.mark.parametrize("method", [bvm.BatchedHMC(), bvm.HMC(draws=100)], ids=lambda m: type(m).__name__)
def test_by_chains(method):
    study = two_parameters(method)
    assert_as_alone(study, bvm.Grid(), as_noisy=alone(study, 1, method))


def test_under_a_truth_on_fresh_designs():
    truth = model(kernels.MaternKernel(1.5), means.ZeroMean())
    assert_as_alone(bvm.simulate(problem_of(), [25], 2, truth, progress=False), truth=truth)


def test_when_little_fits_in_memory(monkeypatch):
    monkeypatch.setattr(importance, "how_many_fit", lambda *_: 2)
    assert_as_alone(bvm.simulate(problem_of(), [25], 3, progress=False), indices=[0, 2])


def test_a_data_set_that_a_method_fails_is_undetermined_alone():
    study = bvm.simulate(problem_of(), [25], 12, method=bvm.Importance(400, 500), progress=False)
    short = study.posterior_mean[0].isnan().any(-1)
    assert 0 < short.sum() < 12
    assert (study.verdict[0] == "undetermined").tolist() == short.tolist()
    assert study.theta.isfinite().all()


def experiment_on(name):
    problem = built(name)[2]
    return Experiment(problem, Design.of(problem, "uniform"), False, None, 0)


@pytest.mark.parametrize(
    "name", ["rbf_ard_priors", "matern32_linear_mean", "multitask_kronecker", "botorch_default", "botorch_warp_log"]
)
def test_one_recording_serves_every_design(name):
    experiment = experiment_on(name)
    together, points = experiment.batch(17, [3, 4, 5]).problem.natural_likelihood, moved(experiment.problem, 2)
    for row in range(3):
        alone, data = experiment.replicate(17, 3 + row).natural_likelihood, torch.tensor([row, row])
        for ours, theirs in zip(
            together.value_and_gradient(points, data), alone.value_and_gradient(points), strict=True
        ):
            assert_near(ours, theirs, 1e-8)


def test_a_model_that_cannot_be_recorded_so_goes_one_design_at_a_time():
    experiment = experiment_on("item_branch")
    with pytest.raises(Unrecordable):
        experiment.batch(17, [0, 1])
    points = moved(experiment.problem, 2)
    alone = experiment.replicate(17, 1).natural_likelihood.value(points)
    assert_near(experiment.batch(17, [1]).problem.natural_likelihood.value(points), alone, 1e-10)


class Synchronisations(TorchFunctionMode):
    """Counts the calls that wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waiting = ("item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "equal")
        self.count += getattr(function, "__name__", "") in waiting
        return function(*args, **(kwargs or {}))


def test_the_host_does_not_wait_for_each_replicate():
    counts = []
    for replicates in (20, 200):
        with Synchronisations() as seen:
            bvm.simulate(paper_problem("log"), [30], replicates, progress=False)
        counts.append(seen.count)
    assert counts[1] < 2 * counts[0]
