"""Each finding appears where it is deserved and not otherwise, and the verdict follows."""

import dataclasses
import math

import gpytorch
import pytest
import torch
from gpytorch import kernels, means, priors
from torch.distributions import LogNormal, MultivariateNormal, Normal

import torchbvm as bvm
from tests.diagnostics.cases import (
    diagnosed,
    replicated,
    sound_model,
    sound_report,
    unknown_mean,
    unknown_noise,
    with_variance,
)
from tests.inference import published
from tests.inference.published import LENGTHSCALE, MEAN, NOISE, OUTPUTSCALE, drawn, known_noise, normals
from tests.zoo import F64, PlainGP, scaled
from torchbvm.diagnostics.peaks import has_separate_peaks
from torchbvm.numerics.weighted import WeightedPoints, jackknife_rows

EXACT = bvm.Grid(1e-5)  # for tests of a threshold


def found(report):
    """Code to parameters, leaving out the remark that the model is not fitted."""
    return {finding.code: finding.parameters for finding in report.findings if finding.code != "not_at_optimum"}


def finding(report, code):
    (match,) = (each for each in report.findings if each.code == code)
    return match


class Folded(means.Mean):
    """A constant mean that is some function of its parameter."""

    def __init__(self, function):
        super().__init__()
        self.function, self.level = function, torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.function(self.level).expand(x.shape[:-1])


def folded(function, average, prior):
    """Twenty independent targets of variance 1, with this average: its standard error is 0.22."""
    y = normals(20) - normals(20).mean() + average
    model = PlainGP(torch.arange(20, dtype=F64), y, kernels.RBFKernel(), Folded(function), known_noise(y, 1e-4))
    model.covar_module.lengthscale = 0.01
    return bvm.Problem(model.double(), prior={"mean_module.level": prior}, fixed=["covar_module"])


def test_a_well_determined_fitted_model_has_no_findings():
    assert (sound_report().verdict, sound_report().findings) == ("trustworthy", ())


def test_weak_priors_change_nothing():
    prior = {"covar_module": LogNormal(-1.0, 2.0), "likelihood": LogNormal(-3.0, 2.0), MEAN: Normal(0.0, 3.0)}
    report = diagnosed(bvm.Problem(sound_model(), prior=prior))
    assert (report.verdict, found(report)) == ("trustworthy", {})


def test_twenty_well_determined_parameters_are_trustworthy():
    x = normals(50, 17, seed=1)
    x[:, 0], y = replicated(30, n=50, lengthscale=0.04)
    kernel = scaled(kernels.RBFKernel(active_dims=[0]))
    report = diagnosed(PlainGP(x, y + x[:, 1:].sum(-1), kernel, means.LinearMean(17, bias=False)))
    assert len(report.rows) == 20
    assert (report.verdict, found(report)) == ("trustworthy", {})
    assert report.tail_probability > 0.99  # which is why the verdict does not rest on it


def test_an_unfitted_model_is_told_so_without_harm_to_the_verdict():
    report = diagnosed(sound_model())
    assert (report.verdict, [each.code for each in report.findings]) == ("trustworthy", ["not_at_optimum"])


