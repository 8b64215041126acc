"""BoTorch's point estimate: L-BFGS-B from one start, with no error bars."""

import time

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.mlls import ExactMarginalLogLikelihood
from workloads import Model, Workload


class BoTorchModel(Model, GPyTorchModel):
    """The workload's model, with the mixin that BoTorch asks of it."""

    _num_outputs = 1


def fit(workload: Workload) -> tuple[np.ndarray, float]:
    """The estimate (p,) in log coordinates, and its seconds. BoTorch's objective includes the priors."""
    model = BoTorchModel(workload)
    start = time.perf_counter()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    seconds = time.perf_counter() - start
    kernel = model.covar_module
    parts = (
        model.likelihood.noise.log(),
        model.mean_module.constant,
        kernel.outputscale.log(),
        kernel.base_kernel.lengthscale.log(),
    )
    return torch.cat([part.detach().flatten() for part in parts]).numpy(), seconds
