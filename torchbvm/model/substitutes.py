"""Exact, twice-differentiable stand-ins for the parts of GPyTorch that are neither. They go on the private copy."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from gpytorch import kernels
from linear_operator import operators
from torch import Tensor

from torchbvm.model.recorder import common_divisor

_TINY = 1e-60  # keeps the square root differentiable at zero distance


def install(model: torch.nn.Module) -> dict[torch.nn.Module, Tensor]:
    """Returns a dictionary that fills, as the model runs, with the inputs that each kernel receives."""
    inputs: dict[torch.nn.Module, Tensor] = {}
    for kernel in model.modules():
        if isinstance(kernel, kernels.Kernel):
            if stock_distance := type(kernel).covar_dist is kernels.Kernel.covar_dist:
                kernel.covar_dist = _distance
            quicker = {kernels.MaternKernel.forward: _matern, kernels.LinearKernel.forward: _linear}
            own = quicker.get(type(kernel).forward) if stock_distance else None
            forward = types.MethodType(own, kernel) if own else kernel.forward
            kernel.forward = functools.partial(_dense_forward, forward, kernel, inputs)
    return inputs


def dense(matrix: Any) -> Tensor:
    """``to_dense`` without its multiplication by the identity, which is cubic and has a wrong second derivative."""
    match matrix:
        case Tensor():
            return matrix
        case operators.DiagLinearOperator():
            return matrix.diagonal().diag_embed()
        case operators.SumLinearOperator():
            return functools.reduce(torch.add, map(dense, matrix.linear_ops))
        case operators.ConstantMulLinearOperator():
            return dense(matrix.base_linear_op) * matrix.expanded_constant
        case operators.KroneckerProductLinearOperator():
            return functools.reduce(_kronecker, map(dense, matrix.linear_ops))
        case operators.BlockDiagLinearOperator() | operators.BlockInterleavedLinearOperator():
            blocks = dense(matrix.base_linear_op).movedim(-3, -1).diag_embed()  # (..., n, n, t, t)
            if isinstance(matrix, operators.BlockDiagLinearOperator):
                blocks = blocks.movedim((-2, -1), (-4, -3))
            return blocks.transpose(-3, -2).reshape(matrix.shape)
        case operators.InterpolatedLinearOperator():
            base = dense(matrix.base_linear_op)
            left = _weights(matrix.left_interp_indices, matrix.left_interp_values, base.shape[-2])
            right = _weights(matrix.right_interp_indices, matrix.right_interp_values, base.shape[-1])
            return left @ base @ right.mT
    return matrix.to_dense()


def dense_covariance(law: Any) -> Tensor:
    """Of torch's ``MultivariateNormal`` or GPyTorch's, detached."""
    lazy = getattr(law, "lazy_covariance_matrix", None)
    return (law.covariance_matrix if lazy is None else dense(lazy.evaluate_kernel())).detach()


def kernel_and_noise(covariance: Any) -> tuple[Tensor, Tensor]:
    """A covariance as a matrix (..., n, n) and a diagonal (..., n) to add to it."""
    terms = covariance.linear_ops if isinstance(covariance, operators.SumLinearOperator) else [covariance]
    diagonals = [term.diagonal() for term in terms[1:] if isinstance(term, operators.DiagLinearOperator)]
    others = [terms[0], *(term for term in terms[1:] if not isinstance(term, operators.DiagLinearOperator))]
    matrix = functools.reduce(torch.add, map(dense, others))
    zero = torch.zeros(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return matrix, functools.reduce(torch.add, diagonals) if diagonals else zero


def _dense_forward(
    forward: Callable[..., Any],
    kernel: torch.nn.Module,
    inputs: dict[Any, Tensor],
    x1: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    # Grid and inducing-point kernels call their base kernel on one point or a few, against many.
    candidates = [x for x in (inputs.get(kernel), x1, *args[:1]) if isinstance(x, Tensor)]
    inputs[kernel] = max(candidates, key=Tensor.numel).detach()
    # A product of two structured operators goes through jittered square roots; a product of dense ones is exact.
    return dense(forward(x1, *args, **kwargs))


def _distance(
    x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, square_dist: bool = False, **_: Any
) -> Tensor:
    """``Kernel.covar_dist`` by direct differences, which do not cancel."""
    quotient = None if diag else common_divisor(x1, x2)
    if quotient is not None and quotient[0].shape[-2:] == x1.shape[-2:] and quotient[2].shape[-2:-1] in ((), (1,)):
        # The inputs were divided by lengthscales. Dividing afterwards leaves the differences constant.
        first, second, divisor = quotient
        squares = (first.mT.unsqueeze(-1) - second.mT.unsqueeze(-2)).square().clamp_min(_TINY)  # (..., d, n, m)
        weights = torch.atleast_2d(divisor).pow(-2)
        if last_dim_is_batch:
            squared = squares * weights.mT.unsqueeze(-1)
        else:
            features = squares.flatten(-2) if weights.shape[-1] > 1 else squares.sum(-3, keepdim=True).flatten(-2)
            squared = (weights @ features).squeeze(-2).unflatten(-1, squares.shape[-2:])
    else:
        if last_dim_is_batch:
            x1, x2 = x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)
        if not diag:
            x1, x2 = x1.unsqueeze(-2), x2.unsqueeze(-3)
        # A column at a time, so that no temporary is larger than the result.
        squares_by_column = ((a - b).square() for a, b in zip(x1.unbind(-1), x2.unbind(-1), strict=True))
        squared = functools.reduce(torch.add, squares_by_column).clamp_min(_TINY)
    return squared if square_dist else squared.sqrt()


def _matern(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
    """The stock Matérn kernel in half as many passes over the matrix."""
    scale, centre = kernel.lengthscale / math.sqrt(2 * kernel.nu), x1.mean(-2, keepdim=True)
    squared = _distance((x1 - centre) / scale, (x2 - centre) / scale, diag, **{**params, "square_dist": True})
    distance = squared * squared.rsqrt()  # quicker than sqrt
    decay = distance.neg().exp()
    if kernel.nu == 0.5:
        return decay
    return decay * ((distance if kernel.nu == 1.5 else distance.add(squared, alpha=1 / 3)) + 1)


def _linear(kernel: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
    """The stock linear kernel. A single variance multiplies last, which leaves the products of the inputs constant."""
    if diag or params.get("last_dim_is_batch") or kernel.variance.shape[-1] > 1:
        return kernels.LinearKernel.forward(kernel, x1, x2, diag, **params)
    return kernel.variance * (x1.double() @ x2.double().mT)


def _kronecker(left: Tensor, right: Tensor) -> Tensor:
    product = left[..., :, None, :, None] * right[..., None, :, None, :]
    return product.flatten(-2).flatten(-3, -2)


def _weights(indices: Tensor, values: Tensor, size: int) -> Tensor:
    return ((indices.unsqueeze(-1) == torch.arange(size, device=indices.device)) * values.unsqueeze(-1)).sum(-2)
