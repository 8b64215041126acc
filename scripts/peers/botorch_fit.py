"""BoTorch's point estimate: L-BFGS-B from one start, with no error bars."""

import copy
import time

import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models.gpytorch import GPyTorchModel
from gpytorch.mlls import ExactMarginalLogLikelihood
from workloads import Model, Workload


class BoTorchModel(Model, GPyTorchModel):
    """The workload's model, with the mixin that BoTorch asks of it."""

    _num_outputs = 1


def fit_seconds(workload: Workload) -> float:
    """BoTorch's objective includes the priors."""
    model = BoTorchModel(workload)
    start = time.perf_counter()
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return time.perf_counter() - start


def refit_seconds(workload: Workload, count: int) -> float:
    """For this many refits to data drawn from the fitted model, each starting at the fit. The fit itself is untimed."""
    model = BoTorchModel(workload)
    objective = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(objective)
    fitted = copy.deepcopy(model.train().state_dict())
    torch.manual_seed(0)
    with torch.no_grad():
        targets = model.likelihood(model(*model.train_inputs)).sample(torch.Size([count]))
    start = time.perf_counter()
    for y in targets:
        model.load_state_dict(fitted)
        model.set_train_data(targets=y)
        fit_gpytorch_mll(objective)
    return time.perf_counter() - start
