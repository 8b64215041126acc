"""Rewrite a recorded symmetric matrix so that each distinct entry is computed once.

The request for one triangle is pushed back through reshapes and elementwise operations until it meets constants.
If it meets nothing else, entries whose constants agree are merged too: n lags in place of n² on a regular grid.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from torchbvm.model.tape import Step, leaves
from torchbvm.numerics.sobol import fixed_points

aten = torch.ops.aten

_KEEP_ORDER = {
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.alias.default,
    aten.clone.default,
}
_REORDER = {
    aten.expand.default,
    aten.transpose.int,
    aten.permute.default,
    aten.t.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.index_select.default,
}


@dataclass(frozen=True)
class Packed:
    entries: Step | Tensor  # (m,)
    index: Tensor  # (b, n, n): the matrix is entries[index]


def pack(matrix: Step | Tensor, device: torch.device, varying: Container[Step]) -> Packed:
    """``matrix`` is (b, n, n). Steps that are not ``varying`` run only once for each design, and are left whole."""
    blocks, size, _ = matrix.shape
    rows, columns = torch.tril_indices(size, size, device=device)
    slots = torch.empty(size, size, dtype=torch.long, device=device)
    slots[rows, columns] = slots[columns, rows] = torch.arange(len(rows), device=device)
    block = torch.arange(blocks, device=device)[:, None]
    positions = (block * size**2 + rows * size + columns).flatten()
    index = slots + block[..., None] * len(rows)

    selector = _Selector(varying)
    entries = selector.select(matrix, positions)
    if not selector.gathers and selector.constants:
        representatives, classes = _distinct_columns(selector.constants)
        if 2 * len(representatives) <= len(positions):
            entries, index = _Selector(varying).select(matrix, positions[representatives]), classes[index]
    if isinstance(entries, Step) and not selector.constants and not selector.gathers:
        return Packed(Step(aten.reshape.default, (entries, [1])), torch.zeros_like(index))
    return Packed(entries, index)


def entry(matrix: Step | Tensor, position: int, device: torch.device, varying: Container[Step]) -> Step | Tensor:
    """One element of the flattened matrix, computed without the others where it can be."""
    return _Selector(varying).select(matrix, torch.tensor([position], device=device))


class _Selector:
    def __init__(self, varying: Container[Step]) -> None:
        self._varying = varying
        self.constants: list[Tensor] = []  # each (features, m)
        self.gathers = False
        self._done: dict[tuple[int, int], tuple[Tensor, Any]] = {}

    def select(self, value: Step | Tensor, positions: Tensor) -> Any:
        """``value.flatten()[positions]``, or a scalar that broadcasts to it."""
        key = (id(value), id(positions))
        if key not in self._done:
            self._done[key] = (positions, self._select(value, positions))
        return self._done[key][1]

    def _select(self, value: Step | Tensor, positions: Tensor) -> Any:
        if isinstance(value, Tensor):
            self.constants.append(value.take(positions)[None])
            return self.constants[-1][0]
        operation: Any = value.operation if value in self._varying else None
        first = value.args[0] if value.args else None
        if operation in _KEEP_ORDER or (operation is aten.sum.dim_IntList and _count(first) == _count(value)):
            return self.select(value.args[0], positions)
        if _count(value) == 1:
            return Step(aten.reshape.default, (value, []))
        if _count(value) >= len(positions) or _count(first) == 1:  # a small array is cheaper to compute whole
            if operation in _REORDER and not leaves(value.args[1:], Step):
                moved = operation(_numbered(value.args[0], positions), *value.args[1:], **value.kwargs)
                return self.select(value.args[0], moved.take(positions))
            if torch.Tag.pointwise in getattr(operation, "tags", ()):
                return self._elementwise(value, positions)
            if operation is aten.mm.default and value.shape[0] == 1 and value.args[1] not in self._varying:
                return Step(
                    aten.view.default, (Step(operation, (first, self._columns(value.args[1], positions))), [-1])
                )
        self.gathers = True
        return Step(aten.gather.default, (Step(aten.reshape.default, (value, [-1])), 0, positions))

    def _columns(self, features: Step | Tensor, positions: Tensor) -> Step | Tensor:
        if isinstance(features, Step):
            self.gathers = True
            return Step(aten.index_select.default, (features, 1, positions))
        self.constants.append(features.index_select(1, positions))
        return self.constants[-1]

    def _elementwise(self, step: Step, positions: Tensor) -> Step:
        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, Step | Tensor):
                return leaf
            if isinstance(leaf, Tensor) and leaf.numel() == 1:
                return leaf.reshape(())
            if _count(leaf) in (1, _count(step)):
                return self.select(leaf, positions)
            return self.select(leaf, _numbered(leaf, positions).expand(step.shape).take(positions))

        args, kwargs = map_aggregate((step.args, step.kwargs), operand)
        return _exponential(*args) if step.operation is aten.exp.default else Step(step.operation, args, kwargs)


def _exponential(exponent: Step) -> Step:
    """As a power of two, which torch computes up to three times faster. The factor joins any that is there already."""
    operation, args, factor = exponent.operation, exponent.args, math.log2(math.e)
    if operation is aten.neg.default:
        exponent, factor = args[0], -factor
    elif operation in (aten.mul.Tensor, aten.div.Tensor) and isinstance(args[1], int | float) and args[1]:
        exponent, factor = args[0], factor * args[1] if operation is aten.mul.Tensor else factor / args[1]
    return Step(aten.exp2.default, (Step(aten.mul.Tensor, (exponent, factor)),))


def _count(value: Any) -> int:
    return math.prod(value.shape) if isinstance(value, Step | Tensor) else 0


def _numbered(value: Step | Tensor, like: Tensor) -> Tensor:
    return torch.arange(_count(value), device=like.device).view(value.shape)


def _distinct_columns(constants: list[Tensor]) -> tuple[Tensor, Tensor]:
    """One position for each distinct column, and each column's class."""
    features = torch.cat([constant.double() for constant in constants])
    everything = torch.arange(features.shape[1], device=features.device)
    # Sorting one mixture of the features is far quicker than sorting columns; collisions are caught below.
    mixture = fixed_points(1, len(features), features.device)[0] / features.abs().amax(1).clamp_min(1e-300)
    keys, classes = (mixture[:, None] * features).sum(0).unique(return_inverse=True)
    representatives = torch.zeros_like(keys, dtype=torch.long).scatter_reduce_(0, classes, everything, "amax")
    if 2 * len(keys) > len(everything) or not features[:, representatives[classes]].allclose(features, 1e-14, 0.0):
        return everything, everything
    return representatives, classes
