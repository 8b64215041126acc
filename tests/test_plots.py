"""What is drawn, read back from the axes and compared with closed forms."""

import functools
import math
import sys
from dataclasses import replace

import matplotlib.figure
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from gpytorch import kernels, means, priors
from matplotlib.path import Path
from torch.distributions import MultivariateNormal

import torchbvm as bvm
from scripts.paper_model import paper_problem
from tests.diagnostics.cases import diagnosed, unknown_mean, unknown_noise, with_variance
from tests.inference.published import drawn, known_noise, normals
from tests.studies.test_simulate import first, usual
from tests.zoo import F64, PlainGP, scaled
from torchbvm.numerics.weighted import WeightedPoints, jackknife_rows
from torchbvm.plots.labels import short_names

NOISE = 0.25  # exact in float32


def new_figure(**options):
    return matplotlib.figure.Figure(**options)


@pytest.fixture
def ax():
    return new_figure().subplots()


def line(ax, label):
    (found,) = (each for each in ax.lines if label in each.get_label())
    return found.get_xydata().T


def remarks(ax):
    return " ".join(text.get_text() for text in ax.texts)


@functools.cache
def report(dimension):
    return diagnosed(first(paper_problem("log", dimension), 60))


def regression(columns):
    """Only a linear mean is unknown, so the posterior is exactly normal. Also its inputs, mean and covariance."""
    x, y = normals(40, columns) + 0.7, normals(40, seed=1)
    model = PlainGP(x, y, scaled(kernels.RBFKernel()), means.LinearMean(columns, bias=False), known_noise(y, NOISE))
    model.double().covar_module.outputscale = 1e-12
    design = x.numpy()
    inverse = np.linalg.inv(design.T @ design)
    return bvm.Problem(model, fixed=["covar_module"]), design, inverse @ design.T @ y.numpy(), NOISE * inverse


@functools.cache
def regression_report(columns):
    return diagnosed(regression(columns)[0])


@functools.cache
def chained_report():
    return diagnosed(unknown_mean(), bvm.BatchedHMC(draws=32, chains=3))


def with_parameter_named(name, model_name="Shifted"):
    def forward(self, x):
        law = PlainGP.forward(self, x)
        return type(law)(law.mean + getattr(self, name), law.lazy_covariance_matrix)

    x, y = drawn(20, 0.1)
    kind = type(model_name, (PlainGP,), {"forward": forward})
    model = kind(x, y, kernels.RBFKernel(), means.ZeroMean(), known_noise(y, NOISE)).double()
    model.register_parameter(name, torch.nn.Parameter(torch.full((), 9.0, dtype=F64)))
    model.register_prior("tight", priors.NormalPrior(9.0, 0.1), name)  # so that findings name it
    return bvm.Problem(model, fixed=["covar_module"])


def with_draws(values):
    """A posterior of two parameters whose points are these (N, 2)."""
    posterior, values = report(2).posterior, torch.tensor(values)[None]
    zeros, rows = torch.zeros_like(values[..., 0]), jackknife_rows(torch.arange(values.shape[1]) % 32, 32)
    return posterior.on(posterior.problem, WeightedPoints.jackknifed(values, zeros, zeros, rows)[0])


def distances(curve, centre, covariance):
    """Squared, in standard deviations."""
    offsets = curve.T[np.isfinite(curve[0])] - centre
    return (offsets @ np.linalg.inv(covariance) * offsets).sum(1)


def test_both_curves_are_densities_with_the_right_means(ax):
    result = report(1)
    assert bvm.plots.marginal(result, ax=ax) is ax
    for label, mean in (("posterior", result.posterior.mean), ("normal", result.mle.theta)):
        x, y = line(ax, label)
        assert np.trapezoid(y, x) == pytest.approx(1, abs=0.005)
        assert np.trapezoid(x * y, x) == pytest.approx(mean.item(), abs=0.01)
    assert ax.get_xlabel() == "log lengthscale"


def test_weighted_points_give_each_marginal_of_a_normal_posterior():
    *_, mean, covariance = regression(3)
    panels = bvm.plots.marginals(regression_report(3), ax=new_figure())
    for panel, centre, variance in zip(panels, mean, covariance.diagonal(), strict=True):
        law = scipy.stats.norm(centre, math.sqrt(variance))
        for label, tolerance in (("posterior", 0.08), ("normal", 1e-5)):
            x, y = line(panel, label)
            assert y == pytest.approx(law.pdf(x), abs=tolerance * law.pdf(centre))


