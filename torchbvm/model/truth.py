"""The distribution that the data are supposed to come from, as columns for the Gaussian formulas."""

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor
from torch.distributions import MultivariateNormal

from torchbvm.errors import ArgumentError
from torchbvm.model.live import LiveModel, marginal_at
from torchbvm.model.other_data import on_inputs
from torchbvm.model.substitutes import dense_covariance


def true_law(
    truth: Any, inputs: tuple[Tensor, ...], shape: torch.Size, multitask: bool, device: torch.device
) -> MultivariateNormal:
    """The distribution that a ``truth`` gives to targets of this ``shape``, at these inputs."""
    if isinstance(truth, gpytorch.models.ExactGP):
        truth = marginal_at(on_inputs(truth, inputs), inputs, device)
    if not isinstance(truth, MultivariateNormal):
        raise ArgumentError(f"truth= takes an ExactGP or a MultivariateNormal, not a {type(truth).__name__}.")
    event = shape[max(0, len(shape) - len(truth.event_shape)) :]
    if isinstance(truth, MultitaskMultivariateNormal) != multitask or truth.mean.shape not in (shape, event):
        raise ArgumentError(
            f"The truth describes values of shape {tuple(truth.mean.shape)}, but the targets have shape "
            f"{tuple(shape)}. Give a {'Multitask' * multitask}MultivariateNormal over them, or a model that gives one."
        )
    return truth


def truth_columns(live: LiveModel, truth: Any) -> Tensor:
    """(b, n, k + n): the true mean for each of the k replicates, then a root of k times the true covariance."""
    observations, multitask = live.observations, live.observations.multitask
    truth = true_law(truth, live.model.train_inputs, observations.shape, multitask, live.device)
    mean = truth.mean.detach().to(live.device, torch.float64)
    covariance = dense_covariance(truth).to(mean)
    if multitask:
        interleaved = vars(truth)["_interleaved"]
        numbered = torch.arange(covariance.shape[-1], device=live.device)
        places = numbered.view(truth.event_shape) if interleaved else numbered.view(truth.event_shape[::-1]).T
        order = observations.flatten(places)
        covariance = covariance[..., order, :][..., order]
    if observations.shared and covariance.shape[:-2].numel() > 1:
        raise ArgumentError("The target vectors share one covariance in the model, so give the truth only one too.")
    values, vectors = torch.linalg.eigh(observations.as_blocks(covariance).nan_to_num(-1.0, -1.0, -1.0))
    if not mean.isfinite().all() or (values[:, 0] < -1e-9 * values[:, -1].abs()).any():
        raise ArgumentError("The truth needs a finite mean and a positive semi-definite covariance.")
    columns = observations.as_columns(mean)
    return torch.cat([columns, vectors * (columns.shape[-1] * values.clamp_min(0)).sqrt()[:, None]], -1)
