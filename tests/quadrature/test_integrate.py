"""Integrals of functions and of evaluations: calibration, designs, the sequential loop, and what can go wrong."""

import functools
import math
import pickle

import gpytorch
import numpy as np
import pytest
import scipy.stats
import torch
from gpytorch import kernels as stock

import torchbvm as bvm
from tests.inference.published import normals
from tests.model.oracles import assert_near, fingerprint
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.quadrature.cases import NODES, UNIT, VALUES, having, rbf
from tests.zoo import F64
from torchbvm import kernels
from torchbvm import quadrature as bq
from torchbvm.quadrature import family

SQUARE, HALF = bq.Uniform([0, 0], [1, 1]), bq.Uniform([0], [0.5])


def covers(result, truth, level=0.999):
    lower, upper = result.interval(level)
    return lower <= truth <= upper


@pytest.mark.parametrize("name", bq.GENZ)
@pytest.mark.parametrize("dimension", [1, 3])
def test_genzs_integrals(name, dimension):
    function, truth = bq.genz(name, dimension, 5)
    box = bq.Uniform([0] * dimension, [1] * dimension)
    estimates = torch.stack([function(bq.sobol(box, 2**13, seed)).mean() for seed in range(16)])
    assert abs(estimates.mean() - truth) < 5 * estimates.std() / 4 + 1e-9


@pytest.mark.parametrize(
    ("name", "n"), [("oscillatory", 8), ("corner peak", 32), ("continuous", 8), ("discontinuous", 32)]
)
def test_the_default_covers(name, n):
    found = bq.coverage(functools.partial(bq.genz, name, 2), SQUARE, n, 30, progress=False)
    assert found.covered.sum() >= scipy.stats.binom(30, 0.85).ppf(0.001)
    assert found.intervals.diff().median() < 30 * found.error.median()
    assert found.interval_score[found.covered].equal(found.intervals.diff()[found.covered, 0])


@pytest.mark.parametrize(("calibration", "expected"), [("empirical", 0.855), ("marginal", 0.95)])
def test_on_draws_from_the_prior_empirical_bayes_is_overconfident_and_student_is_exact(calibration, expected):
    kernel, count = rbf(0.3).requires_grad_(False), 500
    means = bq.kernel_mean(kernel, UNIT, NODES)
    joint = torch.cat(
        [
            torch.cat([kernel(NODES).to_dense(), means.values[:, None]], 1),
            torch.cat([means.values, means.total[None]])[None],
        ]
    )
    draws = normals(count, 4) @ torch.linalg.cholesky(joint).T
    results = (bq.integrate((NODES, draw[:3]), UNIT, kernel=kernel, calibration=calibration) for draw in draws)
    hits = sum(abs(result.cdf(draw[3]) - 0.5) < 0.475 for result, draw in zip(results, draws, strict=True))
    assert abs(hits / count - expected) < 3.3 * math.sqrt(expected * (1 - expected) / count)


def on_a_grid(x, y, make, lengthscales, log_prior):
    """The log evidence and the integral for each lengthscale, by dense formulas with an unknown mean and amplitude."""
    rows, ones = [], torch.ones_like(y)
    for lengthscale in lengthscales.tolist():
        kernel = make(lengthscale)
        gram = kernel(x).to_dense().detach() + 1e-10 * torch.eye(len(y))
        inverse = gram.inverse()
        level = ones @ inverse @ y / (ones @ inverse @ ones)
        norm = (y - level) @ inverse @ (y - level)
        evidence = -0.5 * (gram.logdet() + (ones @ inverse @ ones).log() + (len(y) - 1) * norm.log())
        rows.append([evidence, level + bq.kernel_mean(kernel, UNIT, x).values @ inverse @ (y - level)])
    evidence, integrals = torch.tensor(rows).T
    return evidence + log_prior, integrals


def test_the_default_weighs_lengthscales_and_smoothness_by_their_evidence():
    x = bq.sobol(UNIT, 8)
    y, logs = (5 * x[:, 0]).sin() + (x[:, 0] - 0.4).abs(), torch.linspace(-4, 4, 41, dtype=F64)
    lengthscales = (family._LOG_MEDIAN + family._LOG_SPREAD * logs).exp() / 12**0.5
    makers = [lambda scale, nu=nu: having(kernels.ProductMaternKernel(nu), lengthscale=scale) for nu in (0.5, 1.5, 2.5)]
    parts = [
        on_a_grid(x, y, make, lengthscales, -0.5 * logs.square() - i * math.log(2))
        for i, make in enumerate([*makers, rbf])
    ]
    evidence, integrals = map(torch.stack, zip(*parts, strict=True))
    shares, result = evidence.flatten().softmax(0).view_as(evidence), bq.integrate((x, y), UNIT)
    assert list(result.smoothness.values()) == pytest.approx(shares.sum(1).tolist(), abs=0.06)
    assert abs(result.mean - (shares * integrals).sum()) < 0.05 * result.variance.sqrt()
    assert result.weights.sum().item() == pytest.approx(1)
    assert_near(result.weights @ y, result.mean, 1e-12)


