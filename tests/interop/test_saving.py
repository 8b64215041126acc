"""Results come back from files as they were, and only for the model that they came from."""

import dataclasses
import functools
import hashlib
import json
import os
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from gpytorch import kernels, priors
from torch import distributions

import torchbvm as bvm
from tests.interop import kept
from tests.interop.kept import LENGTHSCALE, NOISE, OUTPUTSCALE
from tests.model.oracles import fingerprint, moved
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.zoo import F64, ZOO, reference_loglik
from torchbvm.interop.stored_priors import _FAMILIES

KINDS = [*kept.RESULTS, "posterior"]
X = torch.tensor([[0.25], [1.1]], dtype=F64)


@functools.cache
def computed(kind):
    return computed("report").posterior if kind == "posterior" else kept.RESULTS[kind]()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.safetensors"


@pytest.fixture
def saved(path):
    bvm.save(computed("posterior"), path)
    return path


def save_for(problem, path):
    """A posterior's numbers have no part in recognising its problem."""
    bvm.save(dataclasses.replace(computed("posterior"), problem=problem), path)


def assert_same(loaded, original):
    if isinstance(original, bvm.Problem):
        assert (loaded.names, loaded.coordinates.labels) == (original.names, original.coordinates.labels)
        return
    assert type(loaded) is type(original)
    if isinstance(original, torch.Tensor | float):
        torch.testing.assert_close(loaded, original, rtol=0, atol=0, equal_nan=True, check_device=False)
    elif dataclasses.is_dataclass(original):
        for name in {field.name for field in dataclasses.fields(original)} - {"experiment"}:
            assert_same(getattr(loaded, name), getattr(original, name))
    elif isinstance(original, dict):
        assert_same(tuple(loaded.items()), tuple(original.items()))
    elif isinstance(original, tuple):
        for pair in zip(loaded, original, strict=True):
            assert_same(*pair)
    else:
        assert np.array_equal(loaded, original)


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_number_comes_back(kind, with_model, path):
    original = computed(kind)
    bvm.save(original, path)
    for _ in range(2):  # a loaded result can be saved again
        loaded = bvm.load(path, kept.model() if with_model else None)
        assert_same(loaded, original)
        assert kind == "posterior" or str(loaded) == str(original)
        bvm.save(loaded, path)
    bvm.load(path, kept.model())


def test_a_report_is_usable_without_its_model(path):
    report = computed("report")
    bvm.save(report, path)
    loaded = pickle.loads(pickle.dumps(bvm.load(path)))
    assert loaded.to_dict() == report.to_dict()
    for use in (lambda r: r.quantile([0.1, 0.9]), lambda r: r.problem.to_natural(r.sample(5))):
        torch.testing.assert_close(use(loaded.posterior), use(report.posterior).cpu())
    assert not hasattr(loaded.problem, "_repr_html_")
    assert "without its model" in repr(loaded.problem)
    from matplotlib.figure import Figure

    assert "lengthscale" in bvm.plots.marginal(loaded, LENGTHSCALE, ax=Figure().subplots()).get_xlabel()


@pytest.mark.parametrize(
    "use",
    [
        lambda report: bvm.predict(report.posterior, X),
        lambda report: bvm.diagnose(report.posterior),
        lambda report: bvm.bootstrap(report.posterior),
        lambda report: bvm.mle(report.problem),
        lambda report: bvm.advise(report),
        lambda report: report.mle.to_model(),
        lambda report: report.problem.log_likelihood(report.mle.theta),
        lambda report: bvm.quadrature.integrate(report.posterior, bvm.quadrature.Uniform([0], [1])),
        lambda report: bvm.load(kept.FILES / "report-1.safetensors", report.problem),
    ],
)
def test_what_needs_the_model_says_so(use, path):
    bvm.save(computed("report"), path)
    with pytest.raises(bvm.ModelError, match=r"load\(path, model\)"):
        use(bvm.load(path))


def test_a_loaded_posterior_predicts_whatever_the_models_values_and_mode(saved, device):
    model = kept.model().eval()
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise = 30.0, 5.0
    before, expected = fingerprint(model), bvm.predict(computed("posterior"), X)
    for given in (model, kept.problem(model)):
        loaded = bvm.load(saved, given)
        found = bvm.predict(loaded, X)
        torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))
        assert loaded.mean.device == device
    assert fingerprint(model) == before
    assert bvm.load(saved, kept.problem(device="cpu")).mean.device.type == "cpu"


