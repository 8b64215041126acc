"""Choose the fastest way of evaluating a function for a batch that still gives right values and derivatives.

Values come from a recording or, failing that, from calling the function in a loop. Derivatives come from autograd
or, failing that, from finite differences. Each choice is checked against the next safer one.
"""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.recorder import Recording, Unrecordable, record
from torchbvm.model.tape import compiled
from torchbvm.numerics.isolation import autograd_available, borrowed_generator
from torchbvm.numerics.sobol import fixed_points

# What a model raises at a point where it cannot be evaluated: a failed factorisation, an overflow, inputs warped
# off its grid. Once it has run at one point, that rejects the point, not the model.
_FAILURES = (ArithmeticError, RuntimeError, ValueError)

type Function = Callable[[Tensor], tuple[Tensor, ...]]
type Rewrite = Callable[[Recording], tuple[Recording, Callable[..., tuple[Tensor, ...]]]]


@dataclass(frozen=True)
class Route:
    function: Function  # (B, p) to outputs with a leading B
    description: str


class Router:
    """``function`` takes one point (p,). ``finish`` is applied to its batched outputs.

    ``rewrite`` may swap the recording for a cheaper one, together with the ``finish`` that suits it.
    """

    def __init__(self, function: Function, point: Tensor, positive: Tensor, finish: Callable[..., Any]) -> None:
        self._single, self._positive, self._finish = function, positive, finish
        self._point = point
        try:
            with torch.no_grad(), borrowed_generator(1, point.device):
                self._template, again = function(point), function(point)
        except _FAILURES as error:
            raise ModelError(
                f"The model failed at the parameters {point.tolist()}, which suit the data's scale: {error!r}. "
                "Register constraints that keep each parameter where the model works."
            ) from error
        if not all(value.isfinite().all() for value in self._template):
            raise ModelError(
                f"The model gives NaN or infinite values at the parameters {point.tolist()}. Look for a logarithm, "
                "root or division in its code, or a constraint whose inv_transform does not invert its transform."
            )
        if not agree(self._template, again, 1e-12):
            raise ModelError(
                "The model's forward is random: two calls with the same parameters disagree, so it has no "
                "likelihood. Draw any random numbers once, in __init__, and keep them in a buffer."
            )

    def best(self, nearby: Tensor, rewrite: Rewrite | None = None) -> Route:
        """``nearby`` (B, p) are valid points, different from the first, at which to check the recording."""
        try:
            function = self._recorded(nearby, rewrite)
        except Exception as error:  # whatever stopped the recording, the loop still works
            reason = str(error) if isinstance(error, Unrecordable) else f"recording raised {type(error).__name__}"
            return Route(self._fallback.function, f"{self._fallback.description} ({reason})")
        return self._differentiable(function, "recorded")

    def _recorded(self, nearby: Tensor, rewrite: Rewrite | None) -> Function:
        recording, finish = record(self._single, self._point.clone()), self._finish
        if rewrite is not None:
            recording, finish = rewrite(recording)
        guarded = recording.guard is not None
        single = compiled(recording.sources, [*recording.outputs, *filter(None, [recording.guard])])
        many = torch.vmap(single)

        def function(points: Tensor) -> tuple[Tensor, ...]:
            outputs = many(points) if len(points) > 1 else tuple(value.unsqueeze(0) for value in single(points[0]))
            if not guarded or torch.func.debug_unwrap(outputs[-1]).all():  # the caller may be in a vmap too
                return finish(*outputs[: len(recording.outputs)])
            if len(points) == 1:
                return self._fallback.function(points)
            return tuple(map(torch.cat, zip(*map(function, points.split(1)), strict=True)))

        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # vmap warns, once, about each operation that it has to loop over
            if guarded and not many(nearby)[-1].any():
                raise Unrecordable("its Python code reads the values of the parameters")
            if not agree(function(nearby), self._looped(nearby), 1e-7):
                raise Unrecordable("its recording did not reproduce it")
        return function

    @functools.cached_property
    def _fallback(self) -> Route:
        return self._differentiable(self._looped, "called in a loop")

    def _looped(self, points: Tensor) -> tuple[Tensor, ...]:
        def attempt(point: Tensor) -> tuple[Tensor, ...]:
            try:
                return self._single(point)
            except _FAILURES as error:
                if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                    raise
                return tuple(torch.full_like(value, math.nan) for value in self._template)

        _refuse_torch_func(points)
        return self._finish(*map(torch.stack, zip(*map(attempt, points), strict=True)))

    def _differentiable(self, function: Function, description: str) -> Route:
        if self._autograd_is_right(function):
            return Route(function, description)

        def differenced(points: Tensor) -> tuple[Tensor, ...]:
            _refuse_torch_func(points)
            return _Differenced.apply(function, self._positive, points)

        return Route(differenced, f"{description}, with derivatives by finite differences")

    @autograd_available()
    def _autograd_is_right(self, function: Function) -> bool:
        """Compares the first two derivatives along a line with finite differences, by the trapezoid rule."""
        point, step = self._point, 2e-6
        direction = _magnitude(point, self._positive) * (0.5 + fixed_points(1, len(point), point.device)[0])
        shifts = point.new_tensor([0.0, step]).requires_grad_()
        try:
            values = sum(_project(output) for output in function(point + shifts[:, None] * direction))
            assert isinstance(values, Tensor)
            (first,) = torch.autograd.grad(values.sum(), shifts, create_graph=True)
            second = torch.autograd.grad(first.sum(), shifts)[0] if first.requires_grad else torch.zeros_like(first)
        except RuntimeError:
            return False
        return all(
            bool((f.diff() / step - slope.mean()).abs() <= 1e-5 * slope.mean().abs() + 1e-8 * f[0].abs())
            for f, slope in ((values, first), (first, second))
        )


class _Differenced(torch.autograd.Function):
    """Central differences. The backward pass calls the forward one, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, function: Function, positive: Tensor, points: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.positive = function, positive
        ctx.save_for_backward(points)
        return tuple(function(points))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, None, Tensor]:
        (points,) = ctx.saved_tensors
        columns = []
        for shift in (1e-4 * _magnitude(points.detach(), ctx.positive)).diag_embed().unbind(1):
            above, below = (_Differenced.apply(ctx.function, ctx.positive, points + sign * shift) for sign in (1, -1))
            changes = ((a - b) * weight for a, b, weight in zip(above, below, cotangents, strict=True))
            columns.append(sum(change.reshape(len(points), -1).sum(1) for change in changes) / (2 * shift.sum(1)))
        return None, None, torch.stack(columns, 1)


def _refuse_torch_func(points: Tensor) -> None:
    # Over live modules that write to their buffers, it can crash the interpreter.
    if torch.func.debug_unwrap(points) is not points:
        raise ModelError("torch.func needs a recorded model, and this one is not (see its route). Use torch.autograd.")


def _magnitude(points: Tensor, positive: Tensor) -> Tensor:
    return torch.where(positive, points, points.abs().clamp_min(1))


def _project(output: Tensor) -> Tensor:
    """(B, ...) to (B,), by uneven weights, at a scale at which no output drowns another."""
    flat = output.reshape(len(output), -1)
    weights = 1 + torch.arange(flat.shape[1], dtype=flat.dtype, device=flat.device).mul(0.618).frac()
    return flat @ weights / (flat[0].detach().abs() @ weights).clamp_min(1e-3 * flat.detach().abs().max() + 1e-300)


def agree(first: tuple[Tensor, ...], second: tuple[Tensor, ...], tolerance: float) -> bool:
    return all(
        a.shape == b.shape and a.allclose(b, 0.0, tolerance * float(b.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )
