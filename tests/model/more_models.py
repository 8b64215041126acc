"""Models beyond the zoo: `RECORDABLE` ones, and `UNRECORDABLE` ones whose code leaves torch."""

import math
import warnings

import scipy.special
import torch
from gpytorch import constraints, kernels, likelihoods, means
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import DiagLinearOperator

from tests.zoo import F64, HadamardGP, MultitaskGP, PlainGP, sample_data, scaled, seeded, two_outputs

RECORDABLE, UNRECORDABLE = {}, {}


def into(table):
    def register(build):
        def in_float64():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return build().double()

        in_float64.__name__ = build.__name__
        table[build.__name__] = seeded(in_float64)
        return table[build.__name__]

    return register


def plain(kernel=None, n=20, d=1, **parts):
    """A float64 model on fixed data, by default the tutorial's."""

    def build():
        return PlainGP(*sample_data(n, d), scaled(kernels.RBFKernel()) if kernel is None else kernel, **parts).double()

    return seeded(build)()


def _add_kernel(name, make, d):
    def build():
        return PlainGP(*sample_data(20, d), make())

    build.__name__ = name
    into(RECORDABLE)(build)


_add_kernel("newton_girard", lambda: kernels.NewtonGirardAdditiveKernel(kernels.RBFKernel(ard_num_dims=3), 3, 2), 3)
_add_kernel("random_features", lambda: scaled(kernels.RFFKernel(num_samples=6, num_dims=2)), 2)
_add_kernel("cosine", lambda: scaled(kernels.CosineKernel()), 1)
_add_kernel("piecewise_polynomial", lambda: scaled(kernels.PiecewisePolynomialKernel(q=2, ard_num_dims=2)), 2)
_add_kernel("arc", lambda: scaled(kernels.ArcKernel(kernels.MaternKernel(nu=2.5), ard_num_dims=2)), 2)
_add_kernel("constant_times_rq", lambda: kernels.ConstantKernel() * kernels.RQKernel(ard_num_dims=2), 2)
_add_kernel("periodic_ard", lambda: scaled(kernels.PeriodicKernel(ard_num_dims=2)), 2)
_add_kernel("spectral_delta", lambda: scaled(kernels.SpectralDeltaKernel(num_dims=1, num_deltas=3)), 1)
_add_kernel("matern12", lambda: scaled(kernels.MaternKernel(nu=0.5)), 1)
_add_kernel("reused_kernel", lambda: scaled(base := kernels.RBFKernel()) + scaled(base * kernels.LinearKernel()), 1)


@into(RECORDABLE)
def cylindrical():
    x, y = sample_data(20, 2)
    return PlainGP(0.6 * x, y, scaled(kernels.CylindricalKernel(3, kernels.MaternKernel(nu=2.5))))


@into(RECORDABLE)
def regular_grid():
    x = torch.arange(24, dtype=F64)
    return PlainGP(x, x.sin() + 0.2 * torch.randn(24, dtype=F64), scaled(kernels.MaternKernel(nu=1.5)))


@into(RECORDABLE)
def coregionalisation():
    kernel = kernels.LCMKernel([kernels.RBFKernel(), kernels.MaternKernel(nu=1.5)], num_tasks=2, rank=1)
    mean = means.MultitaskMean(means.ConstantMean(), num_tasks=2)
    return MultitaskGP(*two_outputs(10), kernel, mean, likelihoods.MultitaskGaussianLikelihood(2, rank=1))


@into(RECORDABLE)
def multitask_with_gaps():
    x, y = two_outputs(12)
    y[::3, 0] = y[1, 1] = math.nan
    kernel = kernels.MultitaskKernel(kernels.MaternKernel(nu=2.5), num_tasks=2, rank=1)
    return MultitaskGP(
        x, y, kernel, means.MultitaskMean(means.ZeroMean(), 2), likelihoods.MultitaskGaussianLikelihood(2)
    )


class BatchAsTasksGP(PlainGP):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


def _batch_parts():
    batch = torch.Size([2])
    return scaled(kernels.RBFKernel(batch_shape=batch), batch_shape=batch), means.ConstantMean(batch_shape=batch)