def test_a_given_kernels_lengthscale_is_fitted_or_integrated_out():
    x = bq.sobol(UNIT, 8)
    y, logs = (9 * x[:, 0]).sin(), torch.linspace(-5, 3, 81, dtype=F64)
    prior = stock.MaternKernel(1.5, lengthscale_prior=gpytorch.priors.LogNormalPrior(-1.0, 1.0))
    before = fingerprint(prior)
    evidence, integrals = on_a_grid(
        x, y, lambda scale: having(stock.MaternKernel(1.5), lengthscale=scale), logs.exp(), -0.5 * (logs + 1).square()
    )
    mixed = bq.integrate((x, y), UNIT, kernel=prior, unknown_mean=True)
    assert abs(mixed.mean - evidence.softmax(0) @ integrals) < 0.05 * mixed.variance.sqrt()
    fitted = bq.integrate((x, y), UNIT, kernel=prior, unknown_mean=True, calibration="empirical")
    assert fitted.interval().diff() < mixed.interval().diff()
    assert covers(fitted, (1 - math.cos(9)) / 9)
    assert fingerprint(prior) == before


def test_the_distribution_is_consistent_and_contracts():
    kernel, truth, outside = having(kernels.ProductMaternKernel(1.5), lengthscale=0.5), 1 - math.cos(1), []
    for n in (4, 8, 16):
        x = (torch.arange(n, dtype=F64) + 0.5) / n
        result = bq.integrate((x, x.sin()), UNIT, kernel=kernel, calibration="fixed")
        law = scipy.stats.norm(result.mean.item(), result.variance.sqrt().item())
        outside.append(result.mass_outside(truth, 0.02).item())
        assert outside[-1] == pytest.approx(law.cdf(truth - 0.02) + law.sf(truth + 0.02), rel=1e-9)
    assert outside[2] < outside[1] ** 4 < outside[0] ** 16
    mixture = bq.integrate((NODES, VALUES), UNIT)
    assert mixture.cdf(mixture.interval(0.9)).tolist() == pytest.approx([0.05, 0.95])


def test_the_variance_stops_at_the_rounding_floor():
    x = torch.linspace(0, 1, 60, dtype=F64)
    result = bq.integrate((x, x.sin()), UNIT, kernel=rbf(1.0), calibration="fixed")
    assert 0 < result.rounding_floor <= result.variance < 1e-12
    assert covers(result, 1 - math.cos(1))
    assert "floor" in str(result)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_units_change_only_the_units(scale):
    x = bq.sobol(SQUARE, 16)
    y = (3 * x).sin().sum(1)
    usual = bq.integrate((x, y), SQUARE)
    moved = bq.integrate((scale * (x + 3), (y + 5) / scale), bq.Uniform([3 * scale] * 2, [4 * scale] * 2))
    assert_near(moved.interval() * scale - 5, usual.interval(), 1e-6)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_function_under_a_correlated_normal(sampled):
    normal, rates = bq.Gaussian([1.0, -2.0], [[0.5, 0.3], [0.3, 0.4]]), torch.tensor([0.7, 0.5], dtype=F64)
    measure = bq.Samples(bq.monte_carlo(normal, 4000)) if sampled else normal
    result = bq.integrate(lambda x: (x @ rates).cos(), measure, max_evals=32)
    assert covers(result, (rates @ normal.mean).cos() * (-0.5 * rates @ normal.covariance @ rates).exp())
    assert result.variance.sqrt() < (0.02 if sampled else 2e-3)
    assert (result.numerical_error > 1e-3) == sampled


@pytest.mark.parametrize("options", [{}, {"kernel": kernels.ProductMaternKernel(2.5), "calibration": "empirical"}])
def test_the_loop_stops_at_a_tolerance_and_evaluates_nothing_twice(options):
    (function, truth), seen = bq.genz("gaussian", 2), []
    result = bq.integrate(lambda x: seen.append(x) or function(x), SQUARE, tolerance=2e-3, **options)
    nodes = torch.cat(seen)
    assert result.converged
    assert abs(result.mean - truth) < 2e-3
    assert len(nodes) == len(nodes.unique(dim=0)) == len(result.nodes) < 120
    assert len(seen) > 1