@pytest.mark.parametrize(
    ("law", "peaks"),
    [
        (scipy.stats.Normal(), 1),
        (scipy.stats.make_distribution(scipy.stats.gamma)(a=1), 0),  # highest at a wall
        (scipy.stats.Mixture([scipy.stats.Normal(), scipy.stats.Normal(mu=9)], weights=[0.7, 0.3]), 2),
        (scipy.stats.Mixture([scipy.stats.Normal(), scipy.stats.Uniform(a=0, b=9)], weights=[0.9, 0.1]), 1),
    ],
    ids=["normal", "wall", "two modes", "flat tail"],
)
def test_a_thousand_draws_give_a_smooth_and_faithful_curve(law, peaks, ax):
    bvm.plots.marginal(with_draws(law.sample((1000, 2), rng=np.random.default_rng(0))), ax=ax)
    x, y = line(ax, "posterior")
    assert y == pytest.approx(law.pdf(x), abs=0.2 * y.max())
    assert ((y[1:-1] > np.maximum(y[:-2], y[2:])) & (y[1:-1] > 0.1 * y.max())).sum() == peaks


def test_a_far_tail_is_cut_and_counted(ax):
    values = np.random.default_rng(0).normal(size=(1000, 2))
    values[:40, 0] = np.geomspace(100, 1e6, 40)
    bvm.plots.marginal(with_draws(values), ax=ax)
    assert ax.get_xlim()[1] < 12
    assert remarks(ax) == "4.0% further out →"
    assert np.trapezoid(*line(ax, "posterior")[::-1]) == pytest.approx(0.96, abs=0.01)


def test_an_estimate_on_a_boundary_has_no_normal_curve(ax):
    bvm.plots.marginal(diagnosed(unknown_noise(with_variance(30, 0.5))), ax=ax)
    assert [each.get_label() for each in ax.lines] == ["posterior", "estimate"]
    assert line(ax, "estimate")[0] == pytest.approx(math.log(1e-4))
    assert remarks(ax) == "estimate on a boundary"


def test_the_contours_and_ellipses_hold_their_mass(ax):
    result = report(2)
    bvm.plots.joint(result, (1, 0), ax)
    draws = result.posterior.sample(4000).flip(-1).numpy()
    inner = ax.collections[0].get_paths()[1]
    assert inner.contains_points(draws).mean() == pytest.approx(0.5, abs=0.05)
    x, y = line(ax, "normal")[:, :200]
    area = math.pi * -2 * math.log(0.05) * result.information.covariance.det().sqrt().item()
    assert abs(np.trapezoid(y, x)) == pytest.approx(area, rel=1e-3)
    assert Path(np.column_stack([x, y])).contains_point(result.mle.theta.flip(0).tolist())


def test_a_flat_posterior_has_draws_for_want_of_contours(ax):
    bvm.plots.joint(with_draws(np.random.default_rng(0).uniform(size=(1000, 2))), ax=ax)
    assert line(ax, "posterior").mean(1) == pytest.approx([0.5, 0.5], abs=0.04)


def test_a_corner_has_the_ellipses_of_least_squares_and_of_its_sandwich():
    _, design, mean, covariance = regression(3)
    variances = np.geomspace(0.1, 3, len(design))
    truth = MultivariateNormal(torch.zeros(len(design), dtype=F64), torch.tensor(variances).diag())
    sandwich = covariance @ (design.T * variances) @ design @ covariance / NOISE**2
    panels = bvm.plots.corner(diagnosed(regression_report(3).posterior, truth=truth), ax=new_figure())
    assert [[panel.get_visible() for panel in row] for row in panels] == np.tri(3).tolist()
    for pair in ([0, 1], [0, 2], [1, 2]):
        panel, block = panels[pair[1], pair[0]], np.ix_(pair, pair)
        for label, matrix in (("D0⁻²", covariance), ("sandwich", sandwich)):
            assert distances(line(panel, label), mean[pair], matrix[block]) == pytest.approx(5.9915, rel=1e-3)
        inside = distances(line(panel, "posterior"), mean[pair], covariance[block]) < 5.9915
        assert inside.mean() == pytest.approx(0.95, abs=0.02)
        assert panel.get_xlim() == panels[pair[0], pair[0]].get_xlim()
    assert [panels[2, 0].get_xlabel(), panels[2, 0].get_ylabel()] == ["weights[0]", "weights[2]"]


