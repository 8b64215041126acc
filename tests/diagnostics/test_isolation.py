"""The caller's state neither changes an analysis nor is changed by it."""

import functools

import pytest
import torch
from gpytorch import kernels, means

import torchbvm as bvm
from tests.inference.published import drawn, known_noise
from tests.model.oracles import assert_near, fingerprint
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.zoo import F64, PlainGP, scaled

BOX = {"covar_module.base_kernel": bvm.Box(0.02, 0.5), "covar_module.outputscale": bvm.Box(0.1, 10.0)}


@functools.cache
def models():
    x, y = drawn(15, 0.1)
    return [
        PlainGP(x.float(), y.float(), scaled(kernel()), means.ZeroMean(), known_noise(y.float(), 0.1))
        for kernel in (kernels.RBFKernel, kernels.MaternKernel)
    ]


def answers(device=None):
    first, second = (bvm.Problem(model, prior=BOX, device=device) for model in models())
    fit, curvature = bvm.mle(first), bvm.information(first, truth=models()[1])
    reports = [bvm.diagnose(first, method, progress=False) for method in (bvm.Grid(1e-2), bvm.Importance(100))]
    ranking = bvm.compare({"first": first, "second": second}, bvm.Importance(100), progress=False)
    assert all(map(str, [fit, curvature, ranking, *reports, fit.to_model(), reports[0].to_dict()]))
    statistics = [getattr(report, name) for report in reports for name in report.errors]
    return [fit.theta, curvature.sandwich, ranking.log_evidence, ranking.laplace, *statistics]


usual_answers = functools.cache(answers)


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
def test_the_surroundings_change_nothing_and_are_not_changed(surroundings):
    expected, prints = usual_answers(), list(map(fingerprint, models()))
    with SURROUNDINGS[surroundings]():
        before = global_state()
        results = answers()
        assert global_state() == before
    assert list(map(fingerprint, models())) == prints
    for result, usual in zip(results, expected, strict=True):
        assert_near(result, usual, 1e-9)


def test_results_are_plain_tensors_on_the_problems_device(device):
    on_the_cpu = usual_answers() if device.type == "cpu" else answers("cpu")
    for result, usual in zip(usual_answers(), on_the_cpu, strict=True):
        assert (result.device, result.dtype, result.requires_grad) == (device, F64, False)
        torch.testing.assert_close(result.cpu(), usual, rtol=1e-5, atol=1e-8)
