"""Advice against what theory says it should be, and against following it."""

import functools
import math

import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch import kernels, means

import torchbvm as bvm
from tests.diagnostics.cases import diagnosed, sound_report
from tests.inference.published import LENGTHSCALE, MEAN, NOISE, OUTPUTSCALE, drawn, known_noise, normals
from tests.inference.test_intervals import mean_and_variance
from tests.model.oracles import assert_near, built
from tests.zoo import F64, PlainGP, scaled


def scale_alone(**options):
    y = normals(8)
    model = mean_and_variance(y).model_at(torch.tensor([0.0, 1.0]))
    return bvm.Problem(model, fixed=["mean_module", "covar_module.base_kernel"], **options)


def test_an_inverse_gamma_is_most_normal_at_wilson_and_hilfertys_power():
    found = bvm.advise(scale_alone()).transform
    assert found.powers.item() == pytest.approx(-1 / 3)
    assert found.distance_after < 0.1 * found.distance_before


@pytest.mark.parametrize("options", [{}, {"coordinates": "natural", "prior": {OUTPUTSCALE: bvm.Box(0.01, 50.0)}}])
def test_following_the_advice_gives_the_report_that_it_promised(options):
    advice = bvm.advise(scale_alone(**options))
    followed = diagnosed(scale_alone(**options | {"coordinates": advice.transform.coordinates}))
    promised = advice.transform.report
    assert followed.verdict == promised.verdict
    assert_near(followed.wald.mass, promised.wald.mass, 1e-4)
    assert_near(followed.hellinger, promised.hellinger, 1e-2)
    assert followed.hellinger < 0.1 * advice.report.hellinger
    # The posterior itself is the same.
    assert followed.rows[0].posterior_interval == pytest.approx(advice.report.rows[0].posterior_interval, rel=1e-3)
    assert_near(followed.posterior.log_evidence, advice.report.posterior.log_evidence, 1e-7)


@functools.cache
def on_a_fixed_domain(smoothness):
    x, kernel = torch.linspace(0, 1, 80, dtype=F64), scaled(kernels.MaternKernel(smoothness)).double()
    kernel.base_kernel.lengthscale = 0.3
    y = torch.linalg.cholesky(kernel(x).to_dense().detach() + 1e-12 * torch.eye(80)) @ normals(80)
    model = PlainGP(x, y, kernel, means.ZeroMean(), known_noise(y, 1.0))
    model.likelihood.noise_covar.noise = torch.full_like(y, 1e-12)
    return bvm.advise(model, progress=False)


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
def test_a_matern_kernel_determines_its_microergodic_parameter(smoothness):
    (found,) = on_a_fixed_domain(smoothness).combinations
    assert (found.name, found.other, found.exponent) == (OUTPUTSCALE, LENGTHSCALE, 2 * smoothness)
    # It is known about as well as the variance of 80 independent values.
    assert found.interval.log().diff().item() == pytest.approx(2 * 1.96 * math.sqrt(2 / 80), rel=0.25)
    assert f"The data determine {OUTPUTSCALE} / {LENGTHSCALE}" in str(on_a_fixed_domain(smoothness))


def test_a_wider_region_helps_a_lengthscale_and_more_points_in_the_same_one_do_not():
    size, same, wider = on_a_fixed_domain(0.5).outlook
    assert size == 320
    assert (same > 0.95).all()
    assert (wider < 0.7).all()


def test_errors_of_independent_values_halve_with_four_times_as_many():
    x, y = drawn(30, 0.1)
    model = PlainGP(x, y + 5, scaled(kernels.RBFKernel()))
    model.covar_module.outputscale = 1e-12
    found = bvm.advise(bvm.Problem(model, fixed="covar_module")).outlook
    assert torch.cat(found[1:]).tolist() == pytest.approx([0.5] * 4, rel=1e-6)


def test_a_sound_report_needs_nothing():
    advice = bvm.advise(sound_report())
    assert not advice.combinations
    assert advice.transform.report.verdict == "trustworthy"
    assert "Use Problem" not in str(advice)


def test_what_cannot_be_computed_is_said():
    failed = diagnosed(built("fixed_noise_plus_learned")[2], bvm.Importance(1000, 128))
    advice = bvm.advise(failed)
    assert advice.transform is advice.outlook is None
    assert "need the posterior" in advice.notes[0]
    assert "fixed noise for each of its own points" in advice.notes[1]
    assert "profile 95%" in str(advice)


def test_powers_as_coordinates():
    model = PlainGP(*drawn(20, 0.1), scaled(kernels.RBFKernel())).double()
    usual, powered = bvm.Problem(model), bvm.Problem(model, {"covar_module": 0.5, LENGTHSCALE: -1})
    noise, mean, scale, length = usual.to_natural(usual.theta).tolist()
    assert powered.theta.tolist() == pytest.approx([math.log(noise), mean, scale**0.5, 1 / length])
    slopes = torch.tensor([1, 1, 0.5 * bvm.mle(usual).natural[2].item() ** 0.5, 1 / bvm.mle(usual).natural[3].item()])
    assert_near(bvm.information(powered).standard_error, bvm.information(usual).standard_error * slopes, 1e-6)
    assert powered.log_likelihood(powered.theta * torch.tensor([1, 1, -1, 1])) == -math.inf
    assert powered.coordinates.interval_to_natural(-powered.theta.abs(), powered.theta.abs())[0, 2] == 0


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        ({MEAN: 0.5}, "can be negative"),
        ({NOISE: "log"}, "Give 0 for"),
        ({"nois": 1}, "Unknown parameter"),
        (3, "Unknown"),
    ],
)
def test_bad_powers(coordinates, message):
    with pytest.raises(bvm.ArgumentError, match=message):
        bvm.Problem(PlainGP(*drawn(5, 0.1), kernels.RBFKernel()), coordinates)


def test_a_learned_normalisation_does_not_shrink_a_wider_region():
    x, y = (part[:, None] for part in drawn(30, 0.1))
    bounds = torch.tensor([[0.0], [10.0]], dtype=F64)
    learned, given = (
        bvm.advise(SingleTaskGP(10 * x, y, input_transform=Normalize(1, bounds=each))) for each in (None, bounds)
    )
    assert_near(learned.outlook.wider_region, given.outlook.wider_region, 1e-4)


def test_the_outlook_keeps_the_share_of_missing_targets():
    x, y = drawn(30, 0.1)
    model = PlainGP(x, y.where(torch.arange(30) % 2 == 0, math.nan), scaled(kernels.RBFKernel()))
    model.covar_module.outputscale = 1e-12
    assert torch.cat(bvm.advise(bvm.Problem(model, fixed="covar_module")).outlook[1:]).tolist() == pytest.approx(
        [0.5] * 4
    )
