"""A user's kernel, or a whole model's prior, as plain functions of float64 points."""

from typing import Any, Protocol

import torch
from gpytorch import kernels, settings
from torch import Tensor

from torchbvm.errors import ArgumentError
from torchbvm.model import substitutes
from torchbvm.model.live import exact_settings
from torchbvm.model.private_copy import convert, isolated_copy
from torchbvm.numerics.isolation import borrowed_generator

_BLOCK = 128  # points at a time, since the model computes the covariance of all that it is given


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
    """The mean and covariance, without noise, that a prepared model gives to new points under `scalings_frozen`.

    Unlike a `Process` it needs no free parameter, and keeps the scalings that the model has learned.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def mean(self, points: Tensor) -> Tensor:
        return torch.cat([self._model(block).loc for block in points.split(_BLOCK)])

    def joint(self, points: Tensor) -> Tensor:
        return substitutes.dense(self._model(points).lazy_covariance_matrix)

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        def block(rows: Tensor, columns: Tensor) -> Tensor:
            return self.joint(torch.cat([rows, columns]))[: len(rows), len(rows) :]

        side = max(_BLOCK, min(len(first), len(second)))
        return torch.cat(
            [torch.cat([block(rows, columns) for columns in second.split(side)], 1) for rows in first.split(side)]
        )


def own_predictions(original: Any, points: Tensor) -> tuple[Tensor, Tensor]:
    """The latent means and standard deviations (m,) that GPyTorch gives, in float64, before any outcome transform."""
    model = isolated_copy(original).train()
    convert(model, points.device)
    policy = "mask" if model.train_targets.isnan().any() else "ignore"
    with exact_settings(points.device), settings.observation_nan_policy(policy), settings.lazily_evaluate_kernels(True):
        with borrowed_generator(0, points.device):
            model.eval()
            law = model(model.transform_inputs(points) if hasattr(model, "transform_inputs") else points)
        return law.mean, law.variance.sqrt()
