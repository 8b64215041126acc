"""The priors registered on a model: those on a parameter itself, and those on quantities derived from several."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.densities import Density
from torchbvm.model.live import LiveModel
from torchbvm.model.parameters import Group
from torchbvm.model.routes import Router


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
    transforms = {prior: vars(prior).get("_transform") for _, _, prior, _, _ in listed}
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
        self.depends = [jacobians[i].any(0) for i in kept]
        self.covered = torch.zeros_like(own)
        self.penalties: list[Registered] = []
        self._changed: list[int] = []  # the priors that together replace the covered parameters
        for members in _linked([depends & ~own for depends in self.depends]):
            jacobian = torch.cat([jacobians[kept[i]] for i in members])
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
        return self.priors[index].density.contains(self._quantities(natural)[index])

    def log_density(self, natural: Tensor) -> Tensor:
        """(B, p) to (B,)."""
        attached = natural.requires_grad and torch.is_grad_enabled()
        with torch.enable_grad():
            natural = natural if attached else natural.detach().requires_grad_()
            values = self._quantities(natural)
            total = natural.new_zeros(len(natural))
            for prior, value in zip(self.priors, values, strict=True):
                total = total + prior.density.log_prob(value).sum(1).where(prior.density.contains(value), -math.inf)
            if self._changed:
                outputs = torch.cat([values[i].reshape(len(natural), -1) for i in self._changed], 1).sum(0)
                rows = [torch.autograd.grad(output, natural, create_graph=True)[0] for output in outputs]
                total = total + torch.stack(rows, 1)[..., self.covered].slogdet().logabsdet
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
