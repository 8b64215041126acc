"""HMC with the chains as a tensor dimension. Each has its own step size and acceptance, so none affects another.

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
    def divergences(self) -> int:
        return int(self._divergences.sum())

    def restart(self, z: Tensor) -> None:
        self._z, (self._energy, self._gradient) = z, self._forces(z)
        self._step_size = self._step_size.to(z).expand(len(z))
        self._divergences = torch.zeros_like(self._energy)
        self._draws: list[Tensor] = []

    def advance(self, steps: int) -> tuple[Tensor, Tensor]:
        for _ in range(steps):
            self._transition()
            self._draws.append(self._z)
        return self._z, self._energy

    def move(self, z: Tensor, moved: Tensor) -> None:
        if len(rows := moved.nonzero()[:, 0]):
            self._adopt(rows, z[rows], *self._forces(z[rows]))

    def tune(self, steps: int, target_accept: float, advance: Callable[[int], None]) -> None:
        scheme = DualAveraging(self._step_size.log(), gamma=_SHRINKAGE)
        for _ in range(steps):
            advance(1)
            scheme.step(target_accept - self._acceptance)
            self._step_size = scheme.get_state()[0].exp()
        self._step_size = scheme.get_state()[1].exp()

    def draws(self) -> Tensor:
        return torch.stack(self._draws, 1)

    def _transition(self) -> None:
        # Drawn on the CPU, so that a seed gives the same numbers whatever the device.
        momentum = torch.randn(self._z.shape, dtype=torch.float64, device="cpu").to(self._z)
        uniform = torch.rand(len(momentum), dtype=torch.float64, device="cpu").to(self._z)
        before = self._energy + 0.5 * momentum.square().sum(-1)
        z, energy, gradient = self._z.clone(), self._energy.clone(), self._gradient.clone()
        remaining = leapfrog_steps(random_length(), self._step_size)
        while len(rows := remaining.nonzero()[:, 0]):
            step = self._step_size[rows, None]
            halfway = momentum[rows] - 0.5 * step * gradient[rows]
            z[rows] += step * halfway
            energy[rows], gradient[rows] = self._forces(z[rows])
            momentum[rows] = halfway - 0.5 * step * gradient[rows]
            remaining[rows] -= 1
        error = (energy + 0.5 * momentum.square().sum(-1) - before).nan_to_num(math.inf)
        self._divergences += error > _DIVERGENT
        self._acceptance = (-error).exp().clamp_max(1)
        rows = (uniform < self._acceptance).nonzero()[:, 0]
        self._adopt(rows, z[rows], energy[rows], gradient[rows])

    def _adopt(self, rows: Tensor, z: Tensor, energy: Tensor, gradient: Tensor) -> None:
        pairs = ((self._z, z), (self._energy, energy), (self._gradient, gradient))
        self._z, self._energy, self._gradient = (old.index_copy(0, rows, new) for old, new in pairs)
