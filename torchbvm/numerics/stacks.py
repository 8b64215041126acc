"""Records of tensors whose first axis runs over D data sets.

Where the data sets have different numbers of something, such as peaks, the second axis is padded to the largest.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type Rows = Tensor | slice | list[int] | int | None


def mapped[Record](function: Callable[..., Tensor], first: Record, *others: Any) -> Record:
    """``function`` of the corresponding tensors in nested tuples, dictionaries and dataclasses. The rest is kept."""
    result: Any = first
    if isinstance(first, Tensor):
        result = function(first, *others)
    elif isinstance(first, tuple):
        result = getattr(first, "_make", tuple)(mapped(function, *parts) for parts in zip(first, *others, strict=True))
    elif isinstance(first, dict):
        result = {key: mapped(function, first[key], *(other[key] for other in others)) for key in first}
    elif dataclasses.is_dataclass(first) and not isinstance(first, type):
        parts = (
            {field.name: getattr(each, field.name) for field in dataclasses.fields(first)} for each in (first, *others)
        )
        result = type(first)(**mapped(function, *parts))
    return result


def select[Record](record: Record, rows: Rows) -> Record:
    """These data sets. An integer removes their axis, and None adds one."""
    return mapped(lambda tensor: tensor[rows], record)


def own_or_shared(values: Tensor, data: Tensor) -> Tensor:
    """Those of these data sets, or the only one, which serves them all."""
    return values if len(values) == 1 else values[data]


def joined[Record](*records: Record) -> Record:
    """Along the second axis."""
    return mapped(lambda *tensors: torch.cat(tensors, 1), *records)


def pick[Record](record: Record, columns: Tensor) -> Record:
    """Each data set's own ``columns`` (D, K) of the second axis."""
    rows = torch.arange(len(columns), device=columns.device)[:, None]
    return mapped(lambda tensor: tensor[rows, columns], record)


def to_front(wanted: Tensor) -> Tensor:
    """The columns that are ``wanted`` (D, K), in order, then as few others as will even out the data sets."""
    return wanted.long().argsort(dim=1, descending=True, stable=True)[:, : int(wanted.sum(1).max())]


def over_points[Record](function: Callable[[Tensor, Tensor], Record], x: Tensor, data: Tensor) -> Record:
    """A function of points (B, p) and their data sets (B,), for points (D, ..., p) of the data sets (D,)."""
    if x.dim() == 2:
        return function(x, data)
    result = function(x.flatten(0, -2), data.repeat_interleave(x.shape[1:-1].numel()))
    return mapped(lambda tensor: tensor.unflatten(0, x.shape[:-1]), result)