@pytest.mark.parametrize("seed", range(3))
def test_a_tolerance_is_confirmed_where_the_first_nodes_did_not_look(seed):
    corner = bq.integrate(lambda x: x.sum(1).clamp_max(1.7), SQUARE, tolerance=1e-3, seed=seed)
    tail = bq.integrate(lambda x: x[:, 0].clamp_max(2), bq.Gaussian(0, 1), tolerance=1e-3, seed=seed)
    assert abs(corner.mean - (1 - 0.3**3 / 6)) < 1.5e-3
    assert abs(tail.mean + scipy.stats.norm.pdf(2) - 2 * scipy.stats.norm.sf(2)) < 1.5e-3


def test_an_endpoint_singularity():
    assert sum(covers(bq.integrate(lambda x: x[:, 0].log(), UNIT, seed=seed), -1, 0.95) for seed in range(10)) >= 8


def test_the_error_under_samples_is_their_monte_carlo_error():
    draws = bq.monte_carlo(bq.Gaussian(0, 1), 50_000)
    result = bq.integrate(lambda x: x[:, 0].square(), bq.Samples(draws), max_evals=24)
    assert 0.5 < result.interval().diff() / (4 * math.sqrt(2 / 50_000)) < 3


def test_ctrl_c_and_extreme_values_keep_the_evaluations():
    def interrupted(x):
        if len(seen) == 1:
            raise KeyboardInterrupt
        return seen.append(x) or x[:, 0].exp()

    seen = []
    for function, kind in [(interrupted, KeyboardInterrupt), (lambda x: (-400 - x[:, 0]).exp(), bvm.ArgumentError)]:
        with pytest.raises(kind) as caught:
            bq.integrate(function, UNIT)
        assert len(caught.value.nodes) == len(caught.value.values) == 14


def test_a_fixed_kernel_that_does_not_suit_the_values():
    x = torch.linspace(0, 1, 30, dtype=F64)
    with pytest.raises(bvm.ArgumentError, match="far too smooth"):
        bq.integrate((x, (20 * x).sin()), UNIT, kernel=rbf(0.7), calibration="fixed")
    with pytest.raises(bvm.ArgumentError, match="far too smooth"):
        bq.interpolate(rbf(0.7), x, (20 * x).sin())
    assert "times as much" in str(bq.integrate((NODES, 100 * VALUES), UNIT, kernel=rbf(0.2), calibration="fixed"))


def test_the_loop_stops_at_a_budget():
    function, truth = bq.genz("discontinuous", 2)
    result = bq.integrate(function, SQUARE, max_evals=37, tolerance=1e-6)
    assert (len(result.nodes), result.converged) == (37, False)
    assert "Raise max_evals" in str(result)
    assert covers(result, truth)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_very_few_evaluations(count):
    assert covers(bq.integrate(lambda x: np.exp(x.numpy()[:, 0]), UNIT, max_evals=count), math.e - 1)


def test_equal_values_are_not_taken_for_certainty():
    constant = bq.integrate(lambda x: 0 * x[:, 0] + 3, UNIT, max_evals=20)
    assert constant.mean == 3
    assert 0 < constant.variance < 0.1
    unseen = bq.integrate(lambda x: x[:, 0] < 1e-9, UNIT, max_evals=30, tolerance=0.1)
    assert (unseen.mean, unseen.variance, unseen.converged) == (0, math.inf, False)
    assert "all equal" in str(unseen)


@pytest.mark.parametrize(
    ("spoil", "message", "kept"),
    [
        (lambda y: y.index_fill(0, torch.tensor(1), math.nan), "gave nan at", 27),
        (lambda y: y.index_fill(0, torch.tensor(1), -math.inf), "gave -inf at", 27),
        (lambda y: y[:-1], r"shape \(14,\) .* gave the shape \(13,\)", 14),
        (lambda y: None, "but gave None", 14),
        (lambda y: 1 / 0, "raised ZeroDivisionError", 14),
    ],
)
def test_a_failing_integrand_loses_no_evaluation(spoil, message, kept):
    calls = []

    def function(x):
        calls.append(x)
        return spoil(x[:, 0].exp()) if len(calls) == 2 else x[:, 0].exp()

    with pytest.raises(bvm.IntegrandError, match=message) as caught:
        bq.integrate(function, UNIT)
    error = pickle.loads(pickle.dumps(caught.value))
    assert len(error.nodes) == kept
    assert error.values.equal(error.nodes[:, 0].exp())
    result = bq.integrate(function, UNIT, max_evals=32, start=(error.nodes, error.values))
    assert sum(map(len, calls[2:])) == 32 - kept
    assert covers(result, math.e - 1)