def test_a_model_trained_with_its_priors_counts_as_fitted():
    x, y = drawn(20, 0.1)
    mean = means.ConstantMean(constant_prior=priors.NormalPrior(2.0, 0.2))
    model = PlainGP(x, y, kernels.RBFKernel(), mean, known_noise(y, 0.1)).double()
    model.covar_module.initialize(lengthscale=0.1).requires_grad_(False)
    optimiser = torch.optim.LBFGS(mean.parameters(), line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        value = -gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
        value.backward()
        return value

    optimiser.step(loss)
    report = diagnosed(model)
    assert report.problem.log_likelihood(report.problem.theta) < report.mle.log_likelihood - 1
    assert "not_at_optimum" not in {each.code for each in report.findings}


def test_posteriordb_is_unreliable(dataset):
    report = diagnosed(published.posteriordb(dataset("gp_pois_regr")))
    assert report.verdict == "unreliable"
    assert found(report)["no_finite_maximum"] == (LENGTHSCALE,)
    assert LENGTHSCALE in found(report)["prior_driven"]
    assert "boundary" not in found(report)
    assert report.rows[2].standard_error is report.rows[2].wald_mass is None
    assert report.rows[2].posterior_interval == pytest.approx((4.5731, 9.6293), rel=0.1)


def test_s100_is_a_boundary_maximum(dataset):
    problem = bvm.Problem(published.spatial(dataset("s100"), 0.5), prior={LENGTHSCALE: LogNormal(-1.5, 0.7)})
    report = diagnosed(problem, bvm.Importance(200))
    assert found(report)["boundary"] == (NOISE,)
    assert report.verdict == "unreliable"
    assert "no_finite_maximum" not in found(report)


def test_the_noisy_sine_has_a_rival_maximum(dataset):
    report = diagnosed(published.noisy_sine(dataset("sklearn_noisy20")), bvm.Importance(200))
    assert "2.07 lower" in finding(report, "several_modes").message
    assert report.verdict != "trustworthy"


def test_a_prior_can_rule_a_rival_out():
    def lopsided(level):
        return level.relu() + 1.7 * (-(level + 3).square()).exp()

    assert "several_modes" in found(diagnosed(folded(lopsided, 2.0, bvm.Box(-6, 6))))
    report = diagnosed(folded(lopsided, 2.0, Normal(2.0, 0.7)))
    assert report.mle.other_optima[0].log_likelihood > report.mle.log_likelihood - 1
    assert (report.verdict, found(report)) == ("trustworthy", {})


@pytest.mark.parametrize("method", [None, bvm.Importance()])
def test_mirror_images_are_separate_peaks(method):
    report = diagnosed(folded(torch.square, 2.0, bvm.Box(-3, 3)), method)
    assert found(report).keys() == {"several_modes", "wald_misses"}
    assert report.rows[0].wald_mass == pytest.approx(0.475, abs=0.01 + 5 * report.rows[0].wald_mass_error)
    assert report.verdict == "unreliable"


@pytest.mark.parametrize("method", [None, bvm.Importance()])
def test_a_peak_beside_a_plateau_is_one_peak_that_the_data_do_not_bound(method):
    report = diagnosed(unknown_noise(with_variance(50, 1.35)), method)
    assert found(report).keys() == {"unbounded", "wald_misses", "box_edge"}
    assert "from below" in finding(report, "unbounded").message
    assert report.verdict == "unreliable"


def test_the_rows_of_a_coarse_grid_are_not_peaks():
    rows = torch.arange(-6, 7) * 0.5
    nodes = (rows[:, None] + torch.linspace(-0.01, 0.01, 9)).reshape(-1, 1).double()
    log_density, even = -0.5 * nodes[:, 0].square(), torch.arange(len(nodes)) // 9 % 2 == 0
    halves = [(log_density + math.log(2)).masked_fill(left_out, -math.inf) for left_out in (even, ~even)]
    assert not has_separate_peaks(WeightedPoints(nodes, log_density, torch.stack([log_density, *halves]), random=False))


def test_a_flat_direction_is_named():
    model = PlainGP(*replicated(30), scaled(scaled(kernels.RBFKernel())), means.ZeroMean())
    report = diagnosed(bvm.Problem(model, prior={"covar_module": LogNormal(-1.0, 1.0)}))
    assert set(found(report)["flat_direction"]) == {OUTPUTSCALE, "covar_module.base_kernel.outputscale"}
    assert not found(report).keys() & {"several_modes", "no_curvature", "boundary"}
    assert report.verdict == "unreliable"


def test_a_maximum_at_a_kink_is_not_trustworthy():
    report = diagnosed(folded(lambda level: (level - 1).abs().add(1e-6).sqrt(), -0.5, bvm.Box(-3, 3)))
    assert found(report).keys() >= {"no_curvature", "search_not_converged"}
    assert report.verdict == "undetermined"


def test_a_nearly_flat_top_gives_an_interval_that_holds_everything_and_means_nothing():
    report = diagnosed(folded(lambda level: level**3 + 0.01 * level, 0.0, bvm.Box(-3, 3)))
    assert report.rows[0].wald_mass > 0.999
    assert (report.verdict, found(report)) == ("unreliable", {"wald_too_wide": ("mean_module.level",)})


@pytest.mark.parametrize(("shift", "verdict"), [(0.5, "trustworthy"), (0.9, "marginal"), (1.3, "unreliable")])
def test_the_verdict_follows_the_mass_in_the_wald_interval(shift, verdict):
    """A very wide, very remote prior moves the posterior by ``shift`` standard errors and keeps its width."""
    centre = bvm.information(unknown_mean())
    estimate, error = centre.theta.item(), centre.standard_error.item()
    report = diagnosed(unknown_mean(Normal(estimate + 100 * shift * error, 10 * error)), EXACT)
    assert report.rows[0].wald_mass == pytest.approx(
        0.5 * (math.erf((1.96 - shift) / 2**0.5) + math.erf((1.96 + shift) / 2**0.5)), abs=0.01
    )
    assert report.verdict == verdict
    assert ("wald_misses" in found(report)) == ("prior_driven" in found(report)) == (verdict != "trustworthy")


def test_a_narrow_prior_drives_the_answer_even_when_it_agrees_with_the_data():
    centre = bvm.information(unknown_mean())
    report = diagnosed(unknown_mean(Normal(centre.theta.item(), 1.2 * centre.standard_error.item())), EXACT)
    assert (report.verdict, found(report)) == ("marginal", {"prior_driven": (MEAN,)})


@pytest.mark.parametrize(("room", "expected"), [(2.0, {"box_edge": (MEAN,)}), (4.0, {})])
def test_an_edge_matters_only_if_it_is_near(room, expected):
    centre = bvm.information(unknown_mean())
    box = bvm.Box(-9.0, (centre.theta + room * centre.standard_error).item())
    assert found(diagnosed(unknown_mean(box), EXACT)) == expected


def test_in_natural_coordinates_an_interval_may_cross_zero_which_is_no_edge():
    x, y = drawn(10, 0.3)
    model = PlainGP(x, y, scaled(kernels.RBFKernel()), means.ZeroMean(), known_noise(y, 0.1))
    problem = bvm.Problem(model, "natural", prior={OUTPUTSCALE: LogNormal(0.0, 2.0)}, fixed=[LENGTHSCALE])
    report = diagnosed(problem)
    assert "box_edge" not in found(report)
    assert 'coordinates="log"' in finding(report, "impossible_values").remedy
    assert report.rows[0].wald_interval[0] < 0


@pytest.mark.parametrize("method", [bvm.Importance(10_000, 256), bvm.NUTS(draws=32, chains=2, warmup=2)])
def test_a_sampler_that_does_not_converge_leaves_the_verdict_undetermined(method):
    report = diagnosed(sound_report().problem, method)
    assert (report.verdict, found(report)) == ("undetermined", {"not_converged": ()})
    assert report.errors == {}
    assert all(row.posterior_interval is row.wald_mass is None and row.standard_error for row in report.rows)


def test_too_few_points_leave_the_verdict_undetermined():
    exact = bvm.posterior(unknown_mean(), progress=False)
    draws, groups = exact.quantile(torch.linspace(0.01, 0.99, 24)), torch.arange(24)
    log_density = exact.problem.log_likelihood(draws) + exact.problem.log_prior(draws)
    points = WeightedPoints(draws, log_density, exact.log_evidence + jackknife_rows(groups, 24)[:, 0], random=True)
    report = diagnosed(dataclasses.replace(exact, points=points))
    assert (report.verdict, found(report)) == ("undetermined", {"mass_unresolved": (MEAN,)})


def test_a_maximum_that_only_the_sampler_finds_replaces_the_estimate(monkeypatch):
    monkeypatch.setattr("torchbvm.inference.search._SURPRISING", math.inf)  # or the search would follow the prior too

    def with_a_well(level):
        return level.tanh() + 3 * (-(((level + 2.345) / 0.002) ** 2)).exp()

    problem = folded(with_a_well, 1.9, Normal(-2.345, 0.001))
    report = diagnosed(problem)
    assert report.mle.log_likelihood > bvm.mle(problem).log_likelihood + 5
    assert report.rows[0].estimate == report.information.theta.item() == pytest.approx(-2.345, abs=0.001)


@pytest.mark.parametrize(("inflation", "verdict"), [(1.0, "trustworthy"), (2.0, "marginal"), (4.0, "unreliable")])
def test_a_truth_under_which_the_intervals_undercover(inflation, verdict):
    problem = unknown_mean()
    mean, covariance = (part[0] for part in problem.moments(problem.theta))
    report = diagnosed(problem, truth=MultivariateNormal(mean, inflation * covariance))
    assert report.verdict == verdict
    if inflation > 1:
        assert f"{math.erf(1.96 / (2 * inflation) ** 0.5):.0%} for {MEAN}" in finding(report, "misspecified").message


def test_many_mean_coefficients_bias_the_noise_of_one_small_sample():
    """Maximum likelihood ignores the degrees of freedom that the mean uses up; the posterior does not."""
    x = normals(40, 12, seed=1)
    kernel = kernels.RBFKernel().initialize(lengthscale=0.01).requires_grad_(False)
    report = diagnosed(PlainGP(x, 3 * normals(40), kernel, means.LinearMean(12)))
    assert NOISE in found(report)["wald_misses"]
    assert report.verdict == "unreliable"


def test_a_truth_beyond_the_box():
    truth = MultivariateNormal(torch.full((20,), 30.0), torch.eye(20))
    report = diagnosed(unknown_mean(bvm.Box(-9.0, 9.0)), truth=truth)
    assert found(report) == {"truth_on_boundary": (MEAN,)}


def test_the_noise_in_many_masses_does_not_spoil_the_verdict():
    """The posterior is exactly normal."""
    x, y = normals(80, 24, seed=1), normals(80)
    kernel = kernels.RBFKernel().initialize(lengthscale=0.01).requires_grad_(False)
    problem = bvm.Problem(PlainGP(x, y, kernel, means.LinearMean(24), known_noise(y, 0.1)))
    assert {bvm.diagnose(problem, seed=seed, progress=False).verdict for seed in (0, 8, 15)} == {"trustworthy"}
