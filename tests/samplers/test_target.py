"""The density that samplers see is the posterior, exactly, whatever the change of variables."""

import pytest
import torch
from gpytorch import kernels, likelihoods, means
from torch.distributions import Laplace

import torchbvm as bvm
from tests.model.more_models import plain
from tests.model.oracles import assert_near, built, differences, wobble
from tests.zoo import scaled
from torchbvm.inference.target import PosteriorTarget
from torchbvm.model.locations import locations

NAMES = [
    "rbf_ard_priors",
    "matern32_linear_mean",
    "closure_priors",
    "multitask_with_gaps",
    "replicated_targets",
    "batch_of_models",
    "bounded_mean_and_upper_bound",
    "item_branch",
]
PROBLEMS = {name: lambda name=name: built(name)[2] for name in NAMES} | {
    "no_mean": lambda: bvm.Problem(plain(), fixed="mean_module"),
    "only_a_mean": lambda: bvm.Problem(plain(), fixed=["likelihood", "covar_module"]),
    "tight_box": lambda: bvm.Problem(plain(), prior={"mean_module": bvm.Box(1.0, 1.2)}),
    "laplace_prior": lambda: bvm.Problem(plain(), "natural", prior={"mean_module": Laplace(3.0, 2.0)}),
}


def the_only(points):
    """The data set of each."""
    return torch.zeros(len(points), dtype=torch.long)


@pytest.mark.parametrize("name", PROBLEMS)
def test_density_jacobian_and_gradient(name):
    problem = PROBLEMS[name]()
    target = PosteriorTarget(problem)
    peak = target.landmarks.peaks
    v = peak.centres[0, 0] + wobble(3, len(problem.names)) @ peak.factors[0, 0].T.clamp(-0.5, 0.5)
    log_density, theta, log_slope = target.evaluate(v, the_only(v))
    assert_near(log_density - log_slope, problem.log_likelihood(theta) + problem.log_prior(theta), 1e-9)
    jacobian = differences(lambda points: target.evaluate(points, the_only(points)).theta, v[0])
    assert log_slope[0].item() == pytest.approx(jacobian.slogdet().logabsdet.item(), abs=1e-5)
    value, gradient = target.value_and_gradient(v, the_only(v))
    assert_near(value, log_density, 1e-10)
    assert_near(
        gradient[1], differences(lambda points: target.evaluate(points, the_only(points)).log_density, v[1]), 1e-5
    )


def test_a_mean_becomes_standard_normal_whatever_the_outputscale():
    target = PosteriorTarget(bvm.Problem(plain(), prior={"mean_module": torch.distributions.Normal(2.0, 5.0)}))
    v = target.landmarks.peaks.centres[0, 0].repeat(3, 1)
    v[:, 1], v[:, 2] = 1.5, v[:, 2] + torch.tensor([-0.5, 0.0, 0.5])
    assert target.value_and_gradient(v, the_only(v))[1][:, 1].tolist() == pytest.approx([-1.5] * 3, abs=0.02)


class SaturatingMean(means.ConstantMean):
    def forward(self, x):
        return super().forward(x).clamp(-20, 20)


class ProductMean(means.LinearMean):
    def forward(self, x):
        return (x @ self.weights)[..., 0] * (3 + self.bias)


@pytest.mark.parametrize(
    ("mean", "count"), [(means.LinearMean(1), 2), (means.ZeroMean(), 0), (SaturatingMean(), 0), (ProductMean(1), 0)]
)
def test_only_a_mean_that_is_linear_everywhere_is_standardised(mean, count):
    model = plain(scaled(kernels.RBFKernel()), mean=mean, likelihood=likelihoods.GaussianLikelihood())
    assert len(locations(bvm.Problem(model)).indices) == count