def assorted_results(kernel):
    averages = [(bq.Average(UNIT), 1.0), (bq.Average(HALF), 0.5)]
    return [
        str(bq.integrate(lambda x: x.sum(1).exp(), SQUARE, max_evals=24)),
        str(bq.integrate((NODES, VALUES), UNIT, kernel=kernel, calibration="empirical")),
        bq.optimal_nodes(kernel, UNIT, 2).round(decimals=4).tolist(),
        bq.condition(kernel, averages).predict(bq.Derivative(NODES)).mean.tolist(),
    ]


@functools.cache
def usual_results():
    return assorted_results(kernels.ProductMaternKernel(1.3))


@pytest.mark.parametrize("surroundings", ["inference_mode", "meta_by_default", "float64_by_default"])
def test_the_surroundings_change_nothing_and_are_not_changed(surroundings):
    kernel, expected = kernels.ProductMaternKernel(1.3), usual_results()
    with SURROUNDINGS[surroundings]():
        state = global_state()
        assert assorted_results(kernel) == expected
        assert global_state() == state


def test_a_digital_net_of_order_two():
    assert (64 * bq.digital_net(UNIT, 8, 2)).flatten().sort().values.tolist() == [0, 15, 19, 28, 35, 44, 48, 63]


@pytest.mark.parametrize(("order", "design", "slope"), [(1, 1, -1.0), (2, 2, -2.0), (2, 1, -1.0), (3, 3, -3.0)])
def test_the_rates_of_digital_nets(order, design, slope):
    sizes = [16, 32, 64, 128]
    errors = [
        bq.worst_case_error(kernels.SobolevKernel(order), UNIT, bq.digital_net(UNIT, n, design), [1 / n] * n).item()
        for n in sizes
    ]
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(slope, abs=0.4)


def test_the_expected_error_of_monte_carlo():
    squares = torch.stack(
        [
            bq.worst_case_error(kernels.BrownianKernel(), UNIT, bq.monte_carlo(UNIT, 10, seed), [0.1] * 10)
            for seed in range(200)
        ]
    ).square()
    assert abs(squares.mean() - (1 / 2 - 1 / 3) / 10) < 4 * squares.std() / 200**0.5


@pytest.mark.parametrize("n", [1, 4, 9])
def test_the_optimal_brownian_nodes(n):
    nodes = bq.optimal_nodes(kernels.BrownianKernel(), UNIT, n)
    assert_near(nodes[:, 0], 2 * torch.arange(1, n + 1, dtype=F64) / (2 * n + 1), 1e-5)
    assert bq.worst_case_error(kernels.BrownianKernel(), UNIT, nodes).item() == pytest.approx(3**-0.5 / (2 * n + 1))


def test_each_greedy_node_is_the_best_next_one():
    kernel = having(kernels.ProductMaternKernel(1.5), lengthscale=0.3)
    nodes, trials = (
        torch.cat([NODES[:, None], bq.greedy_nodes(kernel, UNIT, 2, NODES)]),
        torch.linspace(0, 1, 101, dtype=F64),
    )
    for count in (4, 5):
        others = [bq.worst_case_error(kernel, UNIT, torch.cat([nodes[: count - 1, 0], x[None]])) for x in trials]
        assert bq.worst_case_error(kernel, UNIT, nodes[:count]).item() == pytest.approx(min(others).item(), rel=1e-3)
    designs = bq.optimal_nodes(kernel, SQUARE, 12), bq.greedy_nodes(kernel, SQUARE, 12), bq.sobol(SQUARE, 12)
    errors = [bq.worst_case_error(kernel, SQUARE, each).item() for each in designs]
    assert errors == sorted(errors)
    assert len(bq.greedy_nodes(rbf(5.0), UNIT, 50).unique()) == 50


@pytest.mark.parametrize(
    ("integrand", "options", "message"),
    [
        ("sin", {}, "must be a function, a model"),
        ((NODES, VALUES[:2]), {}, r"shape \(3,\)"),
        ((NODES, [1, 2, math.nan]), {}, "NaN or infinite"),
        ((torch.rand(3, 2), VALUES), {}, r"shape \(n, 1\)"),
        ((torch.rand(9000), torch.rand(9000)), {}, "limit is 8,192"),
        ((NODES, VALUES), {"tolerance": 0.1}, "no meaning for evaluations"),
        ((NODES, VALUES), {"calibration": "fixed"}, "needs the kernel="),
        ((NODES, VALUES), {"calibration": "best"}, "takes one of"),
        (pytest.fail, {"max_evals": 0}, "at least 1"),
        (pytest.fail, {"max_evals": 10**6}, "limit is 8,192"),
        (pytest.fail, {"tolerance": -1}, "positive number"),
        (pytest.fail, {"kernel": "rbf"}, "Give a GPyTorch kernel"),
    ],
)
def test_bad_input(integrand, options, message):
    with pytest.raises(bvm.Error, match=message):
        bq.integrate(integrand, UNIT, **options)
