"""The user's model at inputs other than its own, as GPyTorch's predictions see it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from gpytorch import kernels, settings
from gpytorch.constraints import Interval
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.distributions import Distribution

from torchbvm.errors import ModelError
from torchbvm.model.live import LiveModel, scalings_frozen, with_noise
from torchbvm.model.problem import Problem
from torchbvm.model.routes import agree
from torchbvm.model.rows import excerpt
from torchbvm.model.substitutes import dense

type Inputs = tuple[Tensor, ...]  # each (..., points, columns)

_PROBES = 3


class Prior(NamedTuple):
    """Of M values: a point's tasks are neighbours. The axes "..." are the model's own batch."""

    mean: Tensor  # (..., M)
    covariance: Tensor  # (..., M, M), or only its diagonal (..., M)


class Process:
    """A private copy. Its other methods may be called only inside `at`.

    Attributes:
        targets: (..., N), in the order of a `Prior`. They and their `observed_inputs` are always of all the rows.
        tasks: the values at each point, or None if the model is not a multitask one.
        fixed_noise: (..., N) known variances, which belong to the training points alone; or None.
        lazy: whether a block or the diagonal of a covariance can be had without the rest.
    """

    def __init__(self, problem: Problem, natural: Tensor) -> None:
        """It is checked at the values ``natural`` (p,). Under the Vecchia likelihood it holds only a few rows."""
        rows = excerpt if problem.approximation else None
        self._live = live = LiveModel(problem.original, problem.options.fixed, problem.device, rows)
        self.model, self.inputs = live.model, live.model.train_inputs
        self.model.forward = functools.partial(_out_of_prior_mode, self.model.forward)
        self._exact = False
        for module in self.model.modules():
            self._adapt(module)
        self.tasks = self.model.train_targets.shape[-1] if live.observations.multitask else None
        self.observed_inputs, targets, self.fixed_noise = live.data
        self.targets, self._batch = (targets.flatten(-2) if self.tasks else targets).double(), live.observations.blocks
        self._buffers = [
            part._buffers for part in self.model.modules() if not isinstance(part, (Interval, Distribution))
        ]
        self.lazy = False
        with torch.no_grad(), self.at(natural):
            self._examine()

    @contextlib.contextmanager
    def at(self, natural: Tensor) -> Iterator[None]:
        """Inside, it has these values (p,), and is in eval mode but for its caches."""
        model = self.model
        with self._live.holding(natural), settings.lazily_evaluate_kernels(True):
            try:
                self._learn_scalings()
                with scalings_frozen(model):
                    model.training = False
                    yield
            except (RuntimeError, IndexError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise ModelError(
                    f"The model failed on new inputs: {error!r}. Check that it predicts at them in eval mode. A grid "
                    "kernel needs grid_bounds that include them."
                ) from error
            finally:
                model.training = True

    def training(self) -> Prior:
        """Of the targets."""
        inputs = self.training_inputs()
        mean, covariance = self.prior(inputs, exact=False)
        covariance = covariance + self.noise(inputs)
        return Prior(mean, covariance if self.fixed_noise is None else covariance + self.fixed_noise.diag_embed())

    def training_inputs(self) -> Inputs:
        transform = getattr(self.model, "input_transform", None) if hasattr(self.model, "transform_inputs") else None
        return tuple(map(transform.preprocess_transform, self.inputs)) if transform is not None else self.inputs

    def transformed(self, inputs: Inputs) -> Inputs:
        """The methods below take inputs that have been through this: BoTorch's transform, if there is one."""
        return tuple(map(getattr(self.model, "transform_inputs", lambda x: x), inputs))

    def prior(self, inputs: Inputs, diagonal: bool = False, exact: bool = True) -> Prior:
        """Without noise. ``exact`` looks through an inducing-point approximation."""
        self._exact = exact
        try:
            law = self._law(inputs)
            if diagonal and self.lazy:
                covariance = law.lazy_covariance_matrix.diagonal()
            else:
                covariance = dense(_interleaved(law))
                covariance = covariance.diagonal(0, -2, -1) if diagonal else covariance
        finally:
            self._exact = False
        return Prior(law.mean.flatten(-2) if self.tasks else law.mean, covariance)

    def noise(self, inputs: Inputs, diagonal: bool = False) -> Tensor:
        """The covariance of the noise that is not fixed, shaped as a `Prior`'s."""
        shape = torch.Size([*self._batch, inputs[0].shape[-2] * (self.tasks or 1)])
        nothing = DiagLinearOperator(self.targets.new_zeros(shape))
        if self.fixed_noise is not None:
            learned = getattr(self.model.likelihood, "second_noise_covar", None)
            noise = nothing if learned is None else learned(*inputs, shape=shape)
        else:
            mean = self.targets.new_zeros(shape)
            law = (
                MultitaskMultivariateNormal(mean.unflatten(-1, (-1, self.tasks)), nothing)
                if self.tasks
                else MultivariateNormal(mean, nothing)
            )
            noise = with_noise(self.model, law, inputs).lazy_covariance_matrix
        return noise.diagonal() if diagonal else dense(noise)

    def between(self, first: Inputs, second: Inputs) -> Tensor:
        """(..., M₁, M₂). They go through the model together, since only its forward knows what it does to inputs."""
        split = first[0].shape[-2] * (self.tasks or 1)
        covariance = _interleaved(self._law(tuple(map(concatenated, first, second))))
        return dense(covariance[..., :split, split:]) if self.lazy else dense(covariance)[..., :split, split:]

    def _learn_scalings(self) -> None:
        """They may depend on the parameters. They go in new buffers, since a backward pass may still need the old."""
        for buffers in self._buffers:
            buffers.update({name: value.detach().clone() for name, value in buffers.items() if value is not None})
        self.model(*self.inputs)

    def _law(self, inputs: Inputs) -> MultivariateNormal:
        with settings.prior_mode(True):
            return self.model(*inputs)

    def _adapt(self, module: torch.nn.Module) -> None:
        if isinstance(module, kernels.GridInterpolationKernel):
            module.grid_is_dynamic = False  # or new inputs would change the kernel
        elif isinstance(module, kernels.InducingPointKernel):
            module.forward = functools.partial(self._inducing, module)
        elif isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0  # so that it remembers nothing of other parameter values

    def _inducing(self, kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        """The low-rank variance of a new point would vanish far from the inducing points."""
        if self._exact:
            return dense(kernel.base_kernel(x1, x2, diag=diag))
        return dense(kernel._get_covariance(x1, x2))

    def _examine(self) -> None:
        inputs = tuple(x[..., : 4 * _PROBES, :] for x in self.training_inputs())
        count = min(_PROBES, inputs[0].shape[-2] // 2)
        if not count:
            return
        few, rest = zip(*(x.tensor_split([count], -2) for x in inputs), strict=True)
        size, (mean, covariance) = count * (self.tasks or 1), self.prior(inputs, exact=False)
        if not agree(self.prior(few, exact=False), (mean[..., :size], covariance[..., :size, :size]), 1e-7):
            raise ModelError(
                "What the model says about one input depends on which others come with it, so it has no predictions. "
                "If forward scales its inputs by their own mean or range, store those of the training data instead."
            )

        def parts() -> tuple[Tensor, Tensor]:
            return self.prior(few, diagonal=True).covariance, self.between(few, rest)

        expected = parts()
        self.lazy = isinstance(self._law(few).lazy_covariance_matrix, LazyEvaluatedKernelTensor)
        try:
            self.lazy = self.lazy and agree(parts(), expected, 1e-9)
        except Exception:  # a user's kernel need not know diag=True, nor two different sets of points
            self.lazy = False


def _out_of_prior_mode(forward: Callable[..., Any], *inputs: Tensor, **options: Any) -> Any:
    """Another Gaussian process inside the model must still use its data."""
    with settings.prior_mode(False):
        return forward(*inputs, **options)


def concatenated(first: Tensor, second: Tensor) -> Tensor:
    """Points (..., m, d) after other points, with their batches broadcast."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], -2)


def _interleaved(law: MultivariateNormal) -> Any:
    """Its covariance, still lazy if it can be."""
    covariance = law.lazy_covariance_matrix
    if not isinstance(law, MultitaskMultivariateNormal) or law._interleaved:
        return covariance
    tasks = law.mean.shape[-1]
    by_task = dense(covariance).unflatten(-1, (tasks, -1)).unflatten(-3, (tasks, -1))
    return by_task.transpose(-4, -3).transpose(-2, -1).reshape(covariance.shape)
