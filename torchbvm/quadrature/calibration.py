"""An integral from exact evaluations: under the default family, or under a given kernel and a way of fitting it."""

import math
from dataclasses import dataclass
from typing import Any

import gpytorch
import torch
from linear_operator import to_linear_operator
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.inference.mle import mle
from torchbvm.inference.posterior import posterior
from torchbvm.kernels import BrownianKernel, ProductMaternKernel
from torchbvm.model.covariance import PrivateKernel
from torchbvm.model.private_copy import convert, isolated_copy
from torchbvm.model.problem import Problem
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.weighted import resample
from torchbvm.quadrature.embedding import embedded
from torchbvm.quadrature.family import Family
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.integral import Components, Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.points import informative, require_moderate
from torchbvm.quadrature.rules import Rule

_CALIBRATIONS = ("marginal", "empirical", "fixed")
_WILD = 10.0  # a fitted amplitude
_JITTER = 1e-10  # while a kernel is fitted
_COMPONENTS, _COSTLY_COMPONENTS = 48, 12


@dataclass(frozen=True)
class Calibration:
    """`integrate` describes the fields."""

    kernel: Any
    kind: str
    unknown_mean: bool
    seed: int

    def __post_init__(self) -> None:
        if self.kind not in _CALIBRATIONS:
            raise ArgumentError(f"calibration= takes one of {', '.join(_CALIBRATIONS)}, not {self.kind!r}.")
        if self.kernel is None and self.kind == "fixed":
            raise ArgumentError('calibration="fixed" needs the kernel= to hold fixed.')

    @property
    def is_default(self) -> bool:
        return self.kernel is None and self.kind == "marginal"

    def integral(self, measure: Measure, nodes: Tensor, values: Tensor) -> Integral:
        """Its nodes are those that say something."""
        require_moderate(values)
        variances = None if self.kernel is None else PrivateKernel(self.kernel, nodes).diagonal(nodes)
        if self.unknown_mean and variances is not None and not variances.all():
            raise ArgumentError(
                "The kernel vanishes at a node, so the value there is the mean. Subtract it from the values, and leave "
                "out unknown_mean=."
            )
        rows = informative(nodes, values, variances)
        nodes, values = nodes[rows], values[rows]
        if self.kind != "fixed" and not self.has_scale(values):
            return _without_scale(nodes, values)
        if self.is_default:
            return Family(measure, nodes, values).integral(new_generator(self.seed))
        kernels, notes = self.kernels(measure, nodes, values)
        parts, jitters, freedom = [], [], len(values) - self.unknown_mean
        for kernel, share in kernels:
            given = Conditioning.of(kernel(nodes, nodes))
            rule = Rule.of(given, embedded(kernel, measure, nodes), values, self.unknown_mean)
            amplitude = rule.squared_norm / max(1, freedom if self.kind == "marginal" else len(values))
            if self.kind == "fixed":
                given.require_met(values - self.unknown_mean * rule.estimate)
                notes, amplitude = _too_wild(float(amplitude)), torch.ones_like(amplitude)
            parts.append(Components.of(rule, amplitude, share, freedom if self.kind == "marginal" else math.inf))
            jitters.append(given.jitter)
        return Integral(nodes, values, Components.joined(parts), max(jitters), notes=notes)

    def has_scale(self, values: Tensor) -> bool:
        """Whether the values say how much the function varies."""
        level = values[:1] if self.unknown_mean else 0
        return bool(len(values)) and bool((values - level).abs().max() > 1e-14 * values.abs().max())

    def kernels(
        self, measure: Measure, nodes: Tensor, values: Tensor
    ) -> tuple[list[tuple[PrivateKernel, float]], tuple[str, ...]]:
        """The kernels to average over, each up to its amplitude and with its share; and any doubts about them."""
        with nodes.device:
            kernel = ProductMaternKernel(ard_num_dims=nodes.shape[1]) if self.kernel is None else self.kernel
            model = None if self.kind == "fixed" else _Interpolating(kernel, nodes, values, self.unknown_mean)
        if model is None or not model.has_shape:
            return [(PrivateKernel(kernel, measure.mean[None]), 1.0)], ()  # there may be no node that says anything
        problem = Problem(model)
        if self.kind == "empirical":
            fit = mle(problem)
            doubts = () if fit.converged else ("The search for the kernel's parameters reached no maximum.",)
            return [(PrivateKernel(fit.to_model().kernel, nodes), 1.0)], doubts
        result = posterior(problem, seed=self.seed, progress=False)
        exact = has_closed_form(form_of(model.kernel, nodes.shape[1]), measure)
        count = _COMPONENTS if exact else _COSTLY_COMPONENTS
        rows, copies = resample(result.points.weights[0], count).unique(return_counts=True)
        models = map(problem.model_at, problem.to_natural(result.points.points[rows]))
        doubts = (
            () if result.converged else (f"The posterior of the kernel's parameters is unreliable: {result.reason}.",)
        )
        return [
            (PrivateKernel(each.kernel, nodes), copy / count)
            for each, copy in zip(models, copies.tolist(), strict=True)
        ], doubts


class _Interpolating(gpytorch.models.ExactGP):
    """A kernel times an amplitude, without noise."""

    def __init__(self, kernel: Any, nodes: Tensor, values: Tensor, unknown_mean: bool) -> None:
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.ones_like(values))
        likelihood.noise_covar.noise = torch.zeros_like(values)  # the constructor would round it up
        super().__init__(nodes, values, likelihood)
        self.kernel = isolated_copy(kernel)
        self.mean_module = gpytorch.means.ConstantMean() if unknown_mean else gpytorch.means.ZeroMean()
        self.log_amplitude = torch.nn.Parameter(values.square().mean().log())
        convert(self, nodes.device)
        if isinstance(self.kernel, gpytorch.kernels.ScaleKernel | BrownianKernel):  # a second amplitude
            for parameter in self.kernel.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.has_shape = any(parameter.requires_grad for parameter in self.kernel.parameters())

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        gram = self.kernel(x).to_dense()
        covariance = self.log_amplitude.exp() * gram * (1 + _JITTER * torch.ones_like(x[:, 0]).diag())
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), to_linear_operator(covariance))


def _too_wild(amplitude: float) -> tuple[str, ...]:
    note = (
        f"The values vary about {math.sqrt(amplitude):.2g} times as much as this kernel expects, and so may the error."
    )
    return (f'{note} Use calibration="marginal".',) if amplitude > _WILD else ()


def _without_scale(nodes: Tensor, values: Tensor) -> Integral:
    """A function that was constant at n nodes may still differ on about 1 / n of the mass, by about its own size."""
    count, level = len(values), values[:1].sum(0, keepdim=True)
    known, zero = count > 1 and bool(level), torch.zeros_like(level)
    squared_scale = (level / count).square() if known else zero + math.inf
    weights = torch.ones_like(values)[None] / max(1, count)
    parts = Components(zero + 1, level, squared_scale, zero, zero, zero + max(1, count - 1), weights)
    how = "The error bar only guesses that a part was missed." if known else "Nothing bounds the error."
    note = f"The values are all equal, so they do not show how much the function can vary. {how}"
    return Integral(nodes, values, parts, notes=(note,))
