"""Copies that share nothing with the user's objects."""

import copy
import operator
import types
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.nn import Module

from torchbvm.errors import ModelError
from torchbvm.model.tape import leaves


def isolated_copy[Copied](original: Copied) -> Copied:
    """A deep copy of a model or a distribution, without its caches.

    ``copy.deepcopy`` will not do: ``InducingPointKernel`` keeps the original likelihood, and caches hold tensors
    that are not leaves, which cannot be copied.
    """
    modules = list(original.modules()) if isinstance(original, Module) else [original]
    memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        state = {key: value for key, value in vars(module).items() if not key.startswith(("_cached_", "_memoize_"))}
        if "prediction_strategy" in state:
            state["prediction_strategy"] = None
        if "_added_loss_terms" in state:
            state["_added_loss_terms"] = dict.fromkeys(state["_added_loss_terms"])
        for tensor in leaves(state, Tensor):
            if not tensor.is_leaf:
                memo.setdefault(id(tensor), tensor.detach().clone())
        try:
            vars(memo[id(module)]).update(copy.deepcopy(state, memo))
        except (TypeError, RuntimeError) as error:
            raise ModelError(
                f"{type(module).__name__} holds something that cannot be copied: {error}. "
                "Keep files, locks and the like outside the model."
            ) from error
    for module in modules:
        attributes = vars(memo[id(module)])
        attributes.update({key: _rebound(value, memo) for key, value in attributes.items()})
        priors = getattr(memo[id(module)], "_priors", {})
        for name, (prior, closure, setter) in priors.items():
            priors[name] = (prior, _rebound(closure, memo), setter and _rebound(setter, memo))
    return memo[id(original)]


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    """A closure that captured part of the model, as ``lambda _: self.noise`` does, made to capture its copy."""
    if not isinstance(function, types.FunctionType):
        return function

    def cell_for(cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(copies[id(cell.cell_contents)])
        except (KeyError, ValueError):  # no part of the model, or an empty cell
            return cell

    cells = tuple(map(cell_for, function.__closure__ or ()))
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    before = (*(function.__closure__ or ()), *(function.__defaults__ or ()))
    if all(map(operator.is_, (*cells, *defaults), before)):
        return function  # so that it can still be pickled by name
    rebound = types.FunctionType(function.__code__, function.__globals__, None, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def convert(holder: Any, device: torch.device) -> None:
    """Moves a private model or distribution to float64 on the device, and stops its distributions from validating.

    ``Module.to`` misses the training data, fixed noise, and the tensors inside several priors.
    """
    seen: set[int] = set()

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            moved = value.detach().to(device, torch.float64 if value.is_floating_point() else value.dtype)
            if not isinstance(value, torch.nn.Parameter):
                return moved
            value.grad, value.data = None, moved  # in place, so that ties survive
        elif type(value) in (list, tuple):
            return type(value)(map(visit, value))
        elif isinstance(value, dict):
            value.update({key: visit(item) for key, item in value.items()})
        elif isinstance(value, Module | Distribution | Transform) and id(value) not in seen:
            seen.add(id(value))
            visit(vars(value))
            if isinstance(value, Distribution):
                value._validate_args = False  # a point outside the support is rejected, not an error
        return value

    visit(holder)
