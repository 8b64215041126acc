"""Which prior is in force, its Jacobian and its normalisation."""

import math

import pytest
import scipy.stats
import torch
from gpytorch import constraints, kernels, likelihoods, priors
from torch import distributions

import torchbvm as bvm
from tests.model.more_models import plain
from tests.model.oracles import assert_near, built, differences, moved
from tests.zoo import F64, ZOO, scaled

NOISE, LENGTH = "likelihood.noise", "covar_module.lengthscale"
OTHERS = ["likelihood", "mean_module"]


def lengthscale_problem(registered=None, closure="lengthscale", d=1, constraint=None, fixed=(), **options):
    kernel = kernels.RBFKernel(ard_num_dims=d, lengthscale_constraint=constraint)
    if registered is not None:
        kernel.register_prior("its_prior", registered, closure)
    return bvm.Problem(plain(kernel, n=8, d=d), fixed=[*OTHERS, *fixed], **options)


def total_mass(problem):
    """Of a prior on one positive parameter, by the midpoint rule on a logarithmic grid."""
    lower, upper = problem.priors.support[:, 0].clamp(1e-14, 1e9).log().tolist()
    edges = torch.linspace(lower, upper, 40_001, dtype=F64).exp()[:, None]
    density = problem.log_prior(problem.from_natural((edges[1:] * edges[:-1]).sqrt())).exp()
    return float(density @ problem.from_natural(edges)[:, 0].diff().abs())


def root(kernel):
    return kernel.lengthscale.sqrt()


CASES = {
    "default": {},
    "box": {"prior": {LENGTH: bvm.Box(0.1, 2.0)}},
    "box_cut": {"prior": {LENGTH: bvm.Box(0.1, 2.0)}, "constraint": constraints.GreaterThan(0.5)},
    "given": {"prior": {LENGTH: distributions.HalfNormal(1.0)}},
    "given_normal": {"prior": {LENGTH: distributions.Normal(0.5, 1.0)}},
    "registered": {"registered": priors.GammaPrior(3.0, 6.0)},
    "registered_cut": {"registered": priors.LogNormalPrior(0.0, 1.0), "constraint": constraints.Interval(0.5, 2.0)},
    "uniform": {"registered": priors.UniformPrior(0.2, 0.9)},
    "root": {"registered": priors.HalfNormalPrior(1.0), "closure": root},
    "root_normal": {"registered": priors.NormalPrior(0.0, 1.0), "closure": root},
    "root_cut": {
        "registered": priors.HalfNormalPrior(1.0),
        "closure": root,
        "constraint": constraints.GreaterThan(0.5),
    },
    "root_uniform": {"registered": priors.UniformPrior(0.5, 2.0), "closure": root},
    "reciprocal": {"registered": priors.GammaPrior(3.0, 2.0), "closure": lambda m: 1 / m.lengthscale},
    "transform": {"registered": priors.NormalPrior(0.0, 1.0, transform=torch.log)},
    "raw": {"registered": priors.NormalPrior(0.0, 1.0), "closure": "raw_lengthscale"},
}


@pytest.mark.parametrize("coordinates", ["log", "natural", "precision"])
@pytest.mark.parametrize("case", CASES)
def test_the_prior_integrates_to_one(case, coordinates):
    problem = lengthscale_problem(**CASES[case], coordinates=coordinates)
    assert problem.priors.normalised
    assert total_mass(problem) == pytest.approx(1, abs=2e-6)


def test_a_density_is_of_the_natural_value():
    problem = lengthscale_problem(priors.GammaPrior(3.0, 6.0))
    expected = scipy.stats.gamma(3, scale=1 / 6).logpdf(0.4) + math.log(0.4)
    assert problem.log_prior([math.log(0.4)]).item() == pytest.approx(expected, rel=1e-12)


def test_a_transform_makes_a_change_of_variable():
    problem = lengthscale_problem(priors.NormalPrior(0.0, 1.0, transform=torch.log))
    assert problem.log_prior([0.3]).item() == pytest.approx(scipy.stats.norm.logpdf(0.3), rel=1e-12)


@pytest.mark.parametrize(("coordinates", "width"), [("log", math.log(4)), ("natural", 1.5), ("precision", 3.75)])
def test_a_box_is_flat_in_the_coordinates_and_replaces_a_registered_prior(coordinates, width):
    prior = {LENGTH: bvm.Box(0.5, 2.0)}
    problem = lengthscale_problem(priors.GammaPrior(3.0, 6.0), prior=prior, coordinates=coordinates)
    values = problem.log_prior(problem.from_natural([[0.49], [0.5], [1.3], [2.0], [2.01]]))
    assert values.tolist() == pytest.approx([-math.inf, *[-math.log(width)] * 3, -math.inf], rel=1e-12)
    assert problem.priors.descriptions() == ["flat on [0.5, 2]"]
    assert not problem.priors.invented.any()


