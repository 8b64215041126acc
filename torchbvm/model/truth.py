"""The distribution that the data are supposed to come from, lined up with the model's."""

import functools
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor
from torch.distributions import MultivariateNormal

from torchbvm.errors import ArgumentError
from torchbvm.model.live import LiveModel, marginal_of
from torchbvm.model.many_designs import ManyDesigns
from torchbvm.model.other_data import on_inputs
from torchbvm.model.outcomes import outcome_scale, same_outcome_units
from torchbvm.model.private_copy import convert, isolated_copy
from torchbvm.model.recorder import Unrecordable
from torchbvm.model.substitutes import dense_covariance


class Law(NamedTuple):
    """A Gaussian distribution of the observed targets, on each of D designs."""

    mean: Tensor  # (D, b, n, k)
    covariance: Tensor  # (D, b, n, n), of each of the k columns

    def columns(self) -> Tensor:
        """(D, b, n, k + n), for the Gaussian formulas: the means, then a root of k times the covariance."""
        root, singular = torch.linalg.cholesky_ex(self.covariance)
        singular = singular.bool() | ~root.isfinite().all((-2, -1))
        values, vectors = torch.linalg.eigh(self.covariance[singular].nan_to_num(-1.0, -1.0, -1.0))
        if not self.mean.isfinite().all() or (values[:, 0] < -1e-9 * values[:, -1].abs()).any():
            raise ArgumentError("The truth needs a finite mean and a positive semi-definite covariance.")
        root[singular] = vectors * values.clamp_min(0).sqrt()[:, None]
        return torch.cat([self.mean, root * self.mean.shape[-1] ** 0.5], -1)


class Truth:
    """An ExactGP, or a ``MultivariateNormal`` over the targets, as the source of a model's data."""

    def __init__(self, truth: Any, live: LiveModel) -> None:
        self._observations, self._inputs, self._device = live.observations, live.model.train_inputs, live.device
        self._units: tuple[Tensor, Tensor] | None = None
        if isinstance(truth, gpytorch.models.ExactGP):
            self._units = _conversion(truth, live)
            self._marginal = marginal_of(on_inputs(truth, self._inputs), live.device)
        elif isinstance(truth, MultivariateNormal):
            self._marginal = lambda _: truth
        else:
            raise ArgumentError(f"truth= takes an ExactGP or a MultivariateNormal, not a {type(truth).__name__}.")
        self._no_points = live.parameters.current.new_zeros(2, 1)

    def law(self, designs: tuple[Tensor, ...] | None = None) -> Law:
        """On inputs with a first axis of D; by default on the model's own."""
        if designs is None:
            return Law(*(part[None] for part in self._lined_up(None, *self._inputs)))
        rows = torch.arange(len(designs[0]), device=self._device)
        try:
            return Law(*self._recorded.on(designs)(self._no_points[:1].expand(len(rows), 1), rows))
        except Unrecordable:
            each = [self._lined_up(None, *inputs) for inputs in zip(*designs, strict=True)]
            return Law(*map(torch.stack, zip(*each, strict=True)))

    @functools.cached_property
    def _recorded(self) -> ManyDesigns:
        return ManyDesigns(self._lined_up, self._no_points, self._inputs)

    @torch.no_grad()
    def _lined_up(self, _: object, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        observations, truth = self._observations, self._marginal(inputs)
        shape, multitask = observations.shape, observations.multitask
        event = shape[max(0, len(shape) - len(truth.event_shape)) :]
        if isinstance(truth, MultitaskMultivariateNormal) != multitask or truth.mean.shape not in (shape, event):
            raise ArgumentError(
                f"The truth describes values of shape {tuple(truth.mean.shape)}, but the targets have shape "
                f"{tuple(shape)}. Give a {'Multitask' * multitask}MultivariateNormal over them, or a model that "
                "gives one."
            )
        mean = truth.mean.detach().to(self._device, torch.float64)
        covariance = dense_covariance(truth).to(mean)
        if self._units is not None:
            offset, factor = self._units
            mean, covariance = offset + factor * mean, factor[..., None].square() * covariance
        if multitask:
            interleaved = vars(truth)["_interleaved"]
            numbered = torch.arange(covariance.shape[-1], device=self._device)
            places = numbered.view(truth.event_shape) if interleaved else numbered.view(truth.event_shape[::-1]).T
            order = observations.flatten(places)
            covariance = covariance[..., order, :][..., order]
        if observations.shared and covariance.shape[:-2].numel() > 1:
            raise ArgumentError("The target vectors share one covariance in the model, so give the truth only one too.")
        return observations.as_columns(mean), observations.as_blocks(covariance)


def _conversion(truth: Any, live: LiveModel) -> tuple[Tensor, Tensor] | None:
    """The offset and factor from the truth's targets to the model's, each (1,) or (outputs, 1), if they differ."""
    if same_outcome_units(truth, live.model):
        return None
    if live.observations.multitask:
        raise ArgumentError("The model and the truth have different outcome transforms. Give both the same one.")
    private, inputs = isolated_copy(truth), live.model.train_inputs[0]
    convert(private, live.device)
    (theirs, their_factor), (ours, our_factor) = (outcome_scale(model, inputs) for model in (private, live.model))
    offset, factor = (theirs - ours) / our_factor, their_factor / our_factor
    return offset[:, None].squeeze(0), factor[:, None].squeeze(0)


def require_model_as_truth(truth: Any) -> None:
    """For inputs other than the model's own."""
    if isinstance(truth, MultivariateNormal):
        raise ArgumentError("A MultivariateNormal describes the model's own inputs only. Give truth= an ExactGP.")
