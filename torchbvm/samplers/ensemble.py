"""Chains that share a whitening of the density, and are offered independent draws between their own steps."""

import abc
import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from torchbvm.numerics.stacks import joined
from torchbvm.numerics.weighted import kish_size, mean_and_factor
from torchbvm.samplers.chains import Offers
from torchbvm.samplers.contract import Job, Sketch
from torchbvm.samplers.warp import Warp

_SMOOTHNESS, _REACH = 100, 2.5
_STEPS_PER_OFFER = 8


class Forces(Protocol):
    def __call__(self, z: Tensor, wanted: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
        """The energy (D, C) and its gradient at points (D, C, p). They are meaningless where not ``wanted`` (D, C)."""


class Chains(abc.ABC):
    """C Hamiltonian chains on each of D whitened densities. Draws and divergences are those since the last restart."""

    @property
    @abc.abstractmethod
    def divergences(self) -> Tensor:
        """(D,)"""

    @abc.abstractmethod
    def restart(self, z: Tensor) -> None:
        """At these points (D, C, p), keeping the step size."""

    @abc.abstractmethod
    def advance(self, steps: int) -> tuple[Tensor, Tensor]:
        """Returns the last draws (D, C, p) and their energies (D, C)."""

    @abc.abstractmethod
    def move(self, z: Tensor, moved: Tensor) -> None:
        """The chains marked in ``moved`` (D, C) go on from their rows of ``z`` (D, C, p)."""

    @abc.abstractmethod
    def tune(self, steps: int, target_accept: float, advance: Callable[[int], None]) -> None:
        """Adapts the step size over this many steps, which it takes by calling ``advance``."""

    @abc.abstractmethod
    def draws(self) -> Tensor:
        """(D, C, draws, p)"""


class Ensemble:
    """The chains move in z, where warp(u) = mean + factor z. ``chains`` is given their forces and a first step size."""

    def __init__(
        self,
        job: Job,
        sketch: Sketch,
        offers: Offers,
        chains: Callable[[Forces, float], Chains],
        count: int,
        report: Callable[[int], object],
    ) -> None:
        self._job, self._sketch, self._offers, self._report = job, sketch, offers, report
        self._whiten(sketch.points, sketch.weights)
        self.chains = chains(self._forces, 1.2 * job.target.dimension**-0.25)
        self.chains.restart(self._to_z(offers.starts(count)))

    def draws(self) -> Tensor:
        """(D, C, draws, p), since the warm-up."""
        z = self.chains.draws()
        return self._warp.inverse(self._to_warped(z.flatten(1, 2))).unflatten(1, z.shape[1:3])

    def advance(self, steps: int) -> None:
        for done in range(0, steps, _STEPS_PER_OFFER):
            self._round(min(_STEPS_PER_OFFER, steps - done))

    def warm_up(self, steps: int, target_accept: float, rewhiten: bool) -> None:
        """Pooling the chains makes this several times shorter than Pyro's own, which treats each alone."""
        if rewhiten:
            self.chains.tune(steps - steps // 4, target_accept, self._round)
            u = self.draws()
            even = torch.full_like(u[..., 0], 0.7 / u[0, ..., 0].numel()).flatten(1)
            self._whiten(joined(u.flatten(1, 2), self._sketch.points), joined(even, 0.3 * self._sketch.weights))
            self.chains.restart(self._to_z(u[:, :, -1]))
        self.chains.tune(max(1, steps // 4) if rewhiten else steps, target_accept, self._round)
        self.chains.restart(self._to_z(self.draws()[:, :, -1]))

    def _round(self, steps: int) -> None:
        """Hamiltonian steps, then one offer to each chain."""
        z, energy = self.chains.advance(steps)
        u = self._warp.inverse(self._to_warped(z))
        offered, taken = self._offers.challenge(u, self._warp.forward(u)[1].sum(-1) - energy.to(u))
        self.chains.move(self._to_z(offered), taken)
        self._report(steps * z.shape[1])

    def _whiten(self, u: Tensor, weights: Tensor) -> None:
        # Smoother than a proposal's warp, because every wrinkle shortens the step.
        self._warp = Warp.fitted(u, weights, kish_size(weights.log()).clamp_max(_SMOOTHNESS)).within(_REACH)
        self._mean, self._factor = mean_and_factor(self._warp.forward(u)[0], weights)

    def _forces(self, z: Tensor, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A point that fails gets infinite energy and no force."""
        warped = self._to_warped(z)
        u, value, gradient = self._warp.inverse(warped), torch.zeros_like(warped[..., 0]), torch.zeros_like(warped)
        rows = (value == 0 if wanted is None else wanted).nonzero(as_tuple=True)
        value[rows], gradient[rows] = self._job.target.value_and_gradient(u[rows], self._job.data[rows[0]])
        value, gradient = self._warp.pull_back(warped, value, gradient)
        gradient = gradient @ self._factor
        failed = ~(value + gradient.sum(-1)).isfinite()
        return (-value).masked_fill(failed, math.inf), (-gradient).masked_fill(failed[..., None], 0.0)

    def _to_warped(self, z: Tensor) -> Tensor:
        return self._mean[:, None] + z.to(self._mean.device) @ self._factor.mT

    def _to_z(self, u: Tensor) -> Tensor:
        centred = self._warp.forward(u)[0] - self._mean[:, None]
        return torch.linalg.solve_triangular(self._factor.mT, centred, upper=True, left=False)
