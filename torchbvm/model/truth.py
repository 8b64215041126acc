"""The distribution that the data are supposed to come from, as columns for the Gaussian formulas."""

from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from torch import Tensor
from torch.distributions import MultivariateNormal

from torchbvm.errors import ArgumentError
from torchbvm.model.live import LiveModel, marginal_at
from torchbvm.model.substitutes import dense


def truth_columns(live: LiveModel, truth: Any) -> Tensor:
    """(b, n, k + n): the true mean for each of the k replicates, then a root of k times the true covariance."""
    if isinstance(truth, gpytorch.models.ExactGP):
        truth = marginal_at(truth, live.model.train_inputs, live.device)
    if not isinstance(truth, MultivariateNormal):
        raise ArgumentError(f"truth= takes an ExactGP or a MultivariateNormal, not a {type(truth).__name__}.")
    observations = live.observations
    mean = truth.mean.detach().to(live.device, torch.float64)
    batch = observations.shape[: len(observations.shape) - len(truth.event_shape)]
    multitask = isinstance(truth, MultitaskMultivariateNormal)
    if multitask != observations.multitask or mean.shape not in (observations.shape, observations.shape[len(batch) :]):
        raise ArgumentError(
            f"The truth describes values of shape {tuple(mean.shape)}, but the targets have shape "
            f"{tuple(observations.shape)}. Give a {'Multitask' * observations.multitask}MultivariateNormal over them."
        )
    lazy = getattr(truth, "lazy_covariance_matrix", None)
    covariance = (truth.covariance_matrix if lazy is None else dense(lazy.evaluate_kernel())).detach().to(mean)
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
