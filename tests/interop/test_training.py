"""Standard errors inside a training loop."""

import json
import math
import runpy
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch import kernels, means

import torchbvm as bvm
from tests.inference.published import drawn, known_noise, normals
from tests.model.more_models import plain
from tests.model.oracles import MODELS, fingerprint
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.zoo import F64, ZOO, PlainGP, scaled
from torchbvm.numerics.isolation import autograd_available

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def errors(logged):
    return {key.partition("/")[2]: value for key, value in logged.items() if key.startswith("standard_error/")}


@pytest.mark.parametrize("unit", [1.0, 1e9])
def test_independent_targets_give_the_textbook_answer(unit):
    y, mean, variance = unit * normals(50), 0.0, 1.5 * unit**2
    model = PlainGP(torch.arange(50, dtype=F64), y, kernels.RBFKernel()).double()
    model.covar_module.lengthscale, model.likelihood.noise = 0.01, torch.tensor(variance - 1, dtype=F64)
    in_mean = float(y.mean() - mean) / math.sqrt(variance / 50)
    in_variance = float((y - mean).square().mean() - variance) / (variance * math.sqrt(2 / 50))
    assert bvm.standard_errors(model, fixed="covar_module") == pytest.approx(
        {
            "distance_to_maximum": math.hypot(in_mean, in_variance),
            "value/likelihood.noise": variance - 1,
            "standard_error/likelihood.noise": variance * math.sqrt(2 / 50),
            "value/mean_module.constant": mean,
            "standard_error/mean_module.constant": math.sqrt(variance / 50),
        }
    )


@pytest.mark.parametrize(
    "name",
    [
        "rbf_float32",
        "nan_targets",
        "replicated_targets",
        "multitask_kronecker",  # not identified
        "botorch_two_outputs",
        "botorch_warp_log",
        "deep_kernel",
        "bessel",  # autograd misses these two
        "python_float",
    ],
)
def test_they_are_those_of_the_expected_information(name):
    model = MODELS[name]()
    problem = bvm.Problem(model, "natural")
    expected = bvm.information(problem, problem.theta).expected_covariance.diagonal().sqrt().tolist()
    assert errors(bvm.standard_errors(model)) == pytest.approx(dict(zip(problem.names, expected, strict=True)), 1e-6)


def test_the_distance_vanishes_at_a_maximum_even_on_a_bound():
    x, y = drawn(30, 0.1)
    for targets, on_bound in [(y, False), ((6 * x).sin(), True)]:
        model = PlainGP(x, targets, scaled(kernels.RBFKernel())).double()
        logged = bvm.standard_errors(bvm.mle(model).to_model())
        assert logged["distance_to_maximum"] < 1e-3 < 1 < bvm.standard_errors(model)["distance_to_maximum"]
        assert [math.isinf(error) for error in errors(logged).values()] == [on_bound, False, False, False]


def test_what_is_not_determined_is_infinite():
    kernel = scaled(scaled(kernels.RBFKernel()))
    found = errors(bvm.standard_errors(plain(kernel)))
    assert {name for name, error in found.items() if math.isinf(error)} == {
        "covar_module.outputscale",
        "covar_module.base_kernel.outputscale",
    }
    model = PlainGP(*drawn(10, 0.1), kernels.RBFKernel()).double()
    model.covar_module.lengthscale = 0.01  # so short that it has no effect
    assert errors(bvm.standard_errors(model))["covar_module.lengthscale"] == math.inf


def test_a_singular_covariance_does_not_stop_the_training():
    x, y = drawn(20, 0.1)
    model = PlainGP(x, y, scaled(kernels.RBFKernel()), means.ZeroMean(), known_noise(y, 0.1)).double()
    model.likelihood.noise_covar.noise = torch.zeros_like(y)
    logged = bvm.standard_errors(model)
    assert list(errors(logged).values()) == [math.inf] * 2
    assert math.isnan(logged["distance_to_maximum"])


def test_bad_input_is_named():
    class Shaky(PlainGP):
        def forward(self, x):
            return super().forward(x + 1e-3 * torch.randn_like(x))

    shaky, before = Shaky(*drawn(10, 0.1), kernels.RBFKernel()), global_state()
    with pytest.raises(bvm.ModelError, match="random"):
        bvm.standard_errors(shaky)
    assert global_state() == before
    with pytest.raises(bvm.ArgumentError, match="Unknown parameter 'network'"):
        bvm.standard_errors(plain(), fixed="network")
    with pytest.raises(bvm.ArgumentError, match="Pass the model"):
        bvm.standard_errors(bvm.Problem(plain()))


def test_training_goes_exactly_as_it_would_have(device, ordered_sums):
    def trained(log):
        model = ZOO["deep_kernel"]().train()
        model.net.append(torch.nn.Dropout(0.2))
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        optimiser = torch.optim.Adam(model.parameters(), 0.05)
        torch.manual_seed(1)
        for _ in range(3):
            optimiser.zero_grad()
            loss = -objective(model(*model.train_inputs), model.train_targets)
            log(model)
            loss.backward()
            log(model)
            optimiser.step()
        return model.state_dict(), optimiser.state_dict()["state"], torch.rand(1, device=device)

    def log(model):
        before = fingerprint(model)
        assert len(json.loads(json.dumps(bvm.standard_errors(model, fixed="net")))) == 11
        assert fingerprint(model) == before

    torch.testing.assert_close(trained(log), trained(lambda model: None), rtol=0, atol=0)


@pytest.mark.parametrize("surroundings", [*SURROUNDINGS, "autocast"])
def test_the_surroundings_change_nothing(surroundings, device):
    model = ZOO["deep_kernel"]().float()
    expected = bvm.standard_errors(model, fixed="net")
    with SURROUNDINGS.get(surroundings, lambda: torch.autocast(device.type))():
        before = global_state(), torch.is_autocast_enabled(device.type)
        assert bvm.standard_errors(model, fixed="net") == pytest.approx(expected, 1e-9)
        assert (global_state(), torch.is_autocast_enabled(device.type)) == before


def test_autocast_does_not_reach_code_that_computes_in_float32(device):
    class SinglePrecision(PlainGP):
        def forward(self, x):
            return super().forward((x.float() @ torch.full((1, 1), 1.001, dtype=torch.float32, device=x.device)).to(x))

    model = SinglePrecision(*drawn(20, 0.1), scaled(kernels.RBFKernel())).double()

    def answers():
        return [*bvm.standard_errors(model).values(), *bvm.mle(model).theta.tolist()]

    expected = answers()
    with torch.autocast(device.type):
        assert answers() == pytest.approx(expected, 1e-9)


def test_autocast_for_cuda_is_suspended_too():
    torch.set_autocast_enabled("cuda", True)  # the context manager would refuse without a GPU
    try:
        with autograd_available():
            assert not torch.is_autocast_enabled("cuda")
        assert torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize(("script", "last"), [("train_on_gpu", "Verdict"), ("deep_kernel", "standard_error/")])
def test_the_examples_run(script, last, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--observations", "40", "--steps", "3"])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert last in capsys.readouterr().out.partition("from a maximum")[2]
