"""The prior in force for each parameter, and the set Θ that it lives on."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbvm.errors import ArgumentError
from torchbvm.model.coordinates import Coordinates
from torchbvm.model.densities import Density
from torchbvm.model.live import LiveModel
from torchbvm.model.parameters import Group, most_specific_last
from torchbvm.model.private_copy import convert, isolated_copy
from torchbvm.model.registered import DerivedPriors, registered_priors
from torchbvm.model.scales import Scales
from torchbvm.numerics.bisection import last_true


@dataclass(frozen=True)
class Box:
    """A prior that is flat, in the problem's coordinates, between two natural values.

    The ends are numbers, or tensors that broadcast to the parameter's shape.
    """

    lower: float | Tensor
    upper: float | Tensor

    def __post_init__(self) -> None:
        try:
            lower, upper = (torch.as_tensor(end, dtype=torch.float64, device="cpu") for end in (self.lower, self.upper))
            valid = bool(((lower < upper) & (upper - lower).isfinite()).all())
        except (TypeError, ValueError, RuntimeError):
            valid = False
        if not valid:
            raise ArgumentError(f"A Box needs finite ends with lower < upper, not ({self.lower}, {self.upper}).")


class _Term(NamedTuple):
    density: Density
    group: Group
    elements: Tensor | None  # the indices in the flattened tensor that it applies to, unless that is all of them


class Priors:
    """Every tensor is in natural units. ``support`` is Θ, and ``search_box`` a finite part of it; both are (2, p)."""

    def __init__(
        self, live: LiveModel, scales: Scales, coordinates: Coordinates, given: Mapping[str, Box | Distribution]
    ) -> None:
        self._parameters, self._coordinates, self._scales = live.parameters, coordinates, scales
        self.constraints = torch.stack([live.parameters.lower, live.parameters.upper])
        self.support = self.constraints.clone()
        self.flat = torch.zeros_like(live.parameters.positive)
        self._own = self.flat.clone()
        self._terms: list[_Term] = []
        self._labels: list[list[str]] = [[] for _ in live.parameters.names]

        for name in reversed(most_specific_last(given)):  # the first to claim an element keeps it
            self._add_given(name, given[name], live.device)
        overridden, points = self._own.clone(), scales.near_typical(3)
        registered = registered_priors(live, points[0])
        for prior in registered:
            if prior.group is not None:
                self._add_density(prior.density, prior.group, ~self._spread(prior.group, overridden))
        derived = [prior for prior in registered if prior.group is None]
        self._derived = DerivedPriors(live, derived, points, self._own, overridden)
        self._cut_to_derived_supports()

        self.default = ~(self._own | self._derived.covered)
        self.flat |= self.default
        self._require_room()
        self.search_box = self._search_box()
        self.invented = self.search_box != self.support  # (2, p): edges that only our default box has
        self.support = torch.where(self.default, self.search_box, self.support)
        self._any_flat = bool(self.flat.any())
        self._log_normaliser, self.normalised = self._normaliser()

    @property
    def limits(self) -> Tensor:
        """(2, p): Θ without the default box, whose edges are arbitrary."""
        return self.constraints.where(self.default, self.support)

    def within(self, box: Tensor) -> "Priors":
        """The same density, on the part of Θ inside these ends (2, p)."""
        other = copy.copy(self)
        other.support, other.search_box = box.clamp(*self.support), box.clamp(*self.search_box)
        return other

    def log_density(self, natural: Tensor) -> Tensor:
        """(B, p) to (B,): the density of the natural values, for points of Θ."""
        total = self._log_normaliser.expand(len(natural))
        if self._any_flat:
            total = total + self._coordinates.log_slope(natural).where(self.flat, 0.0).sum(-1)
        for density, group, elements in self._terms:
            terms = density.log_prob(group.whole(natural))
            total = total + (terms if elements is None else terms[:, elements]).sum(-1)
        return total + self._derived.log_density(natural) if self._derived.priors else total

    def descriptions(self) -> list[str]:
        """One for each parameter."""
        labels = [list(label) for label in self._labels]
        for index, (lower, upper) in enumerate(self.support.T.tolist()):
            if self.flat[index]:
                labels[index].append(f"flat on [{lower:.3g}, {upper:.3g}]{' (default)' if self.default[index] else ''}")
        for prior, depends in zip(self._derived.priors, self._derived.depends, strict=True):
            role = "as a penalty, without a Jacobian, from" if prior in self._derived.penalties else "through"
            for index in depends.nonzero()[:, 0].tolist():
                labels[index].append(f"{prior.density} {role} {prior.name}")
        return ["; ".join(label) for label in labels]

    def _add_given(self, name: str, prior: Box | Distribution, device: torch.device) -> None:
        if not isinstance(prior, Box | Distribution):
            raise ArgumentError(
                f"The prior for {name!r} is a {type(prior).__name__}. Give a torchbvm.Box(lower, upper) or a "
                "torch.distributions.Distribution."
            )
        if getattr(prior, "_transform", None) is not None:
            raise ArgumentError(
                f"The prior for {name!r} has a transform, so it is not a density of the parameter. Use a "
                "torch.distributions.TransformedDistribution, or register it on the model."
            )
        found = [(group, elements & group.free) for group, elements in self._parameters.find(name, "prior")]
        if not any(elements.any() for _, elements in found):
            raise ArgumentError(f"{name!r} is fixed, so it cannot have a prior. Remove it from prior=, or free it.")
        for group, elements in found:
            elements = elements & ~self._spread(group, self._own)
            if isinstance(prior, Box):
                self.flat[self._restrict(group, elements, prior.lower, prior.upper)] = True
            else:
                private = isolated_copy(prior)
                convert(private, device)
                self._add_density(Density(private, group.raw.shape, name), group, elements)

    def _add_density(self, density: Density, group: Group, elements: Tensor) -> None:
        elements = elements & group.free
        if not elements.any():
            return
        if not elements.all() and not density.elementwise:
            raise ArgumentError(
                f"The prior {density} is on all of {group.name} at once, so single elements cannot be fixed or "
                f"given another prior. Replace it: prior={{{group.name!r}: ...}} with a Box or a scalar distribution."
            )
        for index in self._restrict(group, elements, density.lower, density.upper).tolist():
            self._labels[index].append(str(density))
        self._terms.append(_Term(density, group, None if elements.all() else elements.nonzero()[:, 0]))

    def _restrict(self, group: Group, elements: Tensor, lower: Tensor | float, upper: Tensor | float) -> Tensor:
        """Intersects Θ with an interval on some elements of a group, and returns their places in the vector."""
        chosen = elements[group.free]
        indices = group.start + chosen.nonzero()[:, 0]
        try:
            ends = group.free_part(lower)[chosen], group.free_part(upper)[chosen]
        except RuntimeError as error:
            shape = tuple(group.raw.shape)
            raise ArgumentError(
                f"The ends of the prior on {group.name} must broadcast to its shape {shape}."
            ) from error
        self.support[0, indices] = self.support[0, indices].maximum(ends[0])
        self.support[1, indices] = self.support[1, indices].minimum(ends[1])
        self._own[indices] = True
        return indices

    def _spread(self, group: Group, mask: Tensor) -> Tensor:
        """A mask over the vector as a mask over a group's elements."""
        return torch.zeros_like(group.free).masked_scatter(group.free, mask[group.span])

    def _cut_to_derived_supports(self) -> None:
        """A bounded prior on a function of one parameter, such as a standard deviation, bounds that parameter."""
        space = self._scales.search_space
        ends = space.from_natural(torch.stack(self._scales.box))
        for index, depends in enumerate(self._derived.depends):
            if depends.sum() > 1:
                continue

            def allowed(x: Tensor, index: int = index, depends: Tensor = depends) -> Tensor:
                return self._derived.allows(space.to_natural(x).where(depends, self._scales.typical), index)[:, None]

            ladder = ends[0].lerp(ends[1], torch.linspace(0, 1, 513, dtype=ends.dtype, device=ends.device)[:, None])
            inside = ladder[allowed(ladder)[:, 0]]
            if 0 < len(inside) < len(ladder):
                edges = space.to_natural(last_true(allowed, inside[[0, -1]], ends)).clamp(*self.support)
                self.support = torch.where(depends & ~allowed(ends), edges, self.support)

    def _require_room(self) -> None:
        lower, upper = self.support
        for index in (lower >= upper).nonzero()[:, 0].tolist():
            low, high = self.constraints[:, index].tolist()
            raise ArgumentError(
                f"No value of {self._parameters.names[index]} satisfies both its prior and its constraint "
                f"[{low:.3g}, {high:.3g}]. Move the prior, or loosen the constraint."
            )
        unbounded = ~self._coordinates.from_natural(self.support).isfinite().all(0) & self.flat & ~self.default
        for index in unbounded.nonzero()[:, 0].tolist():
            raise ArgumentError(
                f"The Box on {self._parameters.names[index]} reaches 0, which is infinitely far away in "
                f"{self._coordinates.name} coordinates. Give it a positive lower end."
            )

    def _search_box(self) -> Tensor:
        """Θ where it is finite in logarithms and the prior is not our own; elsewhere the default box."""
        space, reach = self._scales.search_space, 10 * self._scales.step
        lower, upper = limits = space.from_natural(self.support)
        default = torch.stack(self._scales.box)
        low, high = space.from_natural(default)
        # A prior may lie beyond the default box.
        stretched = space.to_natural(torch.stack([upper - reach, lower + reach]))
        box = torch.where(torch.stack([low > upper - reach, high < lower + reach]), stretched, default)
        return torch.where(limits.isfinite() & ~self.default, self.support, box.clamp(*self.support))

    def _normaliser(self) -> tuple[Tensor, bool]:
        """What makes the prior integrate to one over Θ, and whether that could be worked out."""
        widths = self._coordinates.from_natural(self.support).diff(dim=0)[0].abs()
        log_mass = widths[self.flat].log().sum()
        known = all(len(label) <= 1 for label in self._labels)
        inside = self._scales.search_space.to_natural(self._scales.search_space.from_natural(self.search_box).mean(0))
        masses = [(f"{p.density} of {p.name}", mass) for p, mass in self._derived.masses(self.support, inside)]
        for density, group, elements in self._terms:
            mass = density.mass_between(*group.whole(self.support))
            masses.append((f"{density} on {group.name}", mass if mass is None or elements is None else mass[elements]))
        for subject, mass in masses:
            if mass is None:
                known = False
            elif (mass > 0).all():
                log_mass = log_mass + mass.log().sum()
            else:
                raise ArgumentError(
                    f"The prior {subject} has no mass within the parameter's constraint. "
                    "Move the prior, or loosen the constraint."
                )
        return -log_mass, known
