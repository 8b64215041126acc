"""The integral of the function that a GPyTorch or BoTorch model describes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.inference.posterior import Posterior
from torchbvm.model.checks import check_model, check_size
from torchbvm.model.covariance import ModelPrior, own_predictions
from torchbvm.model.live import checked_marginal, exact_settings, ready_copy, scalings_frozen
from torchbvm.model.outcomes import outcome_scale
from torchbvm.model.substitutes import dense_covariance
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.quadrature.embedding import PAIRED
from torchbvm.quadrature.integral import Components, Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.model_means import ModelMeans
from torchbvm.quadrature.rules import Rule

_COMPONENTS, _COSTLY_COMPONENTS = 128, 16
_PROBES = 32
_MARGIN, _MOST_BEYOND = 0.1, 0.1  # shares of the data's range, and of the measure


@torch.no_grad()
def of_model(model: Any, measure: Measure) -> Integral:
    check_model(model)
    device = model.train_targets.device
    check_size(model, 0, device)
    fitted = _Fitted(ready_copy(model, device), measure)
    # It keeps the scalings that it has learned, as its own predictions do.
    with exact_settings(device), scalings_frozen(fitted.model), _failures_named():
        fitted.require_own_predictions(model)
        return fitted.integral([fitted.component(1.0)])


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
            with scalings_frozen(fitted.model):
                parts.append(fitted.component(1 / count))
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
        self._means, self._jitter = ModelMeans(model, self._measure, self._nodes), 0.0

    def require_own_predictions(self, original: Any) -> None:
        """Ours come from the training distribution. A model may do something else in eval mode."""
        prior, points = ModelPrior(self.model), self._measure.outskirts(_PROBES)
        given, residuals = self._conditioned()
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

    def component(self, share: float) -> Components:
        (given, residuals), (found, level) = self._conditioned(), self._means.computed()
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
        values = self._offset + self._factor * self._targets
        return Integral(self._nodes, values, Components.joined(parts), jitter=self._jitter, notes=self._notes())

    def _notes(self) -> tuple[str, ...]:
        points, (lower, upper) = self._measure.streams()[:PAIRED], self._nodes.aminmax(dim=0)
        margin = _MARGIN * (upper - lower)
        share = float(((points < lower - margin) | (points > upper + margin)).any(-1).double().mean())
        note = f"{share:.0%} of the measure lies beyond the range of the data, where only the model's prior speaks."
        return (f"{note} Add observations there before you rely on the error bar.",) if share > _MOST_BEYOND else ()
