"""The theorem's conditions and constants against high-precision values, closed forms and brute force."""

import math

import pytest
import torch
from gpytorch import kernels, means
from torch.distributions import MultivariateNormal

import torchbvm as bvm
from scripts.paper_model import paper_problem
from tests.diagnostics.cases import two_like_terms, unknown_mean
from tests.inference.published import X, drawn, five_points, known_noise, normals
from tests.model.oracles import assert_near, built
from tests.zoo import F64, PlainGP, scaled

ROUGH = MultivariateNormal(0 * X, (-2 * (X[:, None] - X).abs()).exp())
SMOOTH = MultivariateNormal(0 * X, (-5 * (X[:, None] - X).square()).exp() + 0.01 * torch.eye(5, dtype=F64))


def run(problem, truth=None, sizes=None, **options):
    return bvm.assumptions(problem, truth, sizes, progress=False, **options)


def test_the_constants_of_a_wrong_model_on_five_points():
    found = run(five_points(), ROUGH, [5], radius=0.5, g=0.5)
    expected = {"theta": 22.9462338, "a_squared": 1.240269624, "rho": 1.319692603, "nu0_squared": 1.808382152}
    expected |= {"omega": 2.288252071, "delta": 1.154275754, "b": 0.01865877997}
    assert {name: getattr(found, name).item() for name in expected} == pytest.approx(expected, rel=1e-8)
    assert (5 * found.least_information[0]).tolist() == pytest.approx([0.004549834979, 0.00564302212], rel=1e-8)
    assert found.conditions["locality"].holds is False
    assert found.conditions["eigenvalues"].holds is None


def test_the_matrices_of_a_right_model_on_five_points():
    found = run(five_points(), SMOOTH, [5])
    for bounds in (found.central_eigenvalues, found.truth_eigenvalues):
        assert bounds[0].tolist() == pytest.approx([0.03389575693, 2.65706028], rel=1e-8)
    assert found.central_derivative_norms[0].tolist() == pytest.approx(
        [0.09549169791, 0.01110376831, 0.002223163135], rel=1e-5
    )
    # Over Θ, all are at their most extreme at the least precision, 1.
    halves = (X[:, None] - X).square() / 2
    norms = [torch.linalg.matrix_norm((-halves).exp() * halves**order, 2).item() for order in (1, 2, 3)]
    assert found.derivative_norms[0].tolist() == pytest.approx(norms, rel=1e-3)
    assert_near(found.eigenvalues[0], 0.01 + torch.linalg.eigvalsh((-halves).exp())[[0, -1]], 1e-9)


def papers(design, sizes=(50, 100, 200)):
    problem = paper_problem(least=3.0)
    return run(problem, problem.model_at(problem.to_natural(problem.theta)), sizes, design=design)


def test_the_papers_own_experiment_breaks_the_eigenvalue_bound():
    found = papers("uniform")
    assert found.growth(found.central_eigenvalues[:, 1]).item() == pytest.approx(1, abs=0.1)
    assert [found.conditions[name].holds for name in ("eigenvalues", "information", "existence")] == [
        False,
        False,
        True,
    ]
    assert "fails: the greatest eigenvalue grows as n^" in str(found)


def test_an_expanding_domain_does_not():
    found = papers(lambda n, _: (torch.arange(n) + 0.5) / 50, (100, 200, 400))
    # The greatest eigenvalue tends to the spectral density at zero.
    assert found.central_eigenvalues[-1, 1].item() == pytest.approx(50 * math.sqrt(2 * math.pi / 10), rel=0.01)
    assert all(found.conditions[name].holds for name in ("eigenvalues", "information", "identifiability"))
    assert "slowing down" in found.conditions["derivatives"].reason
    assert (found.omega.diff() < 0).all()
    assert papers("expanding").conditions["eigenvalues"].holds is not False


def test_a_mean_alone_has_a_gaussian_score_and_an_exact_parabola():
    found = run(unknown_mean(), sizes=[20])
    values = [each.item() for each in (found.nu0_squared, found.omega, found.delta, found.b, found.separation)]
    assert values == pytest.approx([1, 0, 0, 0.5, 2], abs=1e-6)
    assert "no evidence" in str(found)


