"""The integral of the function that a GPyTorch or BoTorch model describes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gpytorch
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.inference.posterior import Posterior
from torchbvm.model.checks import check_model, check_size
from torchbvm.model.covariance import ModelPrior, frozen, own_predictions
from torchbvm.model.live import checked_marginal, exact_settings, ready_copy
from torchbvm.model.outcomes import outcome_scale
from torchbvm.model.substitutes import dense, dense_covariance
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.quadrature.embedding import Embedding, embedding
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.integral import Components, Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.rules import Rule

_AFFINE_MEANS = (gpytorch.means.ZeroMean, gpytorch.means.ConstantMean, gpytorch.means.LinearMean)
_COMPONENTS, _COSTLY_COMPONENTS = 128, 16
_PROBES, _THOROUGHLY, _BLOCK = 32, 2048, 256


@torch.no_grad()
def of_model(model: Any, measure: Measure) -> Integral:
    check_model(model)
    device = model.train_targets.device
    check_size(model, 0, device)
    fitted = _Fitted(ready_copy(model, device), measure)
    # It keeps the scalings that it has learned, as its own predictions do.
    with exact_settings(device), frozen(fitted.model) as prior, _failures_named():
        fitted.require_own_predictions(model, prior)
        return fitted.integral([fitted.component(prior, 1.0)])


@torch.no_grad()
def of_posterior(result: Posterior, measure: Measure, seed: int) -> Integral:
    if not result.converged:
        raise ArgumentError(f"This posterior failed its checks, so an integral over it would mislead: {result.reason}.")
    problem = result.problem
    problem.require_exact()
    whole = problem.with_coefficients
    (first,) = problem.completed(result.sample(1, seed))
    count = _COSTLY_COMPONENTS if of_model(whole.model_at(first), measure).numerical_error else _COMPONENTS
    fitted, parts = _Fitted(whole.live.model, measure), []
    for natural in result.components(count, seed=seed):
        with whole.live.holding(natural), _failures_named():
            checked_marginal(fitted.model, fitted.model.train_inputs)  # its scalings may depend on the parameters
            with frozen(fitted.model) as prior:
                parts.append(fitted.component(prior, 1 / count))
    return fitted.integral(parts)


@contextlib.contextmanager
def _failures_named() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise ModelError(
            f"The model failed on points of the measure: {error}. It must give one value for any point of it."
        ) from error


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
        self.model, self._measure, self._seen = model, measure.to(x.device), ~targets.isnan()
        self._nodes, self._targets = x[self._seen].double(), targets[self._seen]
        self._offset, self._factor = (part[0] for part in outcome_scale(model, x))
        # The first closed form is checked all over the measure. Later ones differ only in their parameters.
        self._probes = torch.cat([self._measure.outskirts(_THOROUGHLY), self._nodes])
        self._jitter = 0.0

    def require_own_predictions(self, original: Any, prior: ModelPrior) -> None:
        """Ours come from the training distribution. A model may do something else in eval mode."""
        points, (given, residuals) = self._measure.outskirts(_PROBES), self._conditioned()
        cross = prior(self._nodes, points)
        mean, own = prior.mean(points) + residuals @ given.weights(cross), prior(points, points).diagonal()
        deviation = given.remaining(own, cross).sqrt()
        theirs = own_predictions(original, points)
        allowed = 0.02 * deviation + 1e-3 * own.sqrt()
        # With missing targets, GPyTorch's variance counts them as observed.
        differ = ((theirs[0] - mean).abs() > allowed) | ((theirs[1] - deviation).abs() > allowed) & self._seen.all()
        if differ.any() and not given.jitter:
            raise ModelError(
                "The model's predictions are not those of the Gaussian process that it is trained as, so its integral "
                "is ambiguous. Give an inducing-point or grid model its base kernel, and make forward and any input "
                "transform act alike in train and eval mode."
            )

    def component(self, prior: ModelPrior, share: float) -> Components:
        (given, residuals), (found, level) = self._conditioned(), self._closed_form(prior) or self._from_points(prior)
        rule = Rule.of(given, found, residuals)
        self._jitter, streams = max(self._jitter, given.jitter), self._offset + self._factor * (rule.streams + level)
        return Components.of(rule._replace(estimate=streams.mean(), streams=streams), self._factor.square(), share)

    def _conditioned(self) -> tuple[Conditioning, Tensor]:
        """With the targets less their mean."""
        marginal, seen = checked_marginal(self.model, self.model.train_inputs), self._seen
        if marginal.loc.shape != seen.shape:
            raise ModelError("The model describes a batch of functions. Give the model of one.")
        return Conditioning.of(dense_covariance(marginal)[seen][:, seen]), self._targets - marginal.loc[seen]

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
        measure, blocks = self._measure.mapped(matrix, offset), self._probes.split(_BLOCK)
        pairs = [(block, block @ matrix + offset) for block in blocks]
        for kernel in (child for child in self.model.children() if isinstance(child, gpytorch.kernels.Kernel)):
            form = form_of(kernel, matrix.shape[1]) if _takes(kernel, pairs[0][1][:2]) else None
            if not (measure and has_closed_form(form, measure)):
                continue
            if all(_same(dense(kernel(moved)), prior.joint(block)) for block, moved in pairs):
                means = self._affine_means(pairs[0][1][:2])
                affine = any(all(_same(mean(moved), prior.mean(block)) for block, moved in pairs) for mean in means)
                self._probes = self._probes[:_PROBES] if affine else self._probes
                found = embedding(form, prior, measure, self._nodes @ matrix + offset)
                return found, prior.mean(self._measure.mean[None]) if affine else self._mean_by_streams(prior)
        return None

    def _affine_means(self, probes: Tensor) -> Iterator[Any]:
        return (child for child in self.model.children() if type(child) in _AFFINE_MEANS and _takes(child, probes))

    def _affine_map(self) -> tuple[Tensor, Tensor]:
        """BoTorch's input transform as x @ matrix + offset, if it is that. `_closed_form` finds out."""
        centre, steps = self._measure.mean, self._measure.covariance.diagonal().sqrt().clamp_min(1e-300)
        points = torch.cat([centre[None], centre + steps.diag()])
        moved = self.model.transform_inputs(points) if hasattr(self.model, "transform_inputs") else points
        matrix = (moved[1:] - moved[0]) / (points[1:] - centre).diagonal()[:, None]
        return matrix.nan_to_num(0.0), moved[0] - centre @ matrix.nan_to_num(0.0)


def _takes(module: Any, points: Tensor) -> bool:
    try:
        module(points)
    except (RuntimeError, IndexError):  # it acts on features, not on the inputs
        return False
    return True


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-7, 1e-200)
