"""What a user gives for a prediction, checked against the model."""

from typing import Any

from torch import Tensor

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.model.outcomes import Outcomes
from torchbvm.model.process import Inputs, Process
from torchbvm.numerics.conversion import as_numbers


def require_one_to_one(process: Process) -> None:
    transform: Any = getattr(process.model, "input_transform", None)
    if getattr(transform, "is_one_to_many", False):
        raise ModelError(
            "The model's input transform turns each new point into several, as InputPerturbation and AppendFeatures "
            "do. Leave that transform out, and give those points yourself."
        )


def checked_inputs(x: Any, process: Process) -> Inputs:
    require_one_to_one(process)
    given = x if isinstance(x, tuple) else (x,)
    if len(given) != len(process.inputs):
        raise ArgumentError(
            f"The model takes {len(process.inputs)} input tensors. Give as many, in a tuple if several."
        )
    inputs = []
    for values, own in zip(given, process.inputs, strict=True):
        points, columns = as_numbers(values, "x", own.device), own.shape[-1]
        points = points.unsqueeze(-1) if points.dim() == 1 == columns else points
        if points.shape[:-2] not in ((), own.shape[:-2]) or points.dim() < 2 or points.shape[-1] != columns:
            raise ArgumentError(
                f"x has shape {tuple(points.shape)}. Give a row of {columns} for each point: (m, {columns})."
            )
        if not points.isfinite().all() or not points.shape[-2]:
            raise ArgumentError("x is empty, or holds NaN or infinite values. Give finite inputs.")
        inputs.append(points if own.is_floating_point() else points.to(own.dtype))
    if len({points.shape[-2] for points in inputs}) > 1:
        raise ArgumentError("The tensors in x differ in their numbers of rows. Give one row of each for every point.")
    return tuple(inputs)


def known_noise(choice: Any, inputs: Inputs, process: Process, outcomes: Outcomes) -> Tensor | None:
    """Variances in the model's units, to add to its learned noise. They broadcast to (..., m, t). None if latent."""
    fixed, x = process.fixed_noise, inputs[0]
    if choice is False:
        return None
    if choice is True:
        if fixed is None:
            return process.targets.new_zeros(())
        if not (hasattr(process.model, "transform_inputs") or (fixed == fixed[..., :1]).all()):
            raise ArgumentError(
                "The model has a fixed noise for each of its own points, so it says nothing about new ones. Pass their "
                "variances as observation_noise=."
            )
        return outcomes.by_point(fixed.mean(-1, keepdim=True))  # as BoTorch does
    if fixed is None or not outcomes.linear:
        raise ArgumentError(
            "Noise variances suit only a model with fixed noise and no nonlinear outcome transform. Pass "
            "observation_noise=True or False."
        )
    variances = as_numbers(choice, "observation_noise", x.device)
    if outcomes.single and variances.dim() and variances.shape[-2:] != (x.shape[-2], 1):
        variances = variances.unsqueeze(-1)
    if variances.shape[-2:] not in ((), (x.shape[-2], outcomes.count)) or not (variances >= 0).all():
        raise ArgumentError(f"observation_noise= takes a variance for each of the {x.shape[-2]} points, none negative.")
    return outcomes.variances_from_user(variances, x)