def test_the_most_specific_name_wins():
    prior = {
        "covar_module": bvm.Box(0.1, 9.0),
        "covar_module.base_kernel.lengthscale[1]": distributions.HalfNormal(2.0),
        "covar_module.base_kernel.lengthscale": bvm.Box(torch.tensor([1.0, 2.0, 3.0]), 5.0),
    }
    assert bvm.Problem(built("rbf_ard_priors")[0], prior=prior).priors.descriptions() == [
        "LogNormal(-2.5, 1)",
        "Normal(0, 2)",
        "flat on [0.1, 9]",
        "flat on [1, 5]",
        "HalfNormal(2)",
        "flat on [3, 5]",
    ]


def test_registered_priors_match_scipy_and_a_shared_object_serves_both_parameters():
    model, _, _ = built("rbf_ard_priors")
    problem = bvm.Problem(model, coordinates="natural")
    noise, constant, *rest = problem.theta.tolist()
    noise_prior = scipy.stats.lognorm(1, scale=math.exp(-2.5))
    expected = noise_prior.logpdf(noise) - noise_prior.logsf(1e-4) + scipy.stats.norm(0, 2).logpdf(constant)
    expected += scipy.stats.gamma(2, scale=0.5).logpdf(rest).sum()
    assert problem.log_prior(problem.theta).item() == pytest.approx(expected, rel=1e-12)


def test_a_reused_kernel_has_its_prior_once():
    base = kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(3.0, 6.0))
    problem = bvm.Problem(plain(scaled(base) + scaled(base)))
    assert sum(description.count("Gamma") for description in problem.priors.descriptions()) == 1


def test_a_frozen_parameter_loses_its_prior():
    assert built("frozen_noise")[2].priors.default.all()


def test_a_prior_that_gpytorch_discards_is_reported_as_the_default():
    problem = bvm.Problem(plain(kernels.RQKernel(alpha_prior=priors.GammaPrior(2.0, 2.0))))
    assert "(default)" in problem.priors.descriptions()[problem.names.index("covar_module.alpha")]


def test_priors_on_a_root_and_a_ratio_get_their_joint_jacobian():
    problem = bvm.Problem(ZOO["closure_priors"](), coordinates="natural", fixed=["mean_module"])
    noise, scale, length = problem.theta.tolist()
    expected = (
        scipy.stats.halfnorm(scale=0.5).logpdf(noise**0.5)
        + scipy.stats.lognorm(1.5, scale=math.exp(2)).logpdf(scale / noise)
        + scipy.stats.gamma(3, scale=1 / 6).logpdf(length)
        - math.log(2 * noise**1.5)
        - scipy.stats.halfnorm(scale=0.5).logsf(problem.priors.constraints[0, 0].item() ** 0.5)
    )
    assert problem.log_prior(problem.theta).item() == pytest.approx(expected, rel=1e-12)
    assert not problem.priors.default.any()
    assert not problem.priors.normalised  # the mass of a prior on a ratio is not worked out


@pytest.mark.parametrize("name", ["closure_priors", "rbf_ard_priors", "botorch_multitask", "botorch_kronecker"])
def test_derivatives_of_the_prior(name):
    problem = built(name)[2]
    theta = problem.from_natural(moved(problem)[0])

    def gradients(points):
        points = points.detach().requires_grad_()
        return torch.autograd.grad(problem.log_prior(points).sum(), points)[0]

    assert_near(gradients(theta), differences(problem.log_prior, theta), 1e-7)
    assert_near(torch.autograd.functional.hessian(problem.log_prior, theta), differences(gradients, theta), 1e-7)


def test_a_prior_on_a_ratio_alone_is_a_penalty():
    model = plain()
    model.register_prior(
        "ratio", priors.NormalPrior(0.0, 1.0), lambda m: m.covar_module.outputscale / m.likelihood.noise
    )
    problem = bvm.Problem(model)
    values = problem.log_prior(problem.from_natural([[1.0, 0.0, 1.0, 1.0], [0.5, 0.0, 1.5, 1.0]]))
    assert (values[0] - values[1]).item() == pytest.approx(4.0, rel=1e-12)
    assert "penalty" in problem.priors.descriptions()[0]
    assert not problem.priors.normalised


@pytest.mark.parametrize("options", [{"fixed": [f"{LENGTH}[0]"]}, {"prior": {f"{LENGTH}[0]": bvm.Box(1.0, 2.0)}}])
def test_a_derived_prior_keeps_its_jacobian_on_the_remaining_elements(options):
    problem = lengthscale_problem(priors.HalfNormalPrior(1.0), root, d=2, coordinates="natural", **options)
    expected = scipy.stats.halfnorm.logpdf(0.5) - math.log(2 * 0.5)
    assert problem.log_prior([1.5, 0.25][-len(problem.names) :]).item() == pytest.approx(expected, rel=1e-12)


