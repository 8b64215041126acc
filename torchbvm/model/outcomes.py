"""The units that a BoTorch model's outcome transform puts its targets in."""

from typing import Any

from torch import Tensor

from torchbvm.errors import ModelError

_PROBES = 8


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
