"""The measured assumptions, and whether each seems to hold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.model.designs import Rule
from torchbvm.model.problem import Problem
from torchbvm.text import listed, numbered, paragraph, rounded, table

_STEADY, _DRIFTING = 0.25, 0.5  # powers of n: below the first a quantity counts as bounded, and above the second not
_SLOWING = 0.2  # a fall in that power from one step to the next
_TIE = 5e-3  # in log likelihood
_ANSWERS = {True: "holds", False: "fails", None: "could not tell"}


class Condition(NamedTuple):
    holds: bool | None  # None if these sizes cannot tell
    reason: str


@dataclass(frozen=True, repr=False)
class Assumptions:
    """For each of S sizes, in the problem's coordinates. An extreme over θ is estimated from sampled points."""

    problem: Problem = field(repr=False)
    given_truth: bool
    design: Rule | None
    sizes: tuple[int, ...]
    box: Tensor  # (2, p) natural values: the Θ that was examined
    radius: float
    # Each (S, p).
    theta: Tensor  # θ*
    at_boundary: Tensor
    in_flat_direction: Tensor
    converged: Tensor  # (S,)
    # Each (S, 2): the least and the greatest.
    truth_eigenvalues: Tensor
    central_eigenvalues: Tensor  # of the model's covariance at θ*
    eigenvalues: Tensor  # over Θ
    # Each (S, 3): the largest spectral norm among the covariance's first, second and third derivatives.
    central_derivative_norms: Tensor
    derivative_norms: Tensor
    least_information: Tensor  # (S, 2): the least eigenvalues of D0² / n and of V0² / n
    # Each (S,), and NaN unless θ* is a proper maximum inside Θ.
    separation: Tensor  # the least fall of the expected log likelihood outside Θ0
    a_squared: Tensor
    rho: Tensor
    g: Tensor
    nu0_squared: Tensor
    omega: Tensor
    omega_rho: Tensor  # the rho of the score's change over Θ0, divided by omega
    delta: Tensor
    local_nu0_squared: Tensor  # a bound that holds throughout Θ0
    local_g: Tensor
    b: Tensor

    def growth(self, values: Tensor) -> Tensor:
        """(S, ...) to (...): the power of n that they follow. NaN from a single size.

        It comes from the two largest sizes, because what is bounded may still rise at first.
        """
        if len(self.sizes) < 2:
            return torch.full_like(values[0], math.nan)
        return self._powers(values.reshape(len(values), -1))[-1].reshape(values.shape[1:])

    @property
    def conditions(self) -> dict[str, Condition]:
        both = torch.stack([self.truth_eigenvalues, self.eigenvalues], -1)
        least, greatest = both.unbind(1)
        return {
            "eigenvalues": self._bounded({"the greatest eigenvalue": greatest}, {"the least eigenvalue": least}),
            "derivatives": self._bounded({"the norm of a derivative": self.derivative_norms}, {}),
            "information": self._bounded({}, {"the least information for each observation": self.least_information}),
            "existence": self._existence(),
            "identifiability": self._identifiability(),
            "locality": self._locality(),
        }

    def _bounded(self, above: dict[str, Tensor], below: dict[str, Tensor]) -> Condition:
        for name, values in (above | below).items():
            if (values == (math.inf if name in above else 0)).any():
                return Condition(False, f"{name} is {'infinite' if name in above else 'zero'}")
        if len(self.sizes) < 2 or self.sizes[-1] < 1.5 * self.sizes[-2]:
            return Condition(None, "a trend needs a largest size that is at least 1.5 times the next")
        drifts = {name: self._powers(values).nan_to_num(0.0) for name, values in above.items()}
        drifts |= {name: -self._powers(values) for name, values in below.items()}
        name = max(drifts, key=lambda name: float(drifts[name][-1].max()))
        *earlier, last = drifts[name][:, drifts[name][-1].argmax()].tolist()
        if last < _STEADY:
            return Condition(True, f"nothing drifts the wrong way as fast as n^{_STEADY}")
        trend = f"{name} grows as n^{last:.2f}" if name in above else f"{name} falls as n^{-last:.2f}"
        if earlier and last < earlier[-1] - _SLOWING:
            return Condition(None, f"{trend}, but is slowing down")
        return Condition(False if last > _DRIFTING else None, trend)

    def _powers(self, values: Tensor) -> Tensor:
        """(S, q) to (S - 1, q): the power of n over each step."""
        return values.log().diff(dim=0) / values.new_tensor(self.sizes).log().diff()[:, None]

    def _existence(self) -> Condition:
        if names := self._named(self.at_boundary[-1]):
            return Condition(
                False, f"θ* is on the boundary for {names}. Widen that range, or hold the parameter with fixed="
            )
        if not self.converged[-1]:
            return Condition(None, "the search reached no maximum of the expected log likelihood")
        return Condition(True, "θ* is a maximum inside Θ")

    def _identifiability(self) -> Condition:
        separation = float(self.separation[-1])
        if names := self._named(self.in_flat_direction[-1]):
            return Condition(False, f"the likelihood is flat in a direction of {names}. Hold one with fixed=")
        if not math.isfinite(separation):
            return Condition(None, "θ* is not regular" if math.isnan(separation) else "no point of Θ lies outside Θ0")
        if separation < _TIE:
            return Condition(False, "a point outside Θ0 is as good as θ*, as when two like terms swap roles")
        return Condition(True, f"outside Θ0, the expected log likelihood is at least {separation:.2g} lower")

    def _locality(self) -> Condition:
        omega, delta = float(self.omega[-1]), float(self.delta[-1])
        if math.isnan(omega + delta):
            return Condition(None, "θ* is not regular")
        return Condition(
            max(omega, delta) <= 0.5, f"ω = {omega:.2g} and δ = {delta:.2g}, where the proof needs at most ½"
        )

    def _named(self, flags: Tensor) -> str:
        return listed(list(compress(self.problem.names, flags.tolist())))

    def _rows(self) -> Iterator[tuple[str, Tensor]]:
        for label, bounds in [
            ("truth", self.truth_eigenvalues),
            ("model at θ*", self.central_eigenvalues),
            ("model over Θ ~", self.eigenvalues),
        ]:
            yield from zip((f"least eigenvalue, {label}", f"greatest eigenvalue, {label}"), bounds.T, strict=True)
        for order, norms in zip(("first", "second", "third"), self.derivative_norms.T, strict=True):
            yield f"norm of a {order} derivative over Θ ~", norms
        yield from zip(
            ("least eigenvalue of D0² / n", "least eigenvalue of V0² / n"), self.least_information.T, strict=True
        )
        yield from {
            "least fall outside Θ0 ~": self.separation,
            "a²": self.a_squared,
            "g": self.g,
            "ν0² at θ* ~": self.nu0_squared,
            "g over Θ0 ~": self.local_g,
            "ν0² over Θ0 ~": self.local_nu0_squared,
            "ω(r) ~": self.omega,
            "δ(r) ~": self.delta,
            "b ~": self.b,
        }.items()

    def _notes(self) -> Iterator[str]:
        yield "~ marks an estimate from sampled points: the true extreme may be worse. Powers are from the last step."
        ranges = (
            f"{name} in [{low:.3g}, {high:.3g}]"
            for name, (low, high) in zip(self.problem.names, self.box.T.tolist(), strict=True)
        )
        yield f"Θ is {listed(list(ranges), 8)}. Θ0 has the radius r = {self.radius:.3g}."
        if not self.given_truth:
            yield "The fitted model stands in for the truth. V0² = D0² and a² = 1 are then assumed, and no evidence."

    def __repr__(self) -> str:
        def cell(value: float) -> str:
            return "-" if math.isnan(value) else rounded(value, 0.0, 3)

        rows = [["n", *map(str, self.sizes), "power of n"]]
        for label, values in self._rows():
            power = float(self.growth(values))
            rows.append([label, *map(cell, values.tolist()), f"{power:+z.2f}" if math.isfinite(power) else "-"])
        growing = {None: "the model's own observations, thinned at random", "expanding": "a domain that expands with n"}
        inputs = (
            "the given design" if callable(self.design) else growing.get(self.design, "more points in the same region")
        )
        heading = paragraph(f"The theorem's assumptions, in {self.problem.coordinates.name} coordinates, on {inputs}.")
        verdicts = (
            paragraph(f"{_ANSWERS[holds]}: {reason}.", f"{name:<17}")
            for name, (holds, reason) in self.conditions.items()
        )
        return "\n\n".join([heading, "\n".join(verdicts), table(rows), numbered(self._notes())])