def test_without_a_truth_there_is_no_sandwich_and_one_parameter_is_one_panel():
    ((panel,),) = bvm.plots.corner(report(1), ax=new_figure())
    assert [each.get_label() for each in panel.lines] == ["posterior", "normal with D0⁻²"]


def test_a_large_corner_shows_the_worst_parameters_and_says_so():
    result, figure = regression_report(8), new_figure()
    masses = torch.tensor([0.95, 0.5, math.nan, 0.6, 0.7, 0.8, 0.9, 0.4], dtype=F64)
    panels = bvm.plots.corner(replace(result, wald=replace(result.wald, mass=masses)), ax=figure)
    assert [panel.get_xlabel() for panel in panels[-1]] == [f"weights[{index}]" for index in (1, 3, 4, 5, 6, 7)]
    assert figure.get_suptitle() == "The 6 of 8 parameters with the least mass in Wald"
    own = new_figure().subplots(1, 2)
    assert list(bvm.plots.marginals(result.posterior, [-1, "mean_module.weights[2]"], own)) == list(own)
    assert [panel.get_xlabel() for panel in own] == ["weights[7]", "weights[2]"]


def test_names_keep_what_tells_them_apart():
    names = ["likelihood.noise", "k.kernels.0.base.lengthscale[1]", "k.kernels.1.base.lengthscale", "k.kernels.1.scale"]
    assert short_names(names) == ["noise", "kernels.0.lengthscale[1]", "kernels.1.lengthscale", "scale"]
    assert short_names(["k.0.k.0.scale", "k.0.k.1.scale"]) == ["k.0.scale", "k.1.scale"]


def test_a_long_name_with_dollars_is_drawn_as_text_within_a_small_figure():
    result = diagnosed(with_parameter_named(r"$\broken{$ <b> " + "very_long_" * 12))
    figure = new_figure(figsize=(2.5, 2.5), layout="constrained")
    ax = bvm.plots.marginal(result, ax=figure.subplots())
    figure.draw_without_rendering()
    box = ax.xaxis.label.get_window_extent()
    assert ax.get_xlabel().startswith(r"$\broken{$ <b>")
    assert 0 <= box.x0 < box.x1 <= figure.bbox.width


def test_a_variance_has_the_profile_and_the_parabola_of_the_closed_form():
    n, variance = 30, 4.0
    result = bvm.profile(unknown_noise(with_variance(n, variance), "natural"), 0.9)
    (panel,) = bvm.plots.profile(result, ax=new_figure())
    x, y = line(panel, "profile")
    ratio = variance / (1 + x)
    assert y == pytest.approx(n / 2 * (np.log(ratio) - ratio + 1), abs=1e-5)
    assert max(y[0], y[-1]) < -1.5
    x, y = line(panel, "quadratic")
    assert y == pytest.approx(-n / 4 * ((1 + x) / variance - 1) ** 2, abs=1e-4)
    assert line(panel, "90% cutoff")[1] == pytest.approx(-scipy.stats.chi2.ppf(0.9, 1) / 2)


def test_a_profile_maximises_the_others_out_and_meets_the_cutoff_at_its_ends():
    x, y = drawn(25, 0.1, noise=0.05)
    result = bvm.profile(PlainGP(x, y, scaled(kernels.RBFKernel()), means.ZeroMean()).double())
    theta, height, _ = (part[0].numpy() for part in result.curves([2]))
    squares, targets = (x[:, None] - x).square().numpy(), y.numpy()

    def loss(log_variances, log_lengthscale):
        noise, scale = np.exp(log_variances)
        covariance = scale * np.exp(-0.5 * squares / np.exp(2 * log_lengthscale)) + noise * np.eye(len(targets))
        return -scipy.stats.multivariate_normal.logpdf(targets, cov=covariance)

    best = [-scipy.optimize.minimize(loss, [-2, 0], (each,), bounds=[(-9, 5)] * 2).fun for each in theta[::4]]
    assert height[::4] + result.mle.log_likelihood.item() == pytest.approx(best, abs=5e-3)
    assert np.interp(result.interval[:, 2].log().numpy(), theta, height) == pytest.approx(-1.92, abs=5e-3)


