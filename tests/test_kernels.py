"""Our kernels under GPyTorch's own test case, against their formulas, and in a diagnosis."""

import functools
import math
import unittest

import pytest
import scipy.special
import torch
from gpytorch import means
from gpytorch.kernels import MaternKernel
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

import torchbvm as bvm
from tests.inference.published import drawn, known_noise
from tests.zoo import F64, PlainGP, reference_loglik, scaled
from torchbvm import kernels

KERNELS = {
    "matern_half_integer": functools.partial(kernels.ProductMaternKernel, 1.5),
    "matern_any": functools.partial(kernels.ProductMaternKernel, 1.3),
    "matern_learned": functools.partial(kernels.ProductMaternKernel, 1.3, True),
    "multiquadric": kernels.InverseMultiquadricKernel,
    "askey": kernels.AskeyKernel,
    "wendland": kernels.WendlandKernel,
    "brownian": kernels.BrownianKernel,
    "sobolev": functools.partial(kernels.SobolevKernel, 2),
}


@pytest.mark.parametrize("name", KERNELS)
def test_gpytorchs_own_case(name, device):
    class Case(BaseKernelTestCase, unittest.TestCase):
        def create_kernel_no_ard(self, **options):
            return KERNELS[name](**options)

        def create_kernel_ard(self, num_dims, **options):
            return KERNELS[name](ard_num_dims=num_dims, **options)

    methods = unittest.TestLoader().getTestCaseNames(Case)
    assert len(methods) > 10
    for method in methods:
        if device.type == "cpu" or "device" not in method:
            getattr(Case(method), method)()


def with_lengthscale(kernel, value):
    return kernel.double().initialize(lengthscale=torch.tensor(value, dtype=F64))


@pytest.mark.parametrize("nu", [0.25, 0.5, 0.8, 1.3, 2.0, 3.5, 7.5, 20.2])
def test_the_matern_correlation_is_the_bessel_formula(nu):
    r = torch.cat([torch.logspace(-9, 1, 200, dtype=F64), torch.tensor([1e3], dtype=F64)])
    u = math.sqrt(2 * nu) * r / 0.5
    expected = 2 ** (1 - nu) / math.gamma(nu) * u**nu * torch.tensor(scipy.special.kv(nu, u.cpu().numpy()))
    kernel = with_lengthscale(kernels.ProductMaternKernel(nu), 0.5)
    torch.testing.assert_close(kernel(r, r.new_zeros(1)).to_dense()[:, 0], expected, rtol=0, atol=5e-12)
    assert (kernel(r, diag=True) == 1).all()


@pytest.mark.parametrize(("nu", "columns", "distance"), [(2.5, 1000, 0.05), (7.5, 60, 0.45), (24.5, 1, 200.0)])
def test_float32_suffices_for_many_columns_and_far_points(nu, columns, distance):
    u, origin = math.sqrt(2 * nu) * distance, torch.zeros(1, columns)
    expected = (2 ** (1 - nu) / math.gamma(nu) * u**nu * scipy.special.kv(nu, u)) ** columns
    found = kernels.ProductMaternKernel(nu).initialize(lengthscale=1.0)(origin, origin + distance).to_dense()
    assert (found.item(), found.dtype) == (pytest.approx(expected, rel=1e-4), torch.float32)


def test_the_derivative_in_the_smoothness():
    kernel = with_lengthscale(kernels.ProductMaternKernel(1.3, learn_nu=True), 0.5)
    raw = kernel.raw_nu_constraint.inverse_transform(torch.tensor(1.3, dtype=F64))
    kernel.initialize(raw_nu=raw)
    value = kernel(torch.tensor([0.3], dtype=F64), torch.zeros(1, dtype=F64)).to_dense().sum()
    slope = torch.autograd.grad(value, kernel.raw_nu)[0] / torch.autograd.grad(kernel.nu.sum(), kernel.raw_nu)[0]
    assert (value.item(), slope.item()) == pytest.approx((0.7039748248, 0.09807461817), rel=1e-8)


def test_it_is_a_product_of_gpytorchs_matern_kernels():
    x = torch.rand(9, 2, dtype=F64)
    parts = [with_lengthscale(MaternKernel(2.5, active_dims=[i]), [[scale]]) for i, scale in enumerate((0.3, 2.0))]
    ours = with_lengthscale(kernels.ProductMaternKernel(2.5, ard_num_dims=2), [[0.3, 2.0]])
    torch.testing.assert_close(ours(x).to_dense(), parts[0](x).to_dense() * parts[1](x).to_dense())


@pytest.mark.parametrize("name", KERNELS)
def test_valid_in_twelve_dimensions_and_for_any_inputs(name):
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 0.5], dtype=F64)] * 12)[::4]
    kernel = KERNELS[name]().double()
    kernel = with_lengthscale(kernel, 1.0) if kernel.has_lengthscale else kernel
    for x in (corners[:256] if "matern" in name else corners, 2 * torch.randn(100, 2, dtype=F64)):
        values = torch.linalg.eigvalsh(kernel(x).to_dense().detach())
        assert values[0] >= -1e-11 * values[-1]


def test_the_plain_askey_function_would_not_be():
    corners = torch.cartesian_prod(*[torch.tensor([0.0, 0.5], dtype=F64)] * 12)
    # The corners are a group, so its characters are the eigenvectors.
    row = with_lengthscale(kernels.AskeyKernel(), 1.0)(corners, corners[:1]).to_dense()[:, 0]
    characters = torch.stack([(-1) ** (corners[:, :k] > 0).sum(1) for k in range(13)]).double()
    assert (characters @ (1 - corners.norm(dim=1)).clamp_min(0).square()).min().item() == pytest.approx(
        -0.2869174515, rel=1e-8
    )
    assert (characters @ row).min() > 0


@pytest.mark.parametrize("name", KERNELS)
def test_a_diagnosis(name):
    x, y = drawn(25, 0.2)
    kernel = KERNELS[name]()
    model = PlainGP(
        x + 0.1, y, scaled(kernel) if kernel.has_lengthscale else kernel, means.ZeroMean(), known_noise(y, 0.1)
    ).double()
    fixed = ["covar_module.base_kernel.lengthscale", "covar_module.outputscale"] if name == "matern_learned" else ()
    report = bvm.diagnose(bvm.Problem(model, fixed=fixed), progress=False)
    assert report.problem.route == "recorded"
    assert report.posterior.converged
    assert report.mle.log_likelihood.item() == pytest.approx(reference_loglik(report.mle.to_model()), rel=1e-7)


def test_dicekrigings_branin_fit(dataset):
    data = dataset("branin16")
    kernel = scaled(kernels.ProductMaternKernel(2.5, ard_num_dims=2))
    model = PlainGP(
        torch.stack([data["x1"], data["x2"]], 1), data["y"], kernel, likelihood=known_noise(data["y"], 1.0)
    ).double()
    model.likelihood.noise_covar.noise = 0 * data["y"]
    fit = bvm.mle(bvm.Problem(model, prior={"covar_module.base_kernel": bvm.Box(1e-3, 2.0)}))
    assert fit.natural.tolist() == pytest.approx([306.5783, 145556.6, 0.8254355, 2.0], rel=2e-6)
    assert fit.log_likelihood.item() == pytest.approx(-81.057643, abs=1e-6)
    assert fit.at_boundary.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda: kernels.ProductMaternKernel(0.0),
        lambda: kernels.InverseMultiquadricKernel(-1),
        lambda: kernels.SobolevKernel(0),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(bvm.ArgumentError, match="must be"):
        make()