@pytest.mark.parametrize(
    ("name", "likelihood"),
    [
        ("rbf_float32", "ml"),
        ("matern32_linear_mean", "reml"),
        ("nan_targets", "ml"),
        ("multitask_kronecker", "ml"),
        ("closure_priors", "ml"),
        ("botorch_warp_log", "ml"),
        ("botorch_two_outputs", "ml"),
    ],
)
def test_the_problem_is_rebuilt_as_it_was(name, likelihood, path):
    model = ZOO[name]()
    problem = bvm.Problem(model, likelihood=likelihood)
    save_for(problem, path)
    rebuilt = bvm.load(path, problem.model_at(moved(problem)[0]).train(not model.training)).problem
    torch.testing.assert_close(rebuilt.priors.search_box, problem.priors.search_box, rtol=1e-5, atol=0)
    expected = float(problem.log_likelihood(problem.theta)) if likelihood == "reml" else reference_loglik(model)
    assert float(rebuilt.log_likelihood(rebuilt.theta)) == pytest.approx(expected, rel=1e-6)


def changed(change):
    model = kept.model()
    with torch.no_grad():
        change(model)
    return model


OTHERS = {
    "kernel": lambda: kept.model(kernels.MaternKernel),
    "its targets": lambda: changed(lambda m: m.train_targets[3].add_(1e-3)),
    "its training inputs": lambda: changed(lambda m: m.train_inputs[0].add_(1.0)),  # the likelihood is the same
    "inputs and targets": lambda: changed(
        lambda m: m.set_train_data(m.train_inputs[0][1:], m.train_targets[1:], strict=False)
    ),
    f"fixed {OUTPUTSCALE}": lambda: changed(lambda m: m.covar_module.raw_outputscale.add_(1e-3)),
    r"free parameters \(covar_module.base_kernel.alpha": lambda: kept.model(kernels.RQKernel),
    "options in the file": lambda: kept.model(kernels.LinearKernel),
    "its priors": lambda: kept.problem(prior=kept.problem().options.prior | {NOISE: distributions.Gamma(2.0, 21.0)}),
    "its ranges": lambda: kept.problem(prior=kept.problem().options.prior | {LENGTHSCALE: bvm.Box(0.05, 2.0)}),
    "its coordinates": lambda: kept.problem(coordinates="natural"),
    "its likelihood": lambda: kept.problem(likelihood="reml"),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_another_model_is_refused_by_name(difference, saved):
    with pytest.raises(bvm.ModelError, match=difference):
        bvm.load(saved, OTHERS[difference]())


def test_another_registered_prior_is_refused(path):
    def with_rate(rate):
        return kept.model(lambda: kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(3.0, rate)))

    save_for(bvm.Problem(with_rate(6.0)), path)
    with pytest.raises(bvm.ModelError, match="its priors"):
        bvm.load(path, with_rate(5.0))


def test_other_units_are_refused_though_the_standardised_targets_are_the_same(path):
    from botorch.models import SingleTaskGP

    (x,), y = kept.model().train_inputs, kept.model().train_targets[:, None]
    save_for(bvm.Problem(SingleTaskGP(x, y)), path)
    bvm.load(path, SingleTaskGP(x, y * (1 + 1e-8)))
    for other in (2 * y, y + 1):
        with pytest.raises(bvm.ModelError, match=r"differs in its outcome transform\."):
            bvm.load(path, SingleTaskGP(x, other))


def test_common_priors_are_stored_as_data(path):
    given = [
        getattr(distributions, family)(*(0.5, 1.5, 2.5)[: len(arguments)]) for family, arguments in _FAMILIES.items()
    ]
    given += [priors.GammaPrior(3.0, 6.0), priors.LogNormalPrior(0.0, 2.0), bvm.Box(torch.tensor([0.1]), np.float32(2))]
    for prior in given:
        problem = kept.problem(prior={NOISE: prior})
        save_for(problem, path)
        rebuilt = bvm.load(path, kept.model()).problem
        torch.testing.assert_close(rebuilt.log_prior(problem.theta), problem.log_prior(problem.theta))


def test_a_prior_that_is_code_needs_its_problem(path):
    class Steeper(distributions.Exponential):
        def log_prob(self, value):
            return 2 * super().log_prob(value)

    problem = kept.problem(prior={NOISE: Steeper(3.0)})
    save_for(problem, path)
    with pytest.raises(bvm.ArgumentError, match=rf"prior on {NOISE}.*Problem\(model, prior="):
        bvm.load(path, kept.model())
    assert bvm.load(path, problem).problem is problem


