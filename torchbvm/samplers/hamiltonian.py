"""Pyro's NUTS and HMC, on a density that a short run of importance sampling has whitened.

Every few steps a chain is also offered an independent draw from that run's proposal, by the Metropolis rule. This lets
it cross between modes, and the offered points give the evidence by bridge sampling.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro.infer.mcmc
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.isolation import borrowed_generator, next_seed
from torchbvm.numerics.progress import progress_bar
from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.chains import Offers, chain_checks, weighted_draws
from torchbvm.samplers.contract import Method, Run, Sketch, Target
from torchbvm.samplers.importance import Importance

_STEPS_PER_OFFER = 4
_GOOD_SKETCH = 0.15  # the efficiency above which its covariance needs no further adapting
_LONGEST = 5  # times the draws asked for


@dataclass(frozen=True)
class _Hamiltonian(Method):
    """
    Args:
        draws: kept from each chain.
        chains: run one after another, each from its own start.
        warmup: steps before those. By default 50 where the whitening is good, and otherwise 200.
        ess: if given, draw up to five times as many, until the checks pass with this effective sample size.
        target_accept: raise it towards 1 against divergences.
    """

    draws: int = 500
    chains: int = 4
    warmup: int | None = None
    ess: int | None = None
    target_accept: float = 0.8

    def __post_init__(self) -> None:
        require_count("draws", self.draws, 32)
        require_count("chains", self.chains, 1)
        for name in ("warmup", "ess"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        if not (isinstance(self.target_accept, float) and 0 < self.target_accept < 1):
            raise ArgumentError(f"target_accept must be a number between 0 and 1, not {self.target_accept!r}.")

    @abc.abstractmethod
    def _kernel(self, **options: Any) -> Any: ...

    def _prepare_step(self, kernel: Any) -> None:
        pass

    def run(self, target: Target, generator: torch.Generator, sketch: Sketch | None, progress: bool) -> Run:
        if sketch is None:
            size = 100 + 15 * target.dimension
            sketch = Importance(size, 20 * size).run(target, generator, None, progress).sketch
        assert sketch is not None
        good = sketch.efficiency > _GOOD_SKETCH
        warmup = self.warmup or (50 if good else 200)
        potential, offers = _Potential(target, sketch), Offers(target, sketch.proposal, generator)
        total = self.chains * (warmup + self.draws)
        with (
            progress_bar(type(self).__name__, "steps", progress, total) as bar,
            borrowed_generator(next_seed(generator), torch.device("cpu")),
        ):
            options = {"step_size": 0.7, "adapt_mass_matrix": not good, "target_accept_prob": self.target_accept}
            chains = [
                _Chain(self._kernel(potential_fn=potential, **options), self._prepare_step, potential, start, warmup)
                for start in offers.starts(self.chains)
            ]
            for chain in chains:
                chain.advance(warmup, offers, bar.update)
                chain.forget_draws()
            for _ in range(_LONGEST if self.ess else 1):
                for chain in chains:
                    chain.advance(self.draws, offers, bar.update)
                run = self._summarise(chains, offers, target, sketch)
                if run.failure is None or run.checks["divergences"] > 0.03 * len(run.points.points):
                    break
        return run

    def _summarise(self, chains: list["_Chain"], offers: Offers, target: Target, sketch: Sketch) -> Run:
        u = torch.stack([torch.stack(chain.draws) for chain in chains])
        log_target = u.new_tensor([chain.log_densities for chain in chains])
        points: WeightedPoints = weighted_draws(u, log_target, offers, target)
        divergences = sum(len(chain.kernel.diagnostics()["divergences"]) for chain in chains)
        return Run(points, *chain_checks(points, len(chains), divergences, self.ess), sketch)


@dataclass(frozen=True)
class NUTS(_Hamiltonian):
    """Pyro's No-U-Turn sampler: the slowest method, and the one that copes with most."""

    def _kernel(self, **options: Any) -> Any:
        return pyro.infer.mcmc.NUTS(**options, max_tree_depth=8)


@dataclass(frozen=True)
class HMC(_Hamiltonian):
    """Pyro's Hamiltonian Monte Carlo, with a trajectory of random length."""

    def _kernel(self, **options: Any) -> Any:
        return pyro.infer.mcmc.HMC(**options)

    def _prepare_step(self, kernel: Any) -> None:
        # A fixed length can resonate with the posterior's own period, and return to where it began.
        length = 1.0 + 2.0 * float(torch.rand((), device="cpu"))
        kernel.trajectory_length = min(length, 256 * kernel.step_size)


class _Potential:
    """Minus the log density of z, where u = mean + factor z. Pyro's bookkeeping stays on the CPU."""

    def __init__(self, target: Target, sketch: Sketch) -> None:
        self._target, self._mean, self._factor = target, sketch.mean, torch.linalg.cholesky(sketch.covariance)

    def __call__(self, state: dict[str, Tensor]) -> Tensor:
        z = state["z"]
        value, gradient = self._target.value_and_gradient(self.to_u(z.detach())[None])
        gradient = (gradient[0] @ self._factor).cpu()
        energy = -value.item()
        if not math.isfinite(energy + gradient.sum().item()):
            return z.sum() * 0 + math.inf  # attached to the graph, or Pyro aborts the run
        return energy - gradient.dot(z - z.detach())

    def to_u(self, z: Tensor) -> Tensor:
        return self._mean.addmv(self._factor, z.to(self._mean.device))

    def to_z(self, u: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._factor, (u - self._mean)[:, None], upper=False)[:, 0].cpu()


class _Chain:
    def __init__(
        self, kernel: Any, prepare_step: Callable[[Any], None], potential: _Potential, start: Tensor, warmup: int
    ) -> None:
        self.kernel, self._prepare_step, self._potential = kernel, prepare_step, potential
        self._state = kernel.initial_params = {"z": potential.to_z(start)}
        kernel.setup(warmup)
        self.forget_draws()

    def forget_draws(self) -> None:
        self.draws: list[Tensor] = []
        self.log_densities: list[float] = []

    def advance(self, steps: int, offers: Offers, report: Callable[[int], object]) -> None:
        offered = offers.draw(math.ceil(steps / _STEPS_PER_OFFER))
        for step in range(steps):
            self._prepare_step(self.kernel)
            self._state = self.kernel.sample(self._state)
            u, log_density = self._potential.to_u(self._state["z"].detach()), -float(self.kernel._potential_energy_last)
            self.draws.append(u)
            self.log_densities.append(log_density)
            if step % _STEPS_PER_OFFER == 0:
                point, threshold = next(offered)
                if log_density - offers.proposal.log_density(u[None]).item() < threshold:
                    self._state = {"z": self._potential.to_z(point)}
                    self.kernel.clear_cache()
            report(1)