@into(RECORDABLE)
def batch_as_tasks():
    return BatchAsTasksGP(*two_outputs(10), *_batch_parts(), likelihoods.MultitaskGaussianLikelihood(2))


@into(RECORDABLE)
def batch_of_models():
    x, y = two_outputs(15)
    return PlainGP(x, y.T, *_batch_parts(), likelihoods.GaussianLikelihood(batch_shape=torch.Size([2])))


@into(RECORDABLE)
def batched_inputs():
    x, y = sample_data(30, 2)
    return PlainGP(x.view(3, 10, 2), y.view(3, 10), scaled(kernels.MaternKernel(nu=2.5, ard_num_dims=2)))


@into(RECORDABLE)
def replicated_targets():
    x, y = sample_data(15)
    return PlainGP(x, y + 0.3 * torch.randn(3, 15, dtype=F64), scaled(kernels.RBFKernel()))


@into(RECORDABLE)
def replicates_with_different_gaps():
    x, y = sample_data(15)
    y = y + 0.3 * torch.randn(3, 15, dtype=F64)
    y[0, 2] = y[1, 5:8] = y[:, 11] = math.nan
    return PlainGP(x, y, scaled(kernels.RBFKernel()))


class GrowingNoise(likelihoods.noise_models.Noise):
    def __init__(self):
        super().__init__()
        self.log_noise = torch.nn.Parameter(torch.tensor([-2.0, 1.0]))

    def forward(self, x, shape=None):
        return DiagLinearOperator((self.log_noise[0] + self.log_noise[1] * x[..., 0]).exp())


@into(RECORDABLE)
def heteroskedastic():
    likelihood = likelihoods.gaussian_likelihood._GaussianLikelihoodBase(GrowingNoise())
    return PlainGP(*sample_data(20), scaled(kernels.RBFKernel()), likelihood=likelihood)


@into(RECORDABLE)
def derivative_observations():
    x = torch.rand(8, 2, dtype=F64)
    likelihood = likelihoods.MultitaskGaussianLikelihood(3)
    kernel = scaled(kernels.Matern52KernelGrad(ard_num_dims=2))
    return MultitaskGP(x, torch.randn(8, 3, dtype=F64), kernel, means.ConstantMeanGrad(), likelihood)


@into(RECORDABLE)
def bounded_mean_and_upper_bound():
    mean = means.ConstantMean(constant_constraint=constraints.LessThan(2.0))
    return PlainGP(*sample_data(20), scaled(kernels.RBFKernel()), mean)


class DenseGP(PlainGP):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x).to_dense() + 1e-3 * torch.eye(len(x)))


@into(RECORDABLE)
def dense_covariance():
    return DenseGP(*sample_data(20), scaled(kernels.MaternKernel(nu=1.5)))


class SumOverColumnsGP(PlainGP):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x.mT.unsqueeze(-1)).sum(dim=-3))


@into(RECORDABLE)
def sum_over_columns():
    return SumOverColumnsGP(*sample_data(20, 2), _batch_parts()[0])


class TaskNoiseGP(HadamardGP):
    def __init__(self, x, task, y):
        super().__init__(x, task, y)
        self.likelihood = likelihoods.HadamardGaussianLikelihood(num_tasks=3)


@into(RECORDABLE)
def noise_per_task():
    x, y = sample_data(21)
    return TaskNoiseGP(x, torch.arange(21).remainder(3).unsqueeze(-1), y)


@into(RECORDABLE)
def botorch_multitask():
    from botorch.models import MultiTaskGP

    x, y = sample_data(20)
    return MultiTaskGP(torch.cat([x, torch.arange(20).remainder(2)[:, None]], 1), y[:, None], task_feature=-1)


@into(RECORDABLE)
def botorch_mixed():
    from botorch.models import MixedSingleTaskGP

    x, y = sample_data(20)
    return MixedSingleTaskGP(torch.cat([x, torch.arange(20).remainder(3)[:, None]], 1), y[:, None], cat_dims=[1])


