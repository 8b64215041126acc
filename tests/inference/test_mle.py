"""The estimate against published fits, from GPyTorch's default starting values wherever the source allows."""

import math

import pytest
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors

import torchbvm as bvm
from tests.inference import published
from tests.inference.published import LENGTHSCALE, MEAN, NOISE, OUTPUTSCALE, by_name, drawn
from tests.zoo import F64, PlainGP, reference_loglik, scaled


class Interaction(means.LinearMean):
    def __init__(self):
        super().__init__(3)

    def forward(self, x):
        return super().forward(torch.cat([x, x.prod(-1, keepdim=True)], -1))


def test_five_points():
    fit = bvm.mle(published.five_points())
    assert fit.theta.item() == pytest.approx(10.15060832, rel=1e-8)
    assert fit.converged
    assert not fit.at_boundary.any()


@pytest.mark.parametrize(
    ("mean", "expected", "log_likelihood"),
    [
        (means.ConstantMean, [48.0748, 848.3141, 3511.412, 2.075876], -242.101583),
        (lambda: means.LinearMean(2), [34.8798, -4.9904, -16.4642, 912.4864, 1693.158, 1.396241], -240.080545),
    ],
)
def test_davis_elevations(dataset, mean, expected, log_likelihood):
    fit = bvm.mle(published.spatial(dataset("topo"), 1.5, mean()))
    assert fit.natural.tolist() == pytest.approx(expected, rel=2e-5)
    assert fit.log_likelihood.item() == pytest.approx(log_likelihood, abs=1e-6)
    assert fit.converged
    assert fit.has_finite_maximum
    assert not fit.at_boundary.any()


@pytest.mark.parametrize("floor", [constraints.Positive(), constraints.GreaterThan(1e-9)])
def test_s100_has_its_maximum_at_zero_noise(dataset, floor):
    model = published.spatial(dataset("s100"), 0.5)
    model.likelihood = likelihoods.GaussianLikelihood(noise_constraint=floor)
    fit = bvm.mle(model)
    assert fit.natural.tolist() == pytest.approx([0, 0.776605, 0.751643, 0.182711], abs=2e-6)
    assert fit.log_likelihood.item() == pytest.approx(-83.569574, abs=2e-6)
    assert fit.at_boundary.tolist() == [True, False, False, False]
    assert fit.has_finite_maximum


def test_both_optima_of_the_noisy_sine(dataset):
    fit = bvm.mle(published.noisy_sine(dataset("sklearn_noisy20")))
    assert fit.natural.tolist() == pytest.approx([0.294024, 0.639749**2, 0.365446], rel=1e-5)
    assert fit.log_likelihood.item() == pytest.approx(-21.805090890, abs=1e-8)
    all_noise = fit.other_optima[0]
    assert all_noise.log_likelihood.item() == pytest.approx(-23.872337, abs=1e-4)
    assert all_noise.theta[0].exp().item() == pytest.approx(0.637210, rel=1e-3)


def test_posteriordb_has_no_finite_maximum(dataset):
    fit = bvm.mle(published.posteriordb(dataset("gp_pois_regr")))
    assert not fit.has_finite_maximum
    assert by_name(fit, fit.diverging) == {NOISE: False, OUTPUTSCALE: False, LENGTHSCALE: True}
    assert fit.log_likelihood.item() == pytest.approx(-21.844, abs=1e-3)


def test_nile_local_level(dataset):
    class RandomWalk(kernels.Kernel):
        def forward(self, x1, x2, **_):
            return torch.minimum(x1, x2.mT)

    fit = bvm.mle(PlainGP(torch.arange(100, dtype=F64), dataset("nile")["volume"], scaled(RandomWalk())))
    assert fit.natural[[0, 2]].tolist() == pytest.approx([15279.48, 1279.63], abs=0.01)
    assert fit.log_likelihood.item() == pytest.approx(-637.602932, abs=1e-6)


@pytest.mark.filterwarnings("ignore:Very small noise values")
@pytest.mark.parametrize(
    ("mean", "expected", "log_likelihood"),
    [
        (means.ConstantMean, [306.5783, 145556.7, 0.8254359, 2], -81.057643),
        (Interaction, [-402.8915, -362.0006, 431.2314, 579.5109, 87350.61, 0.7917701, 2], -77.542533),
    ],
)
def test_branin_ends_on_its_box(dataset, mean, expected, log_likelihood):
    data = dataset("branin16")
    kernel = scaled(kernels.MaternKernel(active_dims=[0]) * kernels.MaternKernel(active_dims=[1]))
    likelihood = published.known_noise(data["y"], 1.0)
    likelihood.noise_covar.noise = 0 * data["y"]  # the constructor would round it up
    model = PlainGP(torch.stack([data["x1"], data["x2"]], 1), data["y"], kernel, mean(), likelihood)
    fit = bvm.mle(bvm.Problem(model, prior={"covar_module.base_kernel": bvm.Box(0.01, 2.0)}))
    assert fit.natural.tolist() == pytest.approx(expected, rel=1e-5)
    assert fit.log_likelihood.item() == pytest.approx(log_likelihood, abs=1e-6)
    assert fit.at_boundary.tolist() == [False] * (len(expected) - 1) + [True]
    assert fit.has_finite_maximum


