"""Chains of Pyro's that share their step size, and have their gradients computed together.

This is the only code that reads the private state of Pyro's kernels. Their bookkeeping stays on the CPU.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import pyro.infer.mcmc
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbvm.samplers.ensemble import Chains, Forces
from torchbvm.samplers.lockstep import ask, in_lockstep
from torchbvm.samplers.trajectory import leapfrog_steps, random_length

_STEPS_PER_UPDATE = 2  # of the step size, during the warm-up


class PyroChains(Chains):
    """For one data set."""

    def __init__(self, kernel: Callable[..., Any], forces: Forces, step_size: float) -> None:
        self._kernel, self._forces, self._step_size = kernel, forces, step_size
        self._chains: list[_Chain] = []

    @property
    def divergences(self) -> Tensor:
        count = sum(len(chain.kernel.diagnostics()["divergences"]) for chain in self._chains)
        return torch.tensor([count], device="cpu")

    def restart(self, z: Tensor) -> None:
        options = {"potential_fn": _potential, "adapt_step_size": False, "adapt_mass_matrix": False}
        self._chains = [_Chain(self._kernel(**options), start) for start in z[0].cpu()]
        in_lockstep([functools.partial(chain.kernel.setup, 0) for chain in self._chains], self._answer)

    def advance(self, steps: int) -> tuple[Tensor, Tensor]:
        in_lockstep([functools.partial(chain.advance, steps, self._step_size) for chain in self._chains], self._answer)
        z = torch.stack([chain.draws[-1] for chain in self._chains])
        return z[None], z.new_tensor([[chain.energy for chain in self._chains]])

    def move(self, z: Tensor, moved: Tensor) -> None:
        for chain, point, moves in zip(self._chains, z[0].cpu(), moved[0].tolist(), strict=True):
            if moves:
                chain.move_to(point)

    def tune(self, steps: int, target_accept: float, advance: Callable[[int], None]) -> None:
        """Robbins and Monro's iteration on its logarithm. The gain falls each time that the error changes sign."""
        crossings, last_error = 0, 0.0
        for _ in range(0, steps, _STEPS_PER_UPDATE):
            before = sum(chain.acceptance for chain in self._chains)
            advance(_STEPS_PER_UPDATE)
            accepted = sum(chain.acceptance for chain in self._chains) - before
            error = accepted / (_STEPS_PER_UPDATE * len(self._chains)) - target_accept
            crossings, last_error = crossings + (error * last_error < 0), error
            self._step_size *= math.exp(2 * error / (1 + crossings / 2))

    def draws(self) -> Tensor:
        return torch.stack([torch.stack(chain.draws) for chain in self._chains])[None]

    def _answer(self, z: Tensor) -> Iterator[tuple[float, Tensor]]:
        energy, gradient = self._forces(z[None])
        return zip(energy[0].tolist(), gradient[0].cpu(), strict=True)


class JitteredHMC(pyro.infer.mcmc.HMC):
    @property
    def num_steps(self) -> int:
        return int(leapfrog_steps(random_length(), self.step_size))


class _Chain:
    def __init__(self, kernel: Any, start: Tensor) -> None:
        self.kernel = kernel
        self.draws: list[Tensor] = []
        self.move_to(start)
        kernel.initial_params = self._state

    @property
    def acceptance(self) -> float:
        """The sum of the steps' acceptance probabilities."""
        return self.kernel._mean_accept_prob * len(self.draws)

    @property
    def energy(self) -> float:
        """Of the last draw."""
        return float(self.kernel._potential_energy_last)

    def move_to(self, z: Tensor) -> None:
        self._state = {"z": z.clone()}
        self.kernel.clear_cache()

    def advance(self, steps: int, step_size: float) -> None:
        self.kernel._adapter.step_size = step_size
        for _ in range(steps):
            self._state = self.kernel.sample(self._state)
            self.draws.append(self._state["z"].detach())


def _potential(state: dict[str, Tensor]) -> Tensor:
    """Pyro differentiates this, so it is the tangent plane at z."""
    z = state["z"]
    energy, gradient = ask(z.detach())
    plane = gradient.dot(z)
    return plane + (energy - plane.item()) if math.isfinite(energy) else plane + math.inf


@contextlib.contextmanager
def without_validation() -> Iterator[None]:
    """Pyro's checks of its own coin flips take a third of a step. It restores its setting, but overwrites torch's."""
    torch_setting = Distribution._validate_args
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        Distribution.set_default_validate_args(torch_setting)