@into(RECORDABLE)
def botorch_kronecker():
    from botorch.models import KroneckerMultiTaskGP

    return KroneckerMultiTaskGP(*two_outputs(10))


@into(RECORDABLE)
def botorch_fidelity():
    from botorch.models import SingleTaskMultiFidelityGP

    x, y = sample_data(20, 2)
    return SingleTaskMultiFidelityGP(x, y[:, None], data_fidelities=[1])


class UntypedKernel(kernels.Kernel):
    """Makes tensors that take the default dtype and device."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        distance = (x1 - x2.mT).abs() / self.lengthscale
        result = torch.zeros(len(x1), len(x2))
        result += (-distance).exp()
        return result + (distance < 1e-9) * 0.1 + torch.arange(len(x1)).diag() / 70


_add_kernel("untyped_tensors", lambda: scaled(UntypedKernel()), 1)


class InPlaceKernel(kernels.Kernel):
    """Writes into parts of constant tensors."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        features = torch.ones(len(x1), 4, dtype=x1.dtype)
        features[:, 1:3] = (x1 / self.lengthscale).cos()
        features[:, 3] = (x1[:, 0] / self.lengthscale[0]).sin()
        features[x1[:, 0] > 0.5] *= self.lengthscale
        bump = torch.zeros(len(x1), len(x1), dtype=x1.dtype)
        bump.diagonal().add_(self.lengthscale[0].square())
        return features @ features.T + bump


_add_kernel("in_place_writes", lambda: scaled(InPlaceKernel()), 1)


class CallingGP(PlainGP):
    def __call__(self, x):
        return super().__call__(3 * x)


@into(RECORDABLE)
def overrides_call():
    return CallingGP(*sample_data(20), scaled(kernels.RBFKernel()))


@into(RECORDABLE)
def noise_from_another_gp():
    x, y = sample_data(12)
    inner = PlainGP(x, x[:, 0] - 2, kernels.RBFKernel(), means.ZeroMean())
    likelihood = likelihoods.gaussian_likelihood._GaussianLikelihoodBase(likelihoods.HeteroskedasticNoise(inner))
    return PlainGP(x, y, scaled(kernels.RBFKernel()), likelihood=likelihood)


@into(RECORDABLE)
def botorch_log_interval():
    from botorch.utils.constraints import LogTransformedInterval

    constraint = LogTransformedInterval(0.1, 10.0, initial_value=0.5)
    return PlainGP(*sample_data(20), scaled(kernels.RBFKernel(lengthscale_constraint=constraint)))


class BesselKernel(kernels.Kernel):
    """The Matérn kernel of order 1, through SciPy and so without any autograd."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        u = ((x1 - x2.mT).abs() / self.lengthscale).clamp_min(1e-12).numpy(force=True)
        return torch.from_numpy(u * scipy.special.kv(1, u)).to(x1)


class ItemKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        distance = (x1 - x2.mT).abs() / self.lengthscale
        return (-distance).exp() if self.lengthscale.item() < 1e3 else torch.ones_like(distance)


class FloatKernel(kernels.Kernel):
    """Autograd misses half of the dependence on the lengthscale."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return (-(x1 - x2.mT).square() / (self.lengthscale * float(self.lengthscale.detach()))).exp()


class DetachedKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return (-(x1 - x2.mT).square() / (self.lengthscale * self.lengthscale.detach())).exp()


class FarBranchKernel(kernels.Kernel):
    """Changes its formula far from any point at which a recording would be checked."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        distance = (x1 - x2.mT).abs() / self.lengthscale
        return (-distance).exp() if self.lengthscale > 20 else (-distance.square()).exp()


_add_kernel("detached", lambda: scaled(DetachedKernel()), 1)


@into(UNRECORDABLE)
def bessel():
    return PlainGP(*sample_data(15), scaled(BesselKernel()))


@into(UNRECORDABLE)
def item_branch():
    return PlainGP(*sample_data(15), scaled(ItemKernel()))


@into(UNRECORDABLE)
def python_float():
    return PlainGP(*sample_data(15), scaled(FloatKernel()))