def test_an_open_profile_runs_to_the_edge_and_says_so():
    (panel,) = bvm.plots.profile(bvm.profile(unknown_noise(with_variance(30, 1.2))), ax=new_figure())
    x, y = line(panel, "profile")
    assert (x[0], y[0]) == pytest.approx((math.log(1e-4), 15 * (math.log(1.2) - 0.2)), abs=1e-3)
    assert remarks(panel) == "not bounded by the data"


def test_traces_follow_each_chain_even_if_it_failed():
    stuck = np.random.default_rng(0).normal(size=(3, 40, 2)) + np.arange(3)[:, None, None]
    failed = replace(with_draws(stuck.reshape(-1, 2)), chains=3, converged=False, checks={"r_hat": 1.4})
    panels = bvm.plots.traces(failed, ax=(figure := new_figure()))
    assert np.array([[each.get_ydata() for each in panel.lines] for panel in panels]) == pytest.approx(
        stuck.transpose(2, 0, 1)
    )
    assert "failed its checks, with R-hat up to 1.400" in figure.get_suptitle()
    (panel,) = bvm.plots.traces(chained_report(), ax=new_figure())
    assert [len(each.get_ydata()) for each in panel.lines] == [32] * 3


def band(ax, label):
    """(3, m): the inputs in order, and the band's lower and upper edges."""
    (found,) = (each for each in ax.collections if label in each.get_label())
    x, y = found.get_paths()[0].vertices.T
    return np.array([(each, y[x == each].min(), y[x == each].max()) for each in np.unique(x)]).T


def test_only_the_fully_bayesian_band_has_the_variance_of_least_squares(ax):
    _, _, mean, covariance = regression(3)
    x = np.column_stack([np.ones(5), [2.0, -3.0, 0.0, 9.0, 1.0], np.zeros(5)])
    assert bvm.plots.bands(regression_report(3), torch.tensor(x), torch.tensor(NOISE), 0.9, ax=ax) is ax
    x = x[x[:, 1].argsort()]
    spread = 1.6449 * np.sqrt(NOISE + (x @ covariance * x).sum(1))
    along, *edges = band(ax, "fully Bayesian, 90%")
    assert along == pytest.approx(x[:, 1])
    assert (np.array(edges) - x @ mean) / spread == pytest.approx(np.outer([-1, 1], np.ones(5)), abs=0.08)
    assert band(ax, "plug-in")[1:] == pytest.approx(x @ mean + 1.6449 * NOISE**0.5 * np.array([[-1], [1]]), abs=1e-3)
    assert ax.get_xlabel() == "x[1]"
    assert "data" not in [each.get_label() for each in ax.lines]  # none lie on this line


def test_bands_show_one_output_with_its_data_in_the_users_units(ax):
    from botorch.models import SingleTaskGP

    x, y = drawn(12, 0.2)
    y = torch.stack([y, 100 - 20 * y], 1)
    model = SingleTaskGP(x[:, None], y, torch.tensor([1e-3, 0.4], dtype=F64).expand(12, 2))
    model.covar_module.lengthscale = 0.02  # so that the curve passes through the data
    posterior = bvm.posterior(bvm.Problem(model, fixed=["covar_module"]), progress=False)
    bvm.plots.bands(posterior, x[:8], output=1, ax=ax)
    assert line(ax, "data") == pytest.approx(np.stack([x[:8].numpy(), y[:8, 1].numpy()]))
    for label in ("plug-in mean", "fully Bayesian mean"):
        assert line(ax, label)[1] == pytest.approx(y[:8, 1].numpy(), abs=0.2)
    assert np.diff(band(ax, "plug-in")[1:], axis=0) == pytest.approx(2 * 1.96 * 0.4**0.5, rel=0.01)
    with pytest.raises(bvm.ArgumentError, match="from 0 to 1"):
        bvm.plots.bands(posterior, x, output=2, ax=ax)


