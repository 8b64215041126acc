"""The integral of the function that a GPyTorch or BoTorch model describes."""

from collections.abc import Iterator
from typing import Any

import gpytorch
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.inference.posterior import Posterior
from torchbvm.model.checks import check_model, check_size
from torchbvm.model.covariance import ModelPrior, frozen
from torchbvm.model.live import checked_marginal, exact_settings, ready_copy
from torchbvm.model.outcomes import outcome_scale
from torchbvm.model.substitutes import dense, dense_covariance
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.sobol import fixed_points
from torchbvm.quadrature.conditioning import Conditioning
from torchbvm.quadrature.embedding import Embedding, embedding
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.integral import Components, Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.rules import Rule

_AFFINE_MEANS = (gpytorch.means.ZeroMean, gpytorch.means.ConstantMean, gpytorch.means.LinearMean)
_COMPONENTS, _COSTLY_COMPONENTS = 128, 16
_PROBES = 8


@torch.no_grad()
def of_model(model: Any, measure: Measure) -> Integral:
    check_model(model)
    device = model.train_targets.device
    check_size(model, 0, device)
    private = ready_copy(model, device)
    with exact_settings(device):
        fitted = _Fitted(private, measure)
        return fitted.integral([fitted.component(1.0)])


@torch.no_grad()
def of_posterior(result: Posterior, measure: Measure, seed: int) -> Integral:
    if not result.converged:
        raise ArgumentError(f"This posterior failed its checks, so an integral over it would mislead: {result.reason}.")
    problem = result.problem
    live = (problem.contrasts.free if problem.contrasts else problem).live
    with live.holding(live.parameters.current):
        fitted = _Fitted(live.model, measure)
        count = _COMPONENTS if fitted.in_closed_form() else _COSTLY_COMPONENTS
    parts = []
    for natural in problem.whole_draws(result.sample(count, seed), new_generator(seed)):
        with live.holding(natural):
            parts.append(fitted.component(1 / count))
    return fitted.integral(parts)


class _Fitted:
    """A private model in train mode. Its methods use the parameters that it holds at the time."""

    def __init__(self, model: Any, measure: Measure) -> None:
        x, *others = model.train_inputs
        targets = model.train_targets.double()
        if others or x.dim() != 2 or targets.dim() != 1:
            raise ModelError(
                "Only a model with one input tensor and one output has an integral. Fit one for each output."
            )
        if x.shape[1] != measure.dimension:
            raise ArgumentError(f"The model has {x.shape[1]} input columns, but the measure has {measure.dimension}.")
        self._model, self._measure, self._seen = model, measure.to(x.device), ~targets.isnan()
        self._nodes, self._targets = x[self._seen].double(), targets[self._seen]
        self._offset, self._factor = (part[0] for part in outcome_scale(model, x))
        self._probes = torch.cat(
            [self._nodes[:_PROBES], self._measure.from_unit(fixed_points(_PROBES, x.shape[1], x.device))]
        )
        self._jitter = 0.0

    def in_closed_form(self) -> bool:
        checked_marginal(self._model, self._model.train_inputs)
        with frozen(self._model) as prior:
            return self._closed_form(prior) is not None

    def component(self, share: float) -> Components:
        marginal, seen = checked_marginal(self._model, self._model.train_inputs), self._seen
        if marginal.loc.shape != seen.shape:
            raise ModelError("The model describes a batch of functions. Give the model of one.")
        given = Conditioning.of(dense_covariance(marginal)[seen][:, seen])
        with frozen(self._model) as prior:
            found, level = self._closed_form(prior) or self._from_points(prior)
        rule = Rule.of(given, found, self._targets - marginal.loc[seen])
        self._jitter, streams = max(self._jitter, given.jitter), self._offset + self._factor * (rule.streams + level)
        return Components.of(rule._replace(estimate=streams.mean(), streams=streams), self._factor.square(), share)

    def integral(self, parts: list[Components]) -> Integral:
        return Integral(
            self._nodes, self._offset + self._factor * self._targets, Components.joined(parts), jitter=self._jitter
        )

    def _from_points(self, prior: ModelPrior) -> tuple[Embedding, Tensor]:
        """The kernel means, and each stream's integral of the mean function."""
        return embedding(None, prior, self._measure, self._nodes), self._mean_by_streams(prior)

    def _mean_by_streams(self, prior: ModelPrior) -> Tensor:
        points = self._measure.streams()
        return prior.mean(points.flatten(0, 1)).view(points.shape[:2]).mean(0)

    def _closed_form(self, prior: ModelPrior) -> tuple[Embedding, Tensor] | None:
        """If the model turns out to be one of its kernels, and a mean, after an affine map of the inputs."""
        matrix, offset = self._affine_map()
        measure, probes = self._measure.mapped(matrix, offset), self._probes @ matrix + offset
        covariance = prior(self._probes, self._probes)
        for kernel in (child for child in self._model.children() if isinstance(child, gpytorch.kernels.Kernel)):
            form = form_of(kernel, probes.shape[1]) if _takes(kernel, probes) else None
            if measure and has_closed_form(form, measure) and _same(dense(kernel(probes)), covariance):
                found = embedding(form, prior, measure, self._nodes @ matrix + offset)
                affine = any(_same(mean(probes), prior.mean(self._probes)) for mean in self._affine_means(probes))
                return found, prior.mean(self._measure.mean[None]) if affine else self._mean_by_streams(prior)
        return None

    def _affine_means(self, probes: Tensor) -> Iterator[Any]:
        return (child for child in self._model.children() if type(child) in _AFFINE_MEANS and _takes(child, probes))

    def _affine_map(self) -> tuple[Tensor, Tensor]:
        """BoTorch's input transform as x @ matrix + offset, if it is that. `_closed_form` finds out."""
        centre, steps = self._measure.mean, self._measure.covariance.diagonal().sqrt().clamp_min(1e-300)
        points = torch.cat([centre[None], centre + steps.diag()])
        moved = self._model.transform_inputs(points) if hasattr(self._model, "transform_inputs") else points
        matrix = (moved[1:] - moved[0]) / (points[1:] - centre).diagonal()[:, None]
        return matrix.nan_to_num(0.0), moved[0] - centre @ matrix.nan_to_num(0.0)


def _takes(module: Any, points: Tensor) -> bool:
    try:
        module(points)
    except (RuntimeError, IndexError):  # it acts on features, not on the inputs
        return False
    return True


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-9, 1e-12 * float(second.abs().max()))
