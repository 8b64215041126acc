"""Refuse, before any work, a model that cannot be analysed."""

import math
from typing import Any

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.likelihoods.gaussian_likelihood import _GaussianLikelihoodBase
from gpytorch.likelihoods.multitask_gaussian_likelihood import _MultitaskGaussianLikelihoodBase

from torchbvm.errors import ModelError, TooLargeError
from torchbvm.numerics.free_memory import free_memory

MAX_PARAMETERS = 500
_WITHOUT_DIFFERENCES = (kernels.LinearKernel, kernels.ConstantKernel, kernels.ScaleKernel, kernels.AdditiveKernel)


def check_model(model: Any) -> None:
    kind = type(model).__name__
    if isinstance(model, gpytorch.models.AbstractModelList):
        raise ModelError(f"{kind} holds several independent models. Pass each of model.models in turn.")
    if not isinstance(model, gpytorch.models.ExactGP):
        variational = isinstance(model, torch.nn.Module) and any(
            isinstance(module, gpytorch.models.ApproximateGP) for module in model.modules()
        )
        cause = "is variational, so it has no exact likelihood" if variational else "is not an exact GP"
        raise ModelError(f"{kind} {cause}. Pass a gpytorch.models.ExactGP with a Gaussian likelihood.")
    if model.likelihood is None:
        raise ModelError(
            f"{kind} has no likelihood, as a fully Bayesian BoTorch model has none until it is fitted. Pass a "
            "SingleTaskGP with the same kernel and priors: torchbvm computes the posterior itself."
        )
    if not isinstance(model.likelihood, _GaussianLikelihoodBase):
        raise ModelError(
            f"{type(model.likelihood).__name__} is not Gaussian, so the model has no exact likelihood. "
            "Use GaussianLikelihood or one of its fixed-noise or multitask variants."
        )
    if not isinstance(model.train_targets, torch.Tensor | None):
        raise ModelError(f"The targets are a {type(model.train_targets).__name__}. Convert them with torch.as_tensor.")
    if not model.train_inputs or model.train_targets is None or not model.train_targets.numel():
        raise ModelError("The model has no training data. Call model.set_train_data(x, y, strict=False) first.")
    if not all(x.isfinite().all() for x in model.train_inputs):
        raise ModelError("The training inputs contain NaN or infinite values. Drop those rows or fill them in.")
    if model.train_targets.isinf().any():
        raise ModelError("The targets contain infinite values. Drop those rows, or mark them missing with NaN.")
    if model.train_targets.isnan().all():
        raise ModelError("Every target is NaN, which means missing. Give the model some observed values.")
    for name, parameter in model.named_parameters():
        if parameter.isnan().any():
            raise ModelError(f"The parameter {name} is NaN, as after a diverged fit. Give it a finite value.")


def check_size(model: Any, parameters: int, device: torch.device, rows: int | None = None) -> None:
    """For the model's own inputs, or for this many ``rows``."""
    if parameters > MAX_PARAMETERS:
        raise TooLargeError(
            f"The model has {parameters:,} free parameters and the limit is {MAX_PARAMETERS}. Hold a neural "
            'network fixed by naming its module: fixed=["feature_extractor"], as an argument of Problem.'
        )
    shape = model.train_targets.shape
    rows = rows or model.train_inputs[0].shape[-2]
    size = rows * (shape[-1] if isinstance(model.likelihood, _MultitaskGaussianLikelihoodBase) else 1)
    parts = [module for module in model.modules() if isinstance(module, kernels.Kernel)]
    blocks = max(map(math.prod, [model.train_inputs[0].shape[:-2], *(part.batch_shape for part in parts)]))
    columns = 0 if all(type(part) in _WITHOUT_DIFFERENCES for part in parts) else model.train_inputs[0].shape[-1]
    check_memory(blocks, size, parameters, columns, device)


def check_memory(blocks: int, size: int, parameters: int, columns: int, device: torch.device) -> None:
    # Bytes: a matrix for each parameter's derivative, a few for each input column's differences, and workspace.
    needed = 8 * blocks * size**2 * (2 * parameters + 4 * columns + 30)
    if needed > (available := free_memory(device)):
        raise TooLargeError(
            f"The exact likelihood of {size:,} observations with {parameters} parameters needs about "
            f"{needed / 2**30:,.1f} GiB, and {device} has {available / 2**30:,.1f} GiB free. Use a subset of about "
            f"{int(size * math.sqrt(available / needed)):,} observations, hold parameters with fixed=, or "
            "approximate: Problem(model, likelihood=torchbvm.Vecchia(neighbors=30))."
        )
