"""The priors registered on a model: those on a parameter itself, and those on quantities derived from several."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.densities import Density
from torchbvm.model.live import LiveModel
from torchbvm.model.parameters import Group
from torchbvm.model.routes import Router
from torchbvm.numerics.isolation import autograd_available


@dataclass(frozen=True)
class Registered:
    name: str
    density: Density
    quantity: Callable[[], Tensor]  # reads the private model as it stands
    group: Group | None  # the parameter, if the quantity is one


def registered_priors(live: LiveModel, point: Tensor) -> list[Registered]:
    """Each prior once, however many paths reach its module. ``point`` (p,) must have distinct elements."""
    found = {}
    listed = list(live.model.named_priors())
    # A prior's own transform is a change of variable like any other, and needs its Jacobian.
    transforms = {prior: getattr(prior, "_transform", None) for _, _, prior, _, _ in listed}
    with live.holding(point):
        for name, module, prior, closure, _ in listed:
            key = (module, name.rpartition(".")[2])
            if key in found:
                continue
            quantity = _quantity(module, closure, transforms[prior])
            prior._transform, value = None, quantity()
            if value.requires_grad:
                raise ModelError(
                    f"The closure of the prior {name} reads another model than the one it is given. "
                    "Write it in terms of its argument: lambda module: module.noise.sqrt()."
                )
            same = (group for group in live.parameters.groups if _holds(group, point, value))
            found[key] = Registered(name, Density(prior, value.shape, name), quantity, next(same, None))
    return list(found.values())


def _holds(group: Group, point: Tensor, value: Tensor) -> bool:
    return bool(group.free.any()) and value.flatten().equal(group.whole(point).flatten())


def _quantity(module: Any, closure: Callable[[Any], Any], transform: Any) -> Callable[[], Tensor]:
    def quantity() -> Tensor:
        value = closure(module)
        value = value() if callable(value) else value  # the multitask likelihood's closure returns a method
        return value if transform is None else transform(value)

    return quantity


class DerivedPriors:
    """Priors on functions of the parameters, such as ``noise.sqrt()``.

    Where the functions are a one-to-one change of the parameters that have no other prior, their densities are
    those parameters' prior, Jacobian included. Otherwise they multiply the default prior, as GPyTorch's penalties.
    """

    def __init__(self, live: LiveModel, priors: list[Registered], points: Tensor, own: Tensor, given: Tensor) -> None:
        """``own`` (p,) marks parameters with a prior of their own, and ``given`` those among them set by the user."""
        jacobians = [_jacobian(live, prior, points[0]) for prior in priors]
        kept = [i for i, jacobian in enumerate(jacobians) if (jacobian.any(0) & ~given).any()]
        self.priors = [priors[i] for i in kept]
        # Of a prior on each element of a tensor, the elements that are fixed or have a given prior drop out.
        self._rows = [(jacobians[i].bool() & ~given).any(1) | (not priors[i].density.elementwise) for i in kept]
        jacobians = [jacobians[i][rows] for i, rows in zip(kept, self._rows, strict=True)]
        self.depends = [jacobian.any(0) for jacobian in jacobians]
        self._separable = [bool((jacobian.bool().sum(1) == 1).all()) for jacobian in jacobians]
        self.covered = torch.zeros_like(own)
        self.penalties: list[Registered] = []
        self._changed: list[int] = []  # the priors that together replace the covered parameters
        for members in _linked([depends & ~own for depends in self.depends]):
            jacobian = torch.cat([jacobians[i] for i in members])
            open_parameters = jacobian.any(0) & ~own
            square = torch.nn.functional.normalize((jacobian * points[0])[:, open_parameters], eps=1e-300)
            if square.shape[0] == square.shape[1] and torch.linalg.matrix_rank(square, rtol=1e-9) == len(square):
                self.covered |= open_parameters
                self._changed += members
            else:
                self.penalties += [self.priors[i] for i in members]

        def quantities(natural: Tensor) -> tuple[Tensor, ...]:
            with live.holding(natural):
                return tuple(prior.quantity() for prior in self.priors)

        if self.priors:
            router = Router(quantities, points[0], live.parameters.positive, lambda *values: values)
            self._quantities = router.best(points[1:]).function

    def allows(self, natural: Tensor, index: int) -> Tensor:
        """(B, p) to (B,): whether one prior's quantity lies in its support."""
        return self.priors[index].density.contains(self._quantities(natural)[index])[:, self._rows[index]].all(1)

    def masses(self, support: Tensor, inside: Tensor) -> Iterator[tuple[Registered, Tensor | None]]:
        """Each prior's mass on the box ``support`` (2, p), which holds ``inside`` (p,); None where it is unknown."""
        for index, prior in enumerate(self.priors):
            if index not in self._changed or not (self._separable[index] and prior.density.elementwise):
                yield prior, None
                continue
            rows = self._rows[index]
            points = torch.cat([support.where(self.depends[index], inside), inside[None]])
            values = self._quantities(points)[index].reshape(3, -1)
            lower, upper = values[:2].aminmax(dim=0)
            monotone = ((lower < values[2]) & (values[2] < upper))[rows].all()
            mass = prior.density.mass_between(lower, upper) if monotone else None
            yield prior, None if mass is None else mass[rows]

    def log_density(self, natural: Tensor) -> Tensor:
        """(B, p) to (B,)."""
        attached = natural.requires_grad and torch.is_grad_enabled()
        with autograd_available():
            natural = natural if attached else natural.detach().clone().requires_grad_()
            values = self._quantities(natural)
            total = natural.new_zeros(len(natural))
            for prior, value, rows in zip(self.priors, values, self._rows, strict=True):
                terms = prior.density.log_prob(value)
                terms = terms[:, rows] if prior.density.elementwise else terms
                total = total + terms.sum(1).where(prior.density.contains(value)[:, rows].all(1), -math.inf)
            if self._changed:
                changed = [values[i].reshape(len(natural), -1)[:, self._rows[i]] for i in self._changed]
                slopes = [torch.autograd.grad(y, natural, create_graph=True)[0] for y in torch.cat(changed, 1).sum(0)]
                total = total + torch.stack(slopes, 1)[..., self.covered].slogdet().logabsdet
        return total if attached else total.detach()


@torch.enable_grad()
def _jacobian(live: LiveModel, prior: Registered, point: Tensor) -> Tensor:
    def quantity(natural: Tensor) -> Tensor:
        with live.holding(natural):
            return prior.quantity().flatten()

    return torch.autograd.functional.jacobian(quantity, point)


def _linked(masks: list[Tensor]) -> list[list[int]]:
    """The indices of the masks, grouped so that masks in different groups do not overlap."""
    groups: list[list[int]] = []
    for index, mask in enumerate(masks):
        touching = [group for group in groups if any((masks[i] & mask).any() for i in group)]
        groups = [group for group in groups if group not in touching]
        groups.append([index, *(i for group in touching for i in group)])
    return groups