def test_mauna_loa_fit_and_standard_errors(dataset):
    def term(amplitude, kernel):
        return scaled(kernel).double().initialize(outputscale=amplitude**2)

    def rbf(lengthscale):
        return kernels.RBFKernel().double().initialize(lengthscale=lengthscale)

    data = dataset("co2_rw545")
    yearly = kernels.PeriodicKernel().double().initialize(lengthscale=1.3**2, period_length=1.0)
    yearly.raw_period_length.requires_grad_(False)
    irregular = kernels.RQKernel().double().initialize(lengthscale=1.2, alpha=0.78)
    kernel = term(66, rbf(67.0)) + term(2.4, rbf(90.0) * yearly) + term(0.66, irregular) + term(0.18, rbf(1.6 / 12))
    model = PlainGP(data["t"], data["co2"] - data["co2"].mean(), kernel, means.ZeroMean()).double()
    model.likelihood.noise = 0.19**2
    problem = bvm.Problem(model)
    # The book has standard deviations where GPyTorch has variances, and the root of the periodic lengthscale.
    powers = torch.tensor([0.5, 0.5, 1, 0.5, 1, 0.5, 0.5, 1, 1, 0.5, 1], dtype=F64)
    fit = bvm.mle(problem)
    assert fit.log_likelihood.item() == pytest.approx(-108.4984, abs=1e-4)
    errors = bvm.information(problem).standard_error * powers
    assert errors.tolist() == pytest.approx([0.05, 0.6, 0.33, 0.36, 0.31, 0.15, 0.32, 0.3, 1.77, 0.11, 0.18], abs=0.006)
    # The reference is rounded, and its alpha is so flat that it stops short: compare in standard errors.
    reference = powers.new_tensor(
        [0.1883, 65.781, 66.904, 2.3977, 90.153, 1.3366, 0.6639, 1.165, 0.7819, 0.1834, 0.1324]
    )
    assert ((fit.natural**powers / reference).log().abs() < 0.003 * errors).all()
    assert reference_loglik(fit.to_model()) > reference_loglik(problem.model_at(reference ** (1 / powers)))


@pytest.mark.parametrize(("stretch", "gain", "offset"), [(1e-2, 1.0, 0.0), (1e6, 1.0, 0.0), (1.0, 60.0, 850.0)])
def test_the_estimate_follows_a_change_of_units(stretch, gain, offset):
    x, y = drawn(40, 0.1)
    plain = bvm.mle(PlainGP(x, y, scaled(kernels.RBFKernel())))
    fit = bvm.mle(PlainGP(stretch * x, offset + gain * y, scaled(kernels.RBFKernel())))
    noise, mean, outputscale, lengthscale = plain.natural.tolist()
    assert lengthscale == pytest.approx(0.1, rel=0.5)
    expected = [gain**2 * noise, offset + gain * mean, gain**2 * outputscale, stretch * lengthscale]
    assert fit.natural.tolist() == pytest.approx(expected, rel=1e-7)
    assert fit.log_likelihood.item() == pytest.approx(plain.log_likelihood.item() - 40 * math.log(gain), abs=1e-9)


def test_the_estimate_is_the_same_in_all_coordinates():
    model = PlainGP(*drawn(30, 0.1), scaled(kernels.RBFKernel()))
    log, natural, precision = (bvm.mle(bvm.Problem(model, name)) for name in ("log", "natural", "precision"))
    torch.testing.assert_close(natural.theta, log.natural)
    assert by_name(precision, precision.theta)[LENGTHSCALE] == pytest.approx(log.natural[3].item() ** -2)
    assert by_name(log, log.theta)[MEAN] == pytest.approx(natural.theta[1].item())


def test_the_points_of_a_flat_ridge_are_not_other_optima():
    fit = bvm.mle(PlainGP(*drawn(30, 0.1), scaled(scaled(kernels.RBFKernel()))))
    assert all(other.log_likelihood < fit.log_likelihood - 1 for other in fit.other_optima)
    assert not fit.at_boundary.any()


