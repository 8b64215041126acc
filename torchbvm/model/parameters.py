"""The free parameters of a model as one vector of natural values: lengthscales, not raw lengthscales."""

import contextlib
import difflib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gpytorch
import torch
from torch import Tensor
from torch.nn import Module

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.numerics.bisection import last_true


@dataclass(eq=False)
class Group:
    """One parameter tensor. Tied parameters are one group with several slots."""

    paths: list[str]  # every dotted name that reaches it
    slots: list[tuple[Module, str]]
    raw: Tensor
    constraint: Any
    free: Tensor = field(init=False)  # (elements,) booleans
    start: int = 0  # where its free elements begin in the vector

    def __post_init__(self) -> None:
        self.transform: Callable[[Tensor], Tensor] = self.constraint.transform if self.constraint else lambda raw: raw
        self.natural = self.transform(self.raw.detach()).reshape(self.raw.shape)
        module, key = self.slots[0]
        # Inducing points tune an approximation; they are not parameters of the data's distribution.
        inducing = isinstance(module, gpytorch.kernels.InducingPointKernel) and key == "inducing_points"
        self.free = torch.full((self.raw.numel(),), self.raw.requires_grad and not inducing, device=self.raw.device)

    @property
    def name(self) -> str:
        return _public(self.paths[0])

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @functools.cached_property
    def suffixes(self) -> list[str]:
        indices = itertools.product(*(range(size) for size in self.raw.shape if size != 1))
        return [f"[{','.join(map(str, index))}]" if index else "" for index in indices]

    @functools.cached_property
    def span(self) -> slice:
        return slice(self.start, self.start + int(self.free.sum()))

    def free_part(self, values: Tensor | float) -> Tensor:
        """Values that broadcast to the tensor's shape, cut down to its free elements."""
        full = torch.as_tensor(values, dtype=self.raw.dtype, device=self.raw.device).detach()
        return full.expand(self.raw.shape).flatten()[self.free]

    def whole(self, natural: Tensor) -> Tensor:
        """The vector (..., p) to this tensor (..., *shape), fixed elements included."""
        values = natural[..., self.span]
        if values.shape[-1] < len(self.free):
            values = torch.where(self.free, values[..., (self.free.cumsum(0) - 1).clamp_min(0)], self.natural.flatten())
        return values.reshape((*natural.shape[:-1], *self.raw.shape))

    @functools.cached_property
    def inverse(self) -> Callable[[Tensor], Tensor] | None:
        """The constraint's inverse, unless it is wrong, as that of ``Positive(transform=torch.exp)`` is."""
        if self.constraint is None:
            return lambda natural: natural
        probe = torch.full_like(self.natural, 0.7)
        recovered = self.constraint.inverse_transform(self.transform(probe))
        return self.constraint.inverse_transform if recovered.allclose(probe) else None

    def raw_for(self, natural: Tensor) -> Tensor:
        """The vector (..., p) to this tensor's raw values (..., *shape). Fixed elements keep theirs."""
        return torch.where(self.free.view(self.raw.shape), self.solve_for_raw(self.whole(natural)), self.raw)

    def solve_for_raw(self, natural: Tensor) -> Tensor:
        """A finite raw value, even for a natural value on its bound."""
        if self.constraint is None or not self.constraint.enforced:
            return natural
        far = torch.full_like(natural, 700.0)
        target = natural.maximum(self.transform(-far).nextafter(far * math.inf))
        target = target.minimum(self.transform(far.sinh()))
        raw = last_true(lambda x: self.transform(x.sinh()) < target, -far.asinh(), far).sinh()
        if not self.transform(raw).allclose(natural, 1e-6, 1e-9):
            raise ArgumentError(f"{self.name} cannot be {natural.tolist()}. Keep it within {self.constraint}.")
        return raw