def test_a_study_makes_its_replicates_again_from_the_values_that_it_had(path):
    study = computed("simulation")
    bvm.save(study, path)
    model = changed(lambda m: m.likelihood.raw_noise.add_(2.0))
    again, original = (each.replicate(8, 1).live.model for each in (bvm.load(path, model), study))
    torch.testing.assert_close(again.train_targets, original.train_targets)
    with pytest.raises(bvm.ModelError, match="without its model"):
        bvm.load(path).replicate(8, 1)

    under_truth = dataclasses.replace(study, experiment=dataclasses.replace(study.experiment, truth=model))
    bvm.save(under_truth, path)
    assert str(bvm.load(path)) == str(under_truth) != str(study)
    with pytest.raises(bvm.ArgumentError, match="neither a truth"):
        bvm.load(path, model).replicate(8, 1)


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
def test_the_surroundings_change_nothing(surroundings, path):
    report, model = computed("report"), kept.model()
    with SURROUNDINGS[surroundings]():
        before = global_state()
        bvm.save(report, path)
        texts = [str(bvm.load(path, given)) for given in (None, model)]
        assert global_state() == before
    assert texts == [str(report)] * 2


@pytest.mark.parametrize("with_model", [False, True])
def test_files_from_the_first_release_still_open(with_model):
    report, refits, study = (
        bvm.load(kept.FILES / f"{kind}-1.safetensors", kept.model() if with_model else None) for kind in kept.RESULTS
    )
    torch.testing.assert_close(report.mle.natural.cpu(), computed("report").mle.natural.cpu(), rtol=1e-4, atol=0)
    assert report.to_dict()["observations"] == 16
    assert "4 refits" in str(refits)
    assert "2 data sets" in str(study)
    assert "Gamma(2, 20)" in str(report)


def rewrite(path, key, old, new):
    """As a later release might, following only the manual."""
    with safetensors.safe_open(path, "np") as file:
        texts, arrays = file.metadata(), {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
    del texts["sha256"]
    assert old in texts[key]
    texts[key] = texts[key].replace(old, new)
    digest = hashlib.sha256(json.dumps(texts, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode() + array.tobytes())
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    safetensors.torch.save_file(tensors, path, texts | {"sha256": digest.hexdigest()})


@pytest.mark.parametrize(
    ("key", "old", "new", "named"),
    [
        ("version", "1", "2", "version 2"),
        ("result", '"attempt"', '"novelty"', "novelty"),
        ("result", '"adjusted"', '"tilt"', "posterior.tilt"),
    ],
)
def test_a_later_format_asks_for_an_upgrade(key, old, new, named, saved):
    rewrite(saved, key, old, new)
    with pytest.raises(bvm.FileError, match=f"{named}.*Upgrade"):
        bvm.load(saved)


def test_a_field_that_a_file_lacks_takes_its_default(saved):
    rewrite(saved, "result", ', "adjusted": false', "")
    assert bvm.load(saved).adjusted is False


def test_every_cut_and_every_flipped_bit_is_noticed(saved):
    whole = saved.read_bytes()
    places = [*range(0, len(whole), len(whole) // 150), len(whole) - 1]
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places]
    for content in [*flipped, *(whole[:i] for i in places)]:
        saved.write_bytes(content)
        with pytest.raises(bvm.FileError, match=r"damaged|did not write it"):
            bvm.load(saved)


def test_foreign_files_are_refused(path):
    with pytest.raises(bvm.FileError, match="no file"):
        bvm.load(path)
    torch.save(kept.model().state_dict(), path)
    with pytest.raises(bvm.FileError, match=r"not from torchbvm\.save"):
        bvm.load(path)
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(bvm.FileError, match="did not write it"):
        bvm.load(path)


def test_a_failed_save_loses_nothing(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    with pytest.raises(bvm.ArgumentError, match=r"save\(result, path\)"):
        bvm.save(saved, computed("report"))
    with pytest.raises(bvm.FileError, match="Cannot write"):
        bvm.save(computed("report"), saved / "below a file")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(bvm.FileError, match="No space"):
        bvm.save(computed("report"), saved)
    assert (list(saved.parent.iterdir()), saved.read_bytes()) == ([saved], before)
