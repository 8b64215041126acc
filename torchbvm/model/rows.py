"""A few rows of a model's data, for what can be learned without the rest."""

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.other_data import keep_input_scales
from torchbvm.numerics.isolation import new_generator

_SCATTERED, _CLUSTERS, _CLUSTER = 100, 12, 16


class Data(NamedTuple):
    """All that a model in train mode holds."""

    inputs: tuple[Tensor, ...]
    targets: Tensor
    noise: Tensor | None  # the fixed variances

    @staticmethod
    def of(model: Any) -> "Data":
        noise = getattr(model.likelihood, "noise_covar", None)
        fixed = noise.noise if isinstance(noise, FixedGaussianNoise) else None
        return Data(tuple(model.train_inputs), model.train_targets, fixed)


def keep_rows(model: Any, rows: Tensor, fixed_noise: bool) -> None:
    """Cuts a private model's data down. Without ``fixed_noise`` its fixed variances become zero."""
    (x,), targets, noise = Data.of(model)
    keep_input_scales(model, x)
    model.train_inputs, model.train_targets = (x[rows],), targets[rows]
    if noise is not None:
        model.likelihood.noise_covar.noise = noise[rows] * fixed_noise


def excerpt(model: Any) -> Tensor:
    """Some 300 observed rows that show every scale: the extremes, a scatter, and a few close clusters."""
    (x, *others), targets, noise = Data.of(model)
    batched = any(part.batch_shape for part in model.modules() if isinstance(part, Kernel))
    if (
        others
        or batched
        or x.dim() != 2
        or not targets.shape == x.shape[:1] == (targets if noise is None else noise).shape
    ):
        raise ModelError(
            "The Vecchia likelihood serves a model with one tensor of inputs (n, d), targets (n,) and no batch. Fit "
            "one model for each output, or put the task in a column of the inputs."
        )
    observed = (~targets.isnan()).nonzero()[:, 0].cpu()
    if len(observed) < 2:
        raise ModelError('The Vecchia likelihood needs two observations or more. Use likelihood="ml".')
    if len(observed) <= _SCATTERED + _CLUSTERS * _CLUSTER:
        return observed
    points = x.detach().cpu().double()[observed]
    points = ((points - points.mean(0)) / points.std(0)).nan_to_num(0.0, 0.0, 0.0)
    scattered = torch.randperm(len(points), generator=new_generator(0), device="cpu")[:_SCATTERED]
    clusters = torch.cdist(points[scattered[:_CLUSTERS]], points).topk(_CLUSTER, largest=False).indices
    extremes = torch.cat([points.argmin(0), points.argmax(0)])[:_SCATTERED]
    return observed[torch.cat([scattered, clusters.flatten(), extremes]).unique()]
