"""HMC with data sets and chains as tensor dimensions. Each chain has its own step size and acceptance.

Pyro's kernels make one decision for all that they hold, but its dual averaging works elementwise. Its integrator would
hide each chain's energy in a sum.
"""

import math
from collections.abc import Callable

import torch
from pyro.ops.dual_averaging import DualAveraging
from torch import Tensor

from torchbvm.samplers.ensemble import Chains, Forces
from torchbvm.samplers.trajectory import leapfrog_steps, random_length

_DIVERGENT = 1000.0  # an error in the energy; Pyro's and Stan's limit
_SHRINKAGE = 0.2  # four times the usual, because on a whitened density the first step size is nearly right


class BatchedChains(Chains):
    def __init__(self, forces: Forces, step_size: float) -> None:
        self._forces, self._step_size = forces, torch.tensor(step_size, dtype=torch.float64, device="cpu")

    @property
    def divergences(self) -> Tensor:
        return self._divergences.sum(1)

    def restart(self, z: Tensor) -> None:
        self._z, (self._energy, self._gradient) = z, self._forces(z)
        self._step_size = self._step_size.to(z).expand(z.shape[:2])
        self._divergences = torch.zeros_like(self._energy)
        self._draws: list[Tensor] = []

    def advance(self, steps: int) -> tuple[Tensor, Tensor]:
        for _ in range(steps):
            self._transition()
            self._draws.append(self._z)
        return self._z, self._energy

    def move(self, z: Tensor, moved: Tensor) -> None:
        if moved.any():
            self._adopt(moved, z, *self._forces(z, moved))

    def tune(self, steps: int, target_accept: float, advance: Callable[[int], None]) -> None:
        scheme = DualAveraging(self._step_size.log(), gamma=_SHRINKAGE)
        for _ in range(steps):
            advance(1)
            scheme.step(target_accept - self._acceptance)
            self._step_size = scheme.get_state()[0].exp()
        self._step_size = scheme.get_state()[1].exp()

    def draws(self) -> Tensor:
        return torch.stack(self._draws, 2)

    def _transition(self) -> None:
        # Drawn on the CPU, so that a seed gives the same numbers whatever the device.
        momentum = torch.randn(self._z.shape, dtype=torch.float64, device="cpu").to(self._z)
        uniform = torch.rand(self._energy.shape, dtype=torch.float64, device="cpu").to(self._z)
        before = self._energy + 0.5 * momentum.square().sum(-1)
        z, energy, gradient = self._z, self._energy, self._gradient
        lengths = leapfrog_steps(random_length(), self._step_size)
        for taken in range(int(lengths.max())):
            moving = lengths > taken
            step = (self._step_size * moving)[..., None]
            halfway = momentum - 0.5 * step * gradient
            z = z + step * halfway
            new_energy, new_gradient = self._forces(z, moving)
            energy, gradient = new_energy.where(moving, energy), new_gradient.where(moving[..., None], gradient)
            momentum = halfway - 0.5 * step * gradient
        error = (energy + 0.5 * momentum.square().sum(-1) - before).nan_to_num(math.inf)
        self._divergences += error > _DIVERGENT
        self._acceptance = (-error).exp().clamp_max(1)
        self._adopt(uniform < self._acceptance, z, energy, gradient)

    def _adopt(self, chosen: Tensor, z: Tensor, energy: Tensor, gradient: Tensor) -> None:
        self._z, self._gradient = z.where(chosen[..., None], self._z), gradient.where(chosen[..., None], self._gradient)
        self._energy = energy.where(chosen, self._energy)
