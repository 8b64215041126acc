"""Awkward data give a right answer, a finding or a clear error: never NaN, nor confidence without grounds."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import pytest
import torch
from gpytorch import kernels

import torchbvm as bvm
from tests.model.oracles import assert_near, fingerprint
from tests.zoo import F64, PlainGP, sample_data, scaled


def model_of(x, y):
    return PlainGP(x, y, scaled(kernels.MaternKernel(ard_num_dims=x.shape[1]))).double()


def with_column(values):
    x, y = sample_data(30)
    return torch.cat([x, values(x)], 1), y


UNDETERMINED = {
    "one point": lambda: sample_data(1),
    "two points": lambda: sample_data(2),
    "three points": lambda: sample_data(3),
    "constant targets": lambda: (sample_data(12)[0], torch.full((12,), 7.0, dtype=F64)),
    "one input, repeated": lambda: (torch.ones(12, 1, dtype=F64), sample_data(12)[1]),
    "no noise": lambda: (x := sample_data(20)[0], (5 * x[:, 0]).sin()),
    "a constant column": lambda: with_column(torch.ones_like),
    "an irrelevant column": lambda: with_column(torch.rand_like),
    "more parameters than points": lambda: sample_data(4, 3),
}


@pytest.mark.parametrize("case", UNDETERMINED)
def test_data_that_cannot_determine_the_parameters_are_not_trusted(case):
    x, y = UNDETERMINED[case]()
    report = bvm.diagnose(model_of(x, y), progress=False)
    assert report.verdict in ("unreliable", "undetermined")
    assert any(finding.verdict == report.verdict for finding in report.findings)
    assert not re.search(r"\bnan\b", f"{report}{json.dumps(report.to_dict())}", re.IGNORECASE)
    prediction = bvm.predict(report, x + 0.1, True, strict=False)
    assert prediction.interval().isfinite().all() and (prediction.variance > 0).all()


def test_timestamps_give_the_answer_of_the_times_since_the_first():
    x, y = sample_data(50)
    seconds = (3600 * x).round()
    near, far = (bvm.information(model_of(start + seconds, y)) for start in (0, 1.7e9))
    assert ((far.theta - near.theta).abs() < 1e-3 * near.standard_error).all()
    assert_near(far.standard_error, near.standard_error, 1e-3)


def test_two_threads_get_what_one_does():
    def job(model):
        posterior = bvm.posterior(model, bvm.Importance(100), progress=False)
        return torch.cat([posterior.mean, bvm.predict(posterior, [0.5]).variance])

    models = [model_of(*sample_data(count)) for count in (30, 40)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(job, models))
    assert_near(torch.cat(together), torch.cat(list(map(job, models))), 1e-9)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("calls", [0, 3, 12])
def test_an_interruption_inside_the_model_leaves_everything_as_it_was(calls):
    countdown = iter(range(calls, -1, -1))

    class Interrupted(PlainGP):
        def forward(self, x):
            if next(countdown, None) == 0:
                raise KeyboardInterrupt
            return super().forward(x)

    model = Interrupted(*sample_data(20), scaled(kernels.RBFKernel())).double()
    before, generator = fingerprint(model), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        bvm.predict(bvm.posterior(model, progress=False), [0.5])
    assert fingerprint(model) == before
    assert torch.get_rng_state().equal(generator)
    assert (torch.get_default_dtype(), gpytorch.settings.trace_mode.on()) == (torch.float32, False)
