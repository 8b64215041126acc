"""What is drawn, read back from the axes."""

import functools
import math
import sys
from dataclasses import replace

import matplotlib.figure
import numpy as np
import pytest
import torch
from matplotlib.path import Path

import torchbvm as bvm
from scripts.paper_model import paper_problem
from tests.model.oracles import built
from tests.studies.test_simulate import first, usual


@pytest.fixture
def ax():
    return matplotlib.figure.Figure().subplots()


@functools.cache
def report(dimension):
    return bvm.diagnose(first(paper_problem("log", dimension), 60), progress=False)


def test_both_curves_are_densities_with_the_right_means(ax):
    result = report(1)
    assert bvm.plots.marginal(result, ax=ax) is ax
    for line, mean in zip(ax.lines, (result.posterior.mean, result.mle.theta), strict=True):
        x, y = line.get_xydata().T
        assert np.trapezoid(y, x) == pytest.approx(1, abs=0.005)
        assert np.trapezoid(x * y, x) == pytest.approx(mean.item(), abs=0.01)
    assert ax.get_xlabel() == "log kernel.lengthscale"


def test_a_histogram_is_weighted(ax):
    posterior = report(2).posterior
    bars = bvm.plots.marginal(posterior, "kernel.lengthscale[1]", ax).patches
    mean = sum(bar.get_center()[0] * bar.get_width() * bar.get_height() for bar in bars)
    assert mean == pytest.approx(posterior.mean[1].item(), abs=0.1 * bars[0].get_width())


def test_the_contours_and_ellipses_hold_their_mass(ax):
    result = report(2)
    bvm.plots.joint(result, (1, 0), ax)
    draws = result.posterior.sample(4000).flip(-1).numpy()
    inner = ax.collections[0].get_paths()[1]
    assert inner.contains_points(draws).mean() == pytest.approx(0.5, abs=0.05)
    x, y = ax.lines[0].get_xydata()[:200].T
    area = math.pi * -2 * math.log(0.05) * result.information.covariance.det().sqrt().item()
    assert abs(np.trapezoid(y, x)) == pytest.approx(area, rel=1e-3)
    assert Path(np.column_stack([x, y])).contains_point(result.mle.theta.flip(0).tolist())


def test_more_parameters_are_shown_by_draws(ax):
    posterior = bvm.posterior(built("rbf_iso")[2], progress=False)
    drawn = torch.tensor(bvm.plots.joint(posterior, (0, -1), ax).lines[0].get_xydata())
    errors = posterior.covariance.diagonal().sqrt()[[0, -1]] / math.sqrt(len(drawn))
    assert ((drawn.mean(0) - posterior.mean[[0, -1]]).abs() < 4.5 * errors).all()


def test_a_trend_shows_averages_and_intervals_and_its_label_as_text(ax):
    study = usual()
    bvm.plots.trend(study, "wald_mass", label=r"$\broken{$", ax=ax).figure.draw_without_rendering()
    assert ax.lines[0].get_xydata().T.tolist() == [[8, 30], study.average("wald_mass")[:, 0].tolist()]
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(study.interval("wald_mass").flatten().tolist())


def test_bad_input(ax, monkeypatch):
    with pytest.raises(bvm.ArgumentError, match=r"Give one of kernel\.lengthscale"):
        bvm.plots.marginal(report(1), "noise", ax)
    with pytest.raises(bvm.ArgumentError, match="two different"):
        bvm.plots.joint(report(2), (0, 0), ax)
    with pytest.raises(bvm.ArgumentError, match="result of simulate"):
        bvm.plots.trend(report(1), "hellinger", ax=ax)
    with pytest.raises(bvm.ArgumentError, match="not reliable"):
        bvm.plots.marginal(replace(report(1).posterior, converged=False), ax=ax)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(bvm.Error, match=r"pip install \"\.\[plots\]\""):
        bvm.plots.marginal(report(1))