def test_a_bounded_derived_prior_bounds_the_parameter_and_never_widens_it():
    assert_near(lengthscale_problem(priors.UniformPrior(0.5, 2.0), root).priors.support[:, 0], [0.25, 4.0], 1e-12)
    kernel = kernels.RBFKernel(lengthscale_prior=priors.UniformPrior(1.0, 8.0))
    kernel.register_prior("second", priors.UniformPrior(0.5, 2.0), root)
    assert_near(bvm.Problem(plain(kernel), fixed=OTHERS).priors.support[:, 0], [1.0, 4.0], 1e-12)


@pytest.mark.parametrize("by_default_argument", [False, True])
def test_a_closure_that_captured_the_model_reads_the_copy(by_default_argument):
    kernel = kernels.RBFKernel()

    def with_default(captured):
        return lambda _, held=captured: held.lengthscale

    closure = with_default(kernel) if by_default_argument else lambda _: kernel.lengthscale
    kernel._priors["captured"] = (priors.GammaPrior(3.0, 6.0), closure, None)
    assert bvm.Problem(plain(kernel), fixed=OTHERS).priors.descriptions() == ["Gamma(3, 6)"]


@pytest.mark.parametrize("prior", [priors.UniformPrior(0.2, 0.9), priors.LogNormalPrior(0, 1), priors.GammaPrior(2, 1)])
def test_outside_the_support_is_minus_infinity(prior):
    values = lengthscale_problem(prior, coordinates="natural").log_prior([[-1.0], [math.nan], [0.5]])
    assert values[:2].tolist() == [-math.inf] * 2
    assert values[2].isfinite()


def test_a_smoothed_box_acts_on_each_element_and_not_across_the_batch():
    prior = priors.SmoothedBoxPrior(0.1, 1.0, 0.1)
    problem = lengthscale_problem(prior, d=3, fixed=[f"{LENGTH}[0]"], coordinates="natural")
    points = torch.tensor([[0.5, 1.2], [1.1, 0.05]], dtype=F64)
    assert_near(problem.log_prior(points), prior.double().log_prob(points), 1e-12)


def test_a_given_distribution_is_copied_and_may_have_a_value_for_each_element():
    prior = distributions.LogNormal(torch.tensor([0.0, 1.0]), torch.tensor([1.0, 2.0]))
    problem = lengthscale_problem(d=2, prior={LENGTH: prior})
    expected = scipy.stats.norm([0, 1], [1, 2]).logpdf([0.25, -0.5]).sum()
    assert problem.log_prior([0.25, -0.5]).item() == pytest.approx(expected, rel=1e-12)
    assert prior.loc.dtype == torch.float32


def test_a_joint_prior_on_a_whole_tensor():
    problem = lengthscale_problem(
        priors.MultivariateNormalPrior(torch.ones(2), torch.eye(2) + 1), d=2, coordinates="natural"
    )
    points = [[0.5, 1.2], [2.0, 0.1]]
    assert_near(
        problem.log_prior(points), scipy.stats.multivariate_normal([1, 1], [[2, 1], [1, 2]]).logpdf(points), 1e-7
    )
    assert problem.priors.descriptions() == ["MultivariateNormal"] * 2
    assert not problem.priors.normalised


def test_lkj_counts_the_correlations_once_and_rejects_only_the_bad_item():
    model = ZOO["multitask_kronecker"]()
    prior = priors.LKJCovariancePrior(2, 3.0, priors.GammaPrior(2.0, 1.0))
    model.covar_module.task_covar_module.register_prior("lkj", prior, lambda m: m._eval_covar_matrix())
    problem = bvm.Problem(model, coordinates="natural", fixed=[*OTHERS, "covar_module.data_covar_module"])

    def expected(first, second, *variances):
        deviations = [math.sqrt(first**2 + variances[0]), math.sqrt(second**2 + variances[1])]
        return 2 * math.log(1 - (first * second / math.prod(deviations)) ** 2) + sum(
            math.log(s) - s for s in deviations
        )

    points = [[0.5, 0.4, 0.3, 0.2], [1.0, -0.7, 0.1, 0.6], [0.0, 0.0, -1.0, 1.0]]
    values = problem.log_prior(points)
    assert (values[0] - values[1]).item() == pytest.approx(expected(*points[0]) - expected(*points[1]), rel=1e-10)
    assert values[2] == -math.inf
    assert_near(problem.log_prior(points[:2]), values[:2], 1e-12)


def test_the_task_prior_of_a_multitask_likelihood():
    model = ZOO["multitask_kronecker"]()
    prior = priors.LKJCovariancePrior(2, 2.0, priors.GammaPrior(2.0, 1.0))
    model.likelihood = likelihoods.MultitaskGaussianLikelihood(2, rank=1, task_prior=prior)
    problem = bvm.Problem(model)
    assert "LKJCovariance" in problem.priors.descriptions()[0]
    assert problem.log_prior(problem.theta).isfinite()


def test_a_prior_far_beyond_the_default_box_is_searched():
    lower, upper = lengthscale_problem(prior={LENGTH: distributions.Pareto(1e6, 1.0)}).priors.search_box[:, 0]
    assert lower == 1e6 < upper < math.inf
