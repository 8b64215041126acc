"""These also pass with ArviZ 0.23."""

import dataclasses
import functools
import sys

import arviz
import numpy as np
import pytest
import torch

import torchbvm as bvm
from tests.interop import kept
from tests.interop.kept import LENGTHSCALE, NOISE
from tests.zoo import ZOO

METHODS = {"importance": bvm.Importance(400), "grid": bvm.Grid(1e-2), "chains": bvm.BatchedHMC(100, 4)}


@functools.cache
def computed(method):
    return bvm.posterior(kept.problem(), METHODS[method], progress=False)


def flat(data):
    """(chains, draws, p)"""
    return np.concatenate([each.values.reshape(*each.shape[:2], -1) for each in data["posterior"].values()], -1)


@pytest.mark.parametrize("method", METHODS)
def test_arviz_finds_the_posteriors_mean_in_natural_units(method):
    result = computed(method)
    noise, lengthscale = result.points.points.cpu().T
    expected = torch.stack([noise.square(), lengthscale.exp()]) @ result.points.weights[0].cpu()
    summary = arviz.summary(result.to_arviz(), kind="stats", round_to=6)
    assert list(summary.index) == [f"{NOISE}[0]", f"{LENGTHSCALE}[0, 0]"]
    np.testing.assert_allclose(summary["mean"], expected, rtol=0.1)


def test_chains_stay_whole_and_in_order():
    result = computed("chains")
    data = result.to_arviz(natural=False)
    assert flat(data).shape == (4, 100, 2)
    # The sampler computed these from its own chains. R-hat and ESS change if draws are mixed or reordered.
    assert max(map(np.max, arviz.rhat(data).values())) == pytest.approx(result.checks["r_hat"], rel=1e-6)
    assert min(map(np.min, arviz.ess(data).values())) == pytest.approx(result.checks["bulk_ess"], rel=1e-6)


def test_chains_that_have_lost_draws_are_no_chains():
    result = computed("chains")
    density = result.points.log_density.clone()
    density[:4] = -torch.inf
    assert result.on(result.problem, result.points).chains == 4
    fewer = dataclasses.replace(result.points, log_density=density).without_empty_points()
    assert len(flat(result.on(result.problem, fewer).to_arviz())) == 1


@pytest.mark.parametrize("worth", [40.0, None])
def test_resampled_points_claim_no_more_than_they_are_worth(worth):
    result = computed("importance")
    if worth:
        result = dataclasses.replace(result, ess=torch.full_like(result.ess, worth))
    sizes = [max(map(np.max, arviz.ess(result.to_arviz(seed=seed)).values())) for seed in range(10)]
    assert 0.1 * float(result.ess.min()) < min(sizes) <= max(sizes) <= float(result.ess.min())


def test_tensors_keep_their_shapes_and_fixed_elements_even_from_a_file(tmp_path):
    model = ZOO["botorch_two_outputs"]()
    problem = bvm.Problem(model, fixed=["likelihood", "mean_module", "covar_module.lengthscale[0,1]"])
    result = bvm.posterior(problem, bvm.Importance(100), progress=False)
    bvm.save(result, tmp_path / "file")
    data, loaded = result.to_arviz(), bvm.load(tmp_path / "file").to_arviz()
    assert list(data["posterior"].data_vars) == ["covar_module.lengthscale"]
    draws = data["posterior"]["covar_module.lengthscale"].values[0]
    assert draws.shape[1:] == model.covar_module.lengthscale.shape == (2, 1, 2)
    np.testing.assert_allclose(draws[:, 0, 0, 1], 0.5)
    np.testing.assert_allclose(np.log(draws[:, 1, 0]), result.sample(len(draws))[:, 1:].cpu())
    np.testing.assert_allclose(flat(loaded), flat(data))


def test_a_failed_posterior_warns():
    with pytest.warns(UserWarning, match="not reliable"):
        data = dataclasses.replace(computed("grid"), converged=False).to_arviz()
    assert not data["posterior"].attrs["converged"]


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(bvm.Error, match=r'pip install "\.\[arviz\]"'):
        computed("grid").to_arviz()
