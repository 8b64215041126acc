"""The report as rows, as text and as a dictionary."""

import json
import math
import re

import pytest
import torch

import torchbvm as bvm
from tests.diagnostics.cases import diagnosed, sound_report, unknown_mean, unknown_noise, with_variance
from tests.inference import published
from tests.model.oracles import built, fingerprint
from torchbvm import text


def cells(report, name):
    (line,) = (line for line in str(report).splitlines() if line.startswith(f"{name}  "))
    return re.split(r"\s{2,}", line)[1:]


@pytest.mark.parametrize("coordinates", ["log", "natural"])
def test_a_row_is_in_natural_units(coordinates):
    """The total variance 1 + noise has the estimate 5, with the standard error 5 √(2 / n)."""
    (row,) = diagnosed(unknown_noise(with_variance(50, 5.0), coordinates)).rows
    assert (row.estimate, row.standard_error) == pytest.approx((4.0, 1.0), rel=1e-7)
    ends = [4 * math.exp(z / 4) if coordinates == "log" else 4 + z for z in (-1.959964, 1.959964)]
    assert row.wald_interval == pytest.approx(ends, rel=1e-6)


def test_precision_coordinates_turn_an_interval_round():
    report = diagnosed(published.five_points())
    (row,) = report.rows
    precision, error = report.mle.theta.item(), report.information.standard_error.item()
    assert (row.estimate, row.standard_error) == pytest.approx((precision**-0.5, 0.5 * precision**-1.5 * error))
    assert row.wald_interval[0] == pytest.approx((precision + 1.959964 * error) ** -0.5)
    assert 0.1 < row.posterior_interval[0] < row.posterior_interval[1] < 1


def test_the_printed_numbers_are_the_rows():
    report = sound_report()
    for row in report.rows:
        estimate, error, wald, posterior, mass = cells(report, row.name)
        assert float(error) == pytest.approx(row.standard_error, rel=0.05)
        printed = [float(estimate), *json.loads(wald), *json.loads(posterior)]
        exact = [row.estimate, *row.wald_interval, *row.posterior_interval]
        assert printed == pytest.approx(exact, abs=0.11 * row.standard_error)
        assert mass == f"{row.wald_mass:.0%}"
    value, error, _ = cells(report, "total variation")
    assert float(value) == pytest.approx(report.total_variation.item(), abs=float(error))


def test_the_text_gives_the_verdict_and_its_context():
    printed = " ".join(str(sound_report()).split())
    assert printed.startswith("PlainGP: 600 observations, 4 free parameters")
    for phrase in ["Verdict: TRUSTWORTHY", "the logarithm of each positive", "(default)", "none affects the answer"]:
        assert phrase in printed
    assert max(map(len, str(sound_report()).splitlines())) <= text.WIDTH


def test_the_text_does_not_recommend_intervals_that_an_arbitrary_edge_decides():
    report = diagnosed(unknown_noise(with_variance(50, 1.35)))
    printed = " ".join(str(report).split())
    assert "depend on the edges" in printed
    assert "Quote the posterior intervals" not in printed
    assert "they affect likelihood.noise" in printed
    assert all(f"{finding.message} {finding.remedy}" in printed for finding in report.findings)


def test_the_dictionary_survives_json():
    report = sound_report()
    logged = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert logged == report.to_dict()
    assert logged["verdict"] == "trustworthy"
    assert logged["total_variation"] == report.total_variation.item()
    assert logged["parameters"]["likelihood.noise"]["wald_interval"] == list(report.rows[0].wald_interval)


@pytest.mark.parametrize(
    "name", ["rbf_float32", "rq_constraints", "nan_targets", "multitask_kronecker", "sgpr", "botorch_two_outputs"]
)
def test_any_model_gets_a_report_and_stays_as_it_was(name):
    model, before, problem = built(name)
    report = diagnosed(model, bvm.Importance(100, 2000))
    assert list(json.loads(json.dumps(report.to_dict(), allow_nan=False))["parameters"]) == list(problem.names)
    assert not re.search(r"\bnan\b", str(report))
    assert bool(report.notes) == name.startswith(("sgpr", "botorch"))
    assert fingerprint(model) == before


def test_a_computed_posterior_is_used_as_it_is():
    result = sound_report().posterior
    assert bvm.diagnose(result).posterior is result
    assert bvm.diagnose(result).to_dict() == sound_report().to_dict()


def test_the_seed_decides_the_random_part():
    first, again, other = (diagnosed(unknown_mean(), bvm.Importance(), seed=seed).to_dict() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "nuts"}, r"torchbvm.NUTS\(\)"),
        ({"method": bvm.Grid}, r"torchbvm.Grid\(\)"),
        ({"seed": -1}, "seed must be an integer"),
        ({"seed": None}, "seed must be an integer"),
        ({"deviation": -1}, "p \\+ deviation positive"),
        ({"deviation": math.nan}, "deviation must be a number"),
        ({"deviation": "3"}, "deviation must be a number"),
        ({"truth": torch.zeros(20)}, "ExactGP or a MultivariateNormal"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        diagnosed(unknown_mean(), **arguments)


def test_a_posterior_takes_no_method():
    with pytest.raises(bvm.ArgumentError, match="Leave out method="):
        bvm.diagnose(sound_report().posterior, bvm.NUTS())


@pytest.mark.parametrize("verb", [bvm.mle, bvm.information, bvm.diagnose])
@pytest.mark.parametrize("thing", [None, "model.pt", torch.nn.Linear(1, 1)])
def test_something_that_is_no_model(verb, thing):
    with pytest.raises(bvm.Error, match="ExactGP"):
        verb(thing)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (3020.4, 31.0, ("3020", "30")),
        (0.00204, 0.0012, ("0.002", "0.001")),
        (0.4213, 0.0096, ("0.42", "0.01")),
        (40.15394112, 4e-7, ("40.154", "4e-07")),
        (8.2e-7, 8e-7, ("8e-07", "8e-07")),
        (0.0, 0.0, ("0", "0")),
        (3.14159e9, 2e8, ("3.1e+09", "2e+08")),
    ],
)
def test_a_statistic_shows_the_digits_that_its_error_supports(value, error, expected):
    assert text.with_error(value, error) == expected
