"""Nodes and values as float64 tensors, checked."""

from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, TooLargeError
from torchbvm.numerics.conversion import as_numbers
from torchbvm.numerics.free_memory import require_room

MAX_NODES, MAX_COLUMNS = 8192, 2500  # Sobol points of order 8 have no more columns


def as_tensor(value: Any, name: str, device: torch.device | None = None) -> Tensor:
    """Finite, and a copy. By default a tensor stays on its device."""
    device = device or (value.device if isinstance(value, Tensor) else None)
    tensor = as_numbers(value, name, device).detach().clone()
    if not tensor.isfinite().all():
        raise ArgumentError(f"There are NaN or infinite numbers in {name}. Drop or replace them.")
    return tensor


def as_points(value: Any, name: str, columns: int | None = None, device: torch.device | None = None) -> Tensor:
    """(n, d). A vector stands for one column."""
    points = as_tensor(value, name, device)
    points = points.reshape(-1, 1) if points.dim() < 2 else points
    if points.dim() > 2 or not points.numel() or points.shape[1] != (columns or points.shape[1]):
        raise ArgumentError(f"{name} must have the shape (n, {columns or 'd'}), with n ≥ 1, not {tuple(points.shape)}.")
    return points


def as_nodes(value: Any, columns: int | None = None) -> Tensor:
    nodes = as_points(value, "The nodes", columns)
    require_few(len(nodes), nodes.device)
    return nodes


def require_few(count: int, device: torch.device, matrices: int = 6) -> None:
    """Of nodes, for a job that holds so many ``matrices`` of their pairs at once."""
    if count > MAX_NODES:
        raise TooLargeError(f"There are {count:,} nodes, and the limit is {MAX_NODES:,}. Use fewer.")
    require_room(matrices * count**2, device, f"{count:,} nodes", "Use fewer.")


def as_values(value: Any, name: str, count: int, device: torch.device) -> Tensor:
    values = as_tensor(value, name, device)
    if values.shape not in ((count,), (count, 1)) and (count, values.dim()) != (1, 0):
        raise ArgumentError(f"{name} must have the shape ({count},), one for each node, not {tuple(values.shape)}.")
    return values.reshape(count)


def informative(nodes: Tensor, values: Tensor | None = None, variances: Tensor | None = None) -> Tensor:
    """The rows that exact data need: each node's first, unless the kernel's ``variances`` (n,) say it is zero there."""
    order = torch.arange(len(nodes), device=nodes.device)
    groups = nodes.unique(dim=0, return_inverse=True)[1]
    first = torch.full_like(order, len(order)).scatter_reduce(0, groups, order, "amin")[groups]
    known = torch.zeros_like(order, dtype=torch.bool) if variances is None else variances == 0
    if values is not None:
        tolerance = 1e-12 * values.abs().max()
        for row in ((values - values[first]).abs() > tolerance).nonzero()[:1, 0].tolist():
            raise ArgumentError(
                f"The node {nodes[row].tolist()} is repeated with different values. Average them or, for noisy data, "
                "fit a GPyTorch model with a noise and pass that."
            )
        for row in (known & (values.abs() > tolerance)).nonzero()[:1, 0].tolist():
            raise ArgumentError(
                f"This kernel's functions are all zero at {nodes[row].tolist()}, but the value there is "
                f"{values[row]:.3g}. Subtract it from all the values, or add a ConstantKernel."
            )
    return order[(first == order) & ~known]


def require_moderate(values: Tensor) -> None:
    """Their squares, times a large or a tiny factor, must stay within float64."""
    if len(values) and (largest := float(values.abs().max())) and not 1e-100 < largest < 1e100:
        raise ArgumentError(
            f"The values are about {largest:.0e} in size, too extreme to have a variance. Divide the function by that, "
            "and multiply the result."
        )