def test_the_lengthscale_of_a_term_that_is_switched_off_does_not_diverge():
    x, y = drawn(40, 0.1)
    absent = scaled(kernels.RBFKernel(active_dims=[1]))
    # The second input takes two levels, with the same targets at both.
    inputs, y = torch.cartesian_prod(x, torch.tensor([0.0, 1.0], dtype=F64)), y.repeat_interleave(2)
    kernel = scaled(kernels.RBFKernel(active_dims=[0])) + absent
    problem = bvm.Problem(PlainGP(inputs, y, kernel, likelihood=published.known_noise(y, 0.1)))
    assert bvm.mle(problem).at_boundary.tolist() == [False, False, False, True, False]
    assert bvm.mle(problem).has_finite_maximum
    assert bvm.information(problem).standard_error.isfinite().tolist() == [True, True, True, False, False]


def test_an_irrelevant_input_has_an_infinite_lengthscale():
    x, y = drawn(25, 0.1)
    # Both levels of the second input see the same targets.
    inputs = torch.cartesian_prod(x, torch.tensor([0.0, 1.0], dtype=F64))
    kernel = scaled(kernels.RBFKernel(ard_num_dims=2))
    y = y.repeat_interleave(2)
    fit = bvm.mle(PlainGP(inputs, y, kernel, likelihood=published.known_noise(y, 0.1)))
    assert fit.diverging.tolist() == fit.at_boundary.tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_to_model_gives_a_fitted_copy(dtype):
    x, y = drawn(30, 0.1)
    model = PlainGP(x.to(dtype), y.to(dtype), scaled(kernels.RBFKernel())).to(dtype).eval()
    before = reference_loglik(model)
    fit = bvm.mle(model)
    fitted = fit.to_model()
    assert reference_loglik(fitted) == pytest.approx(fit.log_likelihood.item(), abs=1e-9)
    assert reference_loglik(model) == before < fit.log_likelihood
    assert fitted(x[:3].to(dtype) + 0.01).mean.dtype == dtype


def test_to_model_on_a_boundary_can_be_trained_further(dataset):
    fit = bvm.mle(published.spatial(dataset("s100"), 0.5).double())
    fitted = fit.to_model()
    assert all(parameter.isfinite().all() for parameter in fitted.parameters())
    assert reference_loglik(fitted) == pytest.approx(fit.log_likelihood.item(), abs=1e-6)


@pytest.mark.parametrize("told_by", ["prior", "values"])
@pytest.mark.parametrize("long_first", [True, False])
def test_like_terms_keep_the_roles_that_the_user_gave_them(long_first, told_by):
    x = torch.linspace(0, 10, 70, dtype=F64)
    noise = torch.randn(70, dtype=F64, generator=torch.Generator().manual_seed(0))
    y = 5 * torch.sin(0.4 * x) + 0.4 * torch.sin(5 * x) + 0.4 * torch.cos(3.1 * x) + 0.1 * noise
    terms = [scaled(kernels.RBFKernel()) for _ in range(2)]
    for term, guess in zip(terms, (4.0, 0.4) if long_first else (0.4, 4.0), strict=True):
        if told_by == "prior":
            term.base_kernel.register_prior("prior", priors.LogNormalPrior(math.log(guess), 0.5), "lengthscale")
        else:
            term.base_kernel.lengthscale = guess
    fit = bvm.mle(PlainGP(x, y, kernels.AdditiveKernel(*terms), means.ZeroMean()))
    first, second = (term.base_kernel.lengthscale.item() for term in fit.to_model().covar_module.kernels)
    assert first > 4 * second if long_first else second > 4 * first


def test_of_two_like_terms_each_takes_the_role_that_its_prior_names():
    x = torch.linspace(0, 10, 150, dtype=F64)
    y = 3 * (0.7 * x).sin() + 0.5 * (9 * x).sin() + 0.1 * published.normals(150)
    for lengths in ((3.0, 0.2), (0.2, 3.0)):
        model = PlainGP(x, y, scaled(kernels.RBFKernel()) + scaled(kernels.RBFKernel()), means.ZeroMean()).double()
        names = [f"covar_module.kernels.{i}.base_kernel.lengthscale" for i in (0, 1)]
        prior = {
            name: torch.distributions.LogNormal(math.log(each), 0.4) for name, each in zip(names, lengths, strict=True)
        }
        fit = bvm.mle(bvm.Problem(model, prior=prior))
        assert (fit.natural[[2, 4]] / fit.natural.new_tensor(lengths)).log().abs().max() < 0.7
