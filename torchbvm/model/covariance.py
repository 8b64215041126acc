"""A user's kernel, or a whole model's prior, as plain functions of float64 points."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from gpytorch import kernels, likelihoods
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model import substitutes
from torchbvm.model.live import exact_settings
from torchbvm.model.private_copy import convert, isolated_copy
from torchbvm.numerics.isolation import borrowed_generator

_BLOCK = 1024  # points at a time


class Covariance(Protocol):
    def __call__(self, first: Tensor, second: Tensor, /) -> Tensor:
        """Points (n, d) and (m, d) to (n, m)."""


class PrivateKernel:
    """An exact copy in float64, whose parameters carry no gradient."""

    def __init__(self, kernel: Any, like: Tensor) -> None:
        """``like`` (n, d) are points that it must be able to take."""
        if not isinstance(kernel, kernels.Kernel):
            raise ArgumentError(f"Give a GPyTorch kernel, such as RBFKernel(), not a {type(kernel).__name__}.")
        self.module, self._device = isolated_copy(kernel).requires_grad_(False).train(), like.device
        convert(self.module, like.device)
        substitutes.install(self.module)
        columns, name = like.shape[-1], type(kernel).__name__
        try:
            with borrowed_generator(0, like.device):  # some kernels draw random features on first use
                shape = self(like[:1], like[:1]).shape
        except (RuntimeError, IndexError, ValueError) as error:
            raise ArgumentError(f"The {name} cannot take points with {columns} columns: {error}") from error
        if shape != (1, 1):
            raise ArgumentError(f"The {name} has a batch or several outputs. Give a kernel of one function.")
        # With one column, broadcasting would repeat it without a word.
        if columns == 1 and any((getattr(part, "ard_num_dims", None) or 1) > 1 for part in self.module.modules()):
            raise ArgumentError(f"The {name} has lengthscales for several columns, but the points have one.")

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        with exact_settings(self._device):
            return substitutes.dense(self.module(first, second))

    def diagonal(self, points: Tensor) -> Tensor:
        with exact_settings(self._device):
            return self.module(points, diag=True)


class ModelPrior:
    """The mean and covariance, without noise, that a prepared model gives to new points. See `frozen`."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def mean(self, points: Tensor) -> Tensor:
        return torch.cat([self._model(block).loc for block in points.split(_BLOCK)])

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        def block(rows: Tensor, columns: Tensor) -> Tensor:
            joint = substitutes.dense(self._model(torch.cat([rows, columns])).lazy_covariance_matrix)
            return joint[: len(rows), len(rows) :]

        side = max(_BLOCK // 8, min(len(first), len(second)))
        return torch.cat(
            [torch.cat([block(rows, columns) for columns in second.split(side)], 1) for rows in first.split(side)]
        )


@contextlib.contextmanager
def frozen(model: Any) -> Iterator[ModelPrior]:
    """For a model in train mode that has just seen its training inputs.

    Inside, whatever rescales its inputs by what it sees, as BoTorch's ``Normalize`` does, keeps to those.
    """
    keep = (kernels.Kernel, likelihoods.Likelihood)  # these cache, or change, in eval mode
    learning = [
        module for module in model.modules() if module.training and module is not model and not isinstance(module, keep)
    ]
    try:
        for module in learning:
            module.training = False
        yield ModelPrior(model)
    finally:
        for module in learning:
            module.training = True