def test_replicates_of_a_scale_have_a_chi_square_score():
    x, y = torch.arange(6, dtype=F64), normals(5, 6)
    model = PlainGP(x, y, scaled(kernels.RBFKernel()), means.ZeroMean(), known_noise(x, 1.0)).double()
    model.covar_module.base_kernel.lengthscale, model.likelihood.noise_covar.noise = 0.01, 0 * x
    found = run(bvm.Problem(model, fixed="covar_module.base_kernel"), sizes=[6], g=1.0)
    u = math.sqrt(2 / 30)
    assert (found.rho.item(), found.nu0_squared.item()) == pytest.approx((u, 30 * (-u - math.log1p(-u))), rel=1e-7)
    assert_near(found.least_information[0], torch.tensor([0.5, 0.5], dtype=F64), 1e-9)


def test_the_subgaussian_constant_of_several_parameters_against_simulated_scores():
    x, y = drawn(10, 0.2)
    problem = bvm.Problem(PlainGP(x, y, scaled(kernels.RBFKernel()), likelihood=known_noise(y, 0.1)))
    truth = MultivariateNormal(x.square(), (-3 * (x[:, None] - x).abs()).exp())
    found, theta = run(problem, truth, [10], g=0.3), bvm.information(problem, truth=truth).theta
    targets = truth.mean + normals(200_000, 10) @ truth.scale_tril.T

    def log_likelihoods(point):
        mean, covariance = problem.moments(point)
        return MultivariateNormal(mean[0], covariance[0]).log_prob(targets)

    scores = (
        torch.stack([log_likelihoods(theta + h) - log_likelihoods(theta - h) for h in 1e-5 * torch.eye(3, dtype=F64)])
        / 2e-5
    )
    scores = scores - scores.mean(1, keepdim=True)
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(scores.cov()), scores, upper=False)
    terms = (0.3 * torch.nn.functional.normalize(normals(150, 3, seed=1)) @ whitened).exp()
    means_, best = terms.mean(1).max(0)
    error = 2 / 0.09 * terms[best].std() / means_ / math.sqrt(len(targets))
    assert abs(found.nu0_squared - 2 / 0.09 * means_.log()) < 4 * error < 0.1
    assert found.nu0_squared < 1 / (1 - 0.3 * found.rho)


@pytest.mark.parametrize("name", ["multitask_with_gaps", "replicates_with_different_gaps", "bessel", "botorch_default"])
def test_any_model_at_its_own_size(name):
    problem = built(name)[2]
    found = run(problem)
    covariance = problem.moments(bvm.mle(problem).theta).covariance
    assert_near(found.truth_eigenvalues[-1], found.central_eigenvalues[-1], 1e-4)
    assert found.central_eigenvalues[-1, 1] <= torch.linalg.eigvalsh(covariance).max() * (1 + 1e-4)
    assert (found.eigenvalues[:, 1] >= found.central_eigenvalues[:, 1]).all()
    assert f"{found.sizes[-1]}  power of n" in str(found)


def test_a_central_point_on_the_boundary_is_named():
    white = MultivariateNormal(0 * X, torch.eye(5, dtype=F64))
    found = run(five_points(), white, [5])
    assert found.conditions["existence"].holds is False
    assert "θ* is on the boundary for covar_module.lengthscale" in found.conditions["existence"].reason
    assert found.omega.isnan().all()


def test_a_flat_direction_is_not_identifiable():
    found = run(PlainGP(*drawn(20, 0.1), scaled(scaled(kernels.RBFKernel()))))
    assert [found.conditions[name].holds for name in ("identifiability", "information")] == [False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": MultivariateNormal(torch.zeros(3), torch.eye(3))}, r"shape \(3,\), but the targets"),
        ({"truth": ROUGH, "design": "uniform"}, "own inputs only"),
        ({"sizes": [9]}, "only 5 observations"),
        ({"sizes": [10**7], "design": "uniform"}, "GiB"),
        ({"radius": 0}, "radius must be a positive"),
        ({"g": "far"}, "g must be a positive"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(bvm.Error, match=message):
        run(five_points(), **options)


def test_two_like_terms_are_not_identifiable():
    found = run(two_like_terms(), sizes=[80])
    assert found.conditions["identifiability"].holds is False
    assert abs(found.b) < 1e-4


def test_reml_has_the_eigenvalues_of_the_observations():
    model = PlainGP(*drawn(20, 0.1), scaled(kernels.RBFKernel()))
    found = run(bvm.Problem(model, likelihood="reml"), sizes=[40, 80], design=lambda n, _: torch.arange(n) / 5)
    assert found.conditions["eigenvalues"].holds
