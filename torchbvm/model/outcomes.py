"""The shape of a model's outputs, and the units that BoTorch's outcome transform puts them in."""

from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ModelError

_PROBES = 8


class Outcomes:
    """For a private model. Values are (..., m, t), for ``count`` = t outputs at inputs ``x`` (..., m, d)."""

    def __init__(self, model: Any, tasks: int | None) -> None:
        # BoTorch keeps independent outputs in the last axis of a batch.
        self._batched = not tasks and hasattr(model, "_aug_batch_shape") and model.num_outputs > 1
        self.count = model.num_outputs if self._batched else tasks or 1
        self.single = not (tasks or self._batched)
        self.transform: Any = getattr(model, "outcome_transform", None)
        if self.transform is not None:
            self.transform.eval()  # or it would learn from what it is given
        self.linear = self.transform is None or self.transform._is_linear

    def by_point(self, flat: Tensor) -> Tensor:
        """From the order of the model's covariance."""
        return flat.mT if self._batched else flat.unflatten(-1, (-1, self.count))

    def flat(self, values: Tensor) -> Tensor:
        """The inverse of `by_point`."""
        return values.mT if self._batched else values.flatten(-2)

    def to_user(self, values: Tensor, x: Tensor) -> Tensor:
        return values if self.transform is None else self.transform.untransform(values, X=_beside(x, values))[0]

    def from_user(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The values in the model's units, and the logarithm of the slope at each."""
        if self.transform is None:
            return y, torch.zeros_like(y)
        with torch.inference_mode(False):  # in which torch 2.11 would give a slope of zero
            y, x = y.clone(), x.clone()
            values, pull_back = torch.func.vjp(lambda y: self.transform(y, X=_beside(x, y))[0], y)[:2]
            return values, pull_back(torch.ones_like(values))[0].abs().log()

    def variances_from_user(self, variances: Tensor, x: Tensor) -> Tensor:
        """Under a linear transform."""
        return variances * (2 * self.from_user(x.new_zeros(*x.shape[:-1], self.count), x)[1]).exp()


def _beside(x: Tensor, values: Tensor) -> Tensor:
    return x.expand(*values.shape[:-1], -1)


def outcome_scale(model: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The offset and factor, each (outputs,), that take the targets back to the user's units, at inputs ``like``."""
    inputs = like.reshape(-1, like.shape[-1])[:_PROBES].double()
    probes = inputs.new_tensor([0.0, 1.0, -1.7, 2.9]).repeat(len(inputs))[:, None]
    if (transform := getattr(model, "outcome_transform", None)) is None:
        return probes[0], probes[1]
    restored = transform.untransform(probes.expand(-1, model.num_outputs), X=inputs.repeat_interleave(4, 0))[0]
    offset, factor = restored[..., 0, :], restored[..., 1, :] - restored[..., 0, :]
    if restored.dim() > 2 or not restored.allclose(offset + factor * probes, 1e-9, 1e-9 * float(factor.abs().max())):
        raise ModelError(
            f"The outcome transform {type(transform).__name__} is not one linear map, so in your units the function is "
            "no Gaussian process. Fit the model with Standardize, or with no outcome transform."
        )
    return offset, factor


def same_outcome_units(first: Any, second: Any) -> bool:
    one, other = (getattr(model, "outcome_transform", None) for model in (first, second))
    if one is None or other is None or type(one) is not type(other):
        return one is other
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=False)
    return all(a.shape == b.shape and a.to(b).allclose(b, 1e-6, 0) for a, b in pairs)