def test_an_integral_has_the_density_of_its_closed_form(ax):
    """One value of a function with the kernel exp(-d² / 2), under a standard normal measure."""
    x, y = torch.zeros(1, dtype=F64), torch.full((1,), 2.0, dtype=F64)
    model = PlainGP(x, y, kernels.RBFKernel(), means.ZeroMean(), known_noise(y, NOISE)).double()
    model.covar_module.lengthscale = 1.0
    result = bvm.quadrature.integrate(model, bvm.quadrature.Gaussian([0.0], [[1.0]]))
    law = scipy.stats.norm(2 * 0.5**0.5 / (1 + NOISE), math.sqrt(3**-0.5 - 0.5 / (1 + NOISE)))
    assert bvm.plots.integral(result, 0.8, truth=1.5, ax=ax) is ax
    values, density = line(ax, "density")
    assert density == pytest.approx(law.pdf(values), abs=1e-4)
    shaded = ax.collections[0].get_paths()[0].vertices[:, 0]
    assert (shaded.min(), shaded.max()) == pytest.approx(law.interval(0.8))
    assert line(ax, "exact")[0] == pytest.approx(1.5)

    def with_variance_of(variance):
        return replace(result, components=result.components._replace(squared_scales=torch.full_like(y, variance)))

    assert "narrower than rounding" in remarks(bvm.plots.integral(with_variance_of(1e-40), ax=ax))
    with pytest.raises(bvm.ArgumentError, match="more nodes"):
        bvm.plots.integral(with_variance_of(math.inf), ax=ax)
    with pytest.raises(bvm.ArgumentError, match="one number"):
        bvm.plots.integral(result, truth=[1, 2], ax=ax)


def test_a_trend_shows_averages_and_intervals_and_its_label_as_text(ax):
    study = usual()
    bvm.plots.trend(study, "wald_mass", label=r"$\broken{$", ax=ax).figure.draw_without_rendering()
    assert ax.lines[0].get_xydata().T.tolist() == [[8, 30], study.average("wald_mass")[:, 0].tolist()]
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(study.interval("wald_mass").flatten().tolist())


def test_the_default_device_changes_nothing():
    result, chained = report(2), chained_report()
    profile = bvm.profile(result.problem)
    integral = bvm.quadrature.integrate(result.mle.to_model(), bvm.quadrature.Uniform([0, 0], [1, 1]))

    def curves():
        panels = [*bvm.plots.corner(result, ax=new_figure()).flat, *bvm.plots.profile(profile, 0, new_figure())]
        panels += [*bvm.plots.traces(chained, ax=new_figure()), bvm.plots.integral(integral, ax=new_figure().gca())]
        panels.append(bvm.plots.bands(result, [[0.1, 0.2], [0.5, 0.9]], ax=new_figure().gca()))
        return np.concatenate([each.get_xydata() for panel in panels for each in panel.lines])

    with torch.device("meta"):
        elsewhere = curves()
    np.testing.assert_allclose(elsewhere, curves(), atol=1e-9)


def test_bad_input(ax, monkeypatch):
    for call, message in [
        (lambda: bvm.plots.marginal(report(1), "noise", ax), r"Give one of kernel\.lengthscale"),
        (lambda: bvm.plots.joint(report(2), (0, 0), ax), "different parameters"),
        (lambda: bvm.plots.joint(report(2), 0, ax), "two different"),
        (lambda: bvm.plots.marginals(report(2), []), "one or more"),
        (lambda: bvm.plots.corner(report(2), ax=ax), "4 panels"),
        (lambda: bvm.plots.marginal(report(1), ax=[ax]), "one Matplotlib Axes"),
        (lambda: bvm.plots.corner(report(1).mle), "diagnose or posterior"),
        (lambda: bvm.plots.trend(report(1), "hellinger", ax=ax), "result of simulate"),
        (lambda: bvm.plots.profile(report(1)), "torchbvm.profile"),
        (lambda: bvm.plots.integral(report(1)), "quadrature.integrate"),
        (lambda: bvm.plots.traces(report(1)), "Grid, which has no chains"),
        (lambda: bvm.plots.marginal(replace(report(1).posterior, converged=False), ax=ax), "not reliable"),
        (lambda: bvm.profile(report(1).problem).curves([1]), "from 0 to 0"),
    ]:
        with pytest.raises(bvm.ArgumentError, match=message):
            call()
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(bvm.Error, match=r"pip install \"\.\[plots\]\""):
        bvm.plots.marginal(report(1))
