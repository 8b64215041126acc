"""Chains of Pyro's that share their whitening and step size, and have their gradients computed together.

This is the only code that reads the private state of Pyro's kernels. Their bookkeeping stays on the CPU.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbvm.numerics.weighted import kish_size, mean_and_factor
from torchbvm.samplers.chains import Offers
from torchbvm.samplers.contract import Sketch, Target
from torchbvm.samplers.lockstep import ask, in_lockstep
from torchbvm.samplers.warp import Warp

_SMOOTHNESS, _REACH = 100, 2.5
_STEPS_PER_OFFER = 8
_STEPS_PER_UPDATE = 2  # of the step size, during the warm-up


class Ensemble:
    """The chains move in z, where warp(u) = mean + factor z."""

    def __init__(
        self,
        target: Target,
        sketch: Sketch,
        offers: Offers,
        kernel: Callable[..., Any],
        count: int,
        report: Callable[[int], object],
    ) -> None:
        self._target, self._offers, self._kernel, self._report = target, offers, kernel, report
        self._sketch = sketch
        self._whiten(sketch.points, sketch.weights)
        self._step_size = 1.2 * target.dimension**-0.25
        self._restart(offers.starts(count))

    @property
    def divergences(self) -> int:
        return sum(len(chain.kernel.diagnostics()["divergences"]) for chain in self._chains)

    def draws(self) -> Tensor:
        """(chains, draws, p), since the warm-up."""
        z = torch.stack([draw for chain in self._chains for draw in chain.draws])
        return self._to_u(z).unflatten(0, (len(self._chains), -1))

    def advance(self, steps: int) -> None:
        for done in range(0, steps, _STEPS_PER_OFFER):
            self._round(min(_STEPS_PER_OFFER, steps - done))

    def warm_up(self, steps: int, target_accept: float, rewhiten: bool) -> None:
        """Pooling the chains makes this several times shorter than Pyro's own, which treats each alone."""
        if rewhiten:
            self._tune_step_size(steps - steps // 4, target_accept)
            u = self.draws()
            even = torch.full_like(u[..., 0], 0.7 / u[..., 0].numel()).flatten()
            self._whiten(
                torch.cat([u.flatten(0, 1), self._sketch.points]), torch.cat([even, 0.3 * self._sketch.weights])
            )
            self._restart(u[:, -1])
        self._tune_step_size(max(1, steps // 4) if rewhiten else steps, target_accept)
        self._restart(self.draws()[:, -1])

    def _tune_step_size(self, steps: int, target_accept: float) -> None:
        """Robbins and Monro's iteration on its logarithm. The gain falls each time that the error changes sign."""
        crossings, last_error = 0, 0.0
        for _ in range(0, steps, _STEPS_PER_UPDATE):
            before = sum(chain.acceptance for chain in self._chains)
            self._round(_STEPS_PER_UPDATE)
            accepted = sum(chain.acceptance for chain in self._chains) - before
            error = accepted / (_STEPS_PER_UPDATE * len(self._chains)) - target_accept
            crossings, last_error = crossings + (error * last_error < 0), error
            self._step_size *= math.exp(2 * error / (1 + crossings / 2))

    def _round(self, steps: int) -> None:
        """Hamiltonian steps, then one offer to each chain."""
        in_lockstep([functools.partial(chain.advance, steps, self._step_size) for chain in self._chains], self._forces)
        u = self._to_u(torch.stack([chain.draws[-1] for chain in self._chains]))
        log_density = u.new_tensor([chain.log_density for chain in self._chains]) + self._warp.forward(u)[1].sum(-1)
        offered, taken = self._offers.challenge(u, log_density)
        for chain, z, moves in zip(self._chains, self._to_z(offered), taken.tolist(), strict=True):
            if moves:
                chain.move_to(z)
        self._report(steps * len(self._chains))

    def _whiten(self, u: Tensor, weights: Tensor) -> None:
        # Smoother than a proposal's warp, because every wrinkle shortens the step.
        self._warp = Warp.fitted(u, weights, min(_SMOOTHNESS, float(kish_size(weights.log())))).within(_REACH)
        self._mean, self._factor = mean_and_factor(self._warp.forward(u)[0], weights)

    def _restart(self, u: Tensor) -> None:
        options = {"potential_fn": _potential, "adapt_step_size": False, "adapt_mass_matrix": False}
        self._chains = [_Chain(self._kernel(**options), z) for z in self._to_z(u)]
        in_lockstep([functools.partial(chain.kernel.setup, 0) for chain in self._chains], self._forces)

    def _forces(self, z: Tensor) -> Iterator[tuple[float, Tensor]]:
        """The energy and its gradient (p,) at each point (B, p). A point that fails gets infinity and no force."""
        warped = self._mean + z.to(self._mean.device) @ self._factor.T
        value, gradient = self._warp.pull_back(warped, *self._target.value_and_gradient(self._warp.inverse(warped)))
        gradient = gradient @ self._factor
        failed = ~(value + gradient.sum(-1)).isfinite()
        energy, gradient = (-value).masked_fill(failed, math.inf), (-gradient).masked_fill(failed[:, None], 0.0)
        return zip(energy.tolist(), gradient.cpu(), strict=True)

    def _to_u(self, z: Tensor) -> Tensor:
        return self._warp.inverse(self._mean + z.to(self._mean.device) @ self._factor.T)

    def _to_z(self, u: Tensor) -> Tensor:
        centred = self._warp.forward(u)[0] - self._mean
        return torch.linalg.solve_triangular(self._factor.T, centred, upper=True, left=False).cpu()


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
    def log_density(self) -> float:
        """Of the last draw, as a warped point."""
        return -float(self.kernel._potential_energy_last)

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
