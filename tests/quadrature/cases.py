"""Kernels with exact parameters, and three evaluations."""

import torch
from gpytorch import kernels as stock

from tests.zoo import F64
from torchbvm import quadrature as bq

UNIT = bq.Uniform([0], [1])
NODES, VALUES = torch.tensor([0.1, 0.5, 0.8], dtype=F64), torch.tensor([1.0, 2.0, 0.5], dtype=F64)


def having(kernel, **values):
    return kernel.double().initialize(**{name: torch.tensor(value, dtype=F64) for name, value in values.items()})


def rbf(lengthscale, **options):
    return having(stock.RBFKernel(**options), lengthscale=lengthscale)