class Parameters:
    """Takes over a private model: after this, values reach it only through `loaded`."""

    def __init__(self, model: Module, fixed: Iterable[str]) -> None:
        self.groups = _groups(model)
        for name in fixed:
            for group, elements in self.find(name, "fixed"):
                group.free &= ~elements
        self.free_groups = [group for group in self.groups if group.free.any()]
        if not self.free_groups:
            raise ArgumentError("The model has no free parameter. Shorten fixed=, or set requires_grad=True on one.")
        self.names: list[str] = []
        for group in self.free_groups:
            group.start = len(self.names)
            self.names += [group.name + suffix for suffix in itertools.compress(group.suffixes, group.free.tolist())]
        self.current = self.gather(lambda group: group.natural)
        self.lower = self.gather(lambda group: group.constraint.lower_bound if group.constraint else -math.inf)
        self.upper = self.gather(lambda group: group.constraint.upper_bound if group.constraint else math.inf)
        self.positive = self.lower >= 0
        for index in (~self.current.isfinite() | (self.positive & (self.current < 0))).nonzero()[:, 0].tolist():
            raise ModelError(
                f"The parameter {self.names[index]} is {float(self.current[index]):.3g}, as after a diverged fit. "
                "Give it a finite value within its constraint."
            )
        self._loaded: dict[int, tuple[Group, Tensor]] = {}
        model.requires_grad_(False)
        self._bypass_constraints()

    def gather(self, values: Callable[[Group], Tensor | float]) -> Tensor:
        """(p,) from one tensor or number per group."""
        return torch.cat([group.free_part(values(group)) for group in self.free_groups])

    def find(self, name: str, argument: str) -> list[tuple[Group, Tensor]]:
        """The elements meant by the name of an element, a tensor or a whole module."""
        if not isinstance(name, str):
            raise ArgumentError(f"{argument}= takes parameter names as strings, not {type(name).__name__}.")
        stem, bracket, index = name.replace(" ", "").partition("[")
        found = []
        for group in self.groups:
            paths = {*group.paths, *map(_public, group.paths)}
            if stem in paths or (not bracket and any(path.startswith(stem + ".") for path in paths)):
                elements = [not bracket or suffix == bracket + index for suffix in group.suffixes]
                if any(elements):
                    found.append((group, torch.tensor(elements, device=group.free.device)))
        if not found:
            known = [group.name + (f"[..] ({len(group.free)})" if len(group.free) > 1 else "") for group in self.groups]
            guesses = difflib.get_close_matches(stem, [group.name for group in self.groups], n=1)
            hint = f" Did you mean {guesses[0]!r}?" if guesses and guesses[0] != stem else ""
            raise ArgumentError(f"Unknown parameter {name!r} in {argument}=.{hint} The model has: {', '.join(known)}.")
        return found

    def free_elements(self, name: str, argument: str) -> Tensor:
        """(p,) booleans: those that the name means."""
        chosen = torch.zeros_like(self.positive)
        for group, elements in self.find(name, argument):
            if group.free.any():
                chosen[group.span] = elements[group.free]
        return chosen

    @contextlib.contextmanager
    def loaded(self, natural: Tensor) -> Iterator[None]:
        """Inside, the model holds these values (p,). ``functional_call`` would corrupt shared modules."""
        try:
            for group in self.free_groups:
                value = group.whole(natural)
                # Should the model read a raw value that we cannot provide, NaN makes that an error.
                raw = group.inverse(value) if group.inverse else value * math.nan
                self._loaded[id(raw)] = (group, value)
                _assign(group, raw)
            yield
        finally:
            self._loaded.clear()
            for group in self.free_groups:
                _assign(group, group.raw)

    def write_into(self, model: Module, natural: Tensor) -> None:
        """Stores values (p,) in another copy of the model."""
        for group in self.free_groups:
            model.get_parameter(group.paths[0]).data.copy_(group.raw_for(natural))

    def _bypass_constraints(self) -> None:
        """Makes each constraint hand back the natural value itself, which is exact even on a bound."""
        constraints = {_constraint(*slot) for group in self.free_groups for slot in group.slots} - {None}
        for constraint in constraints:
            agreeing = {
                group
                for group in self.free_groups
                if any(_constraint(*slot) is constraint for slot in group.slots)
                and constraint.transform(group.raw).equal(group.natural)
            }
            constraint.transform = functools.partial(self._natural_value, constraint.transform, agreeing)

    def _natural_value(self, transform: Callable[[Tensor], Tensor], groups: set[Group], raw: Tensor) -> Tensor:
        group, value = self._loaded.get(id(raw), (None, raw))
        return value if group in groups else transform(raw)


def most_specific_last(names: Iterable[str]) -> list[str]:
    """A module before its tensors, and a tensor before its elements."""
    return sorted(names, key=lambda name: (str(name).count("["), str(name).count(".")))


def _groups(model: Module) -> list[Group]:
    groups: dict[int, Group] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, key = path.rpartition(".")
        slot = (model.get_submodule(owner), key)
        if id(parameter) not in groups:
            groups[id(parameter)] = Group([], [slot], parameter, _constraint(*slot))
        groups[id(parameter)].paths.append(path)
        groups[id(parameter)].slots.append(slot)
    return list(groups.values())


def _constraint(module: Module, key: str) -> Any:
    return getattr(module, "_constraints", {}).get(key + "_constraint")


def _assign(group: Group, value: Tensor) -> None:
    for module, key in group.slots:
        module._parameters[key] = value  # type: ignore[assignment]


def _public(path: str) -> str:
    owner, dot, key = path.rpartition(".")
    return (owner + dot).replace("noise_covar.", "") + key.removeprefix("raw_")
