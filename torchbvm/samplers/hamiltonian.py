"""Pyro's NUTS and HMC, and a batched HMC, on a density that a short run of importance sampling has whitened.

Every few steps a chain is also offered an independent draw from that run's proposal, by the Metropolis rule. This lets
it cross between modes, and the offered points give the evidence by bridge sampling.
"""

import abc
import functools
from dataclasses import dataclass
from typing import ClassVar

import pyro.infer.mcmc
import torch

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.isolation import borrowed_generator, next_seed
from torchbvm.numerics.progress import progress_bar
from torchbvm.samplers.batched_chains import BatchedChains
from torchbvm.samplers.chains import Offers, chain_checks, weighted_draws
from torchbvm.samplers.contract import Method, Run, Sketch, Target
from torchbvm.samplers.ensemble import Chains, Ensemble, Forces
from torchbvm.samplers.importance import Importance
from torchbvm.samplers.pyro_chains import JitteredHMC, PyroChains, without_validation

_GOOD_SKETCH = 0.15  # the efficiency above which its covariance needs no further adapting
_LONGEST = 10  # times the draws asked for


@dataclass(frozen=True)
class _Hamiltonian(Method):
    """
    Args:
        draws: kept from each chain.
        chains: run side by side, each from its own start, with their gradients in one batch.
        warmup: steps of each chain before those. By default the chains share 64 where the whitening is good, and
            otherwise 400.
        ess: if given, draw up to ten times as many, until the checks pass with this effective sample size.
        target_accept: raise it towards 1 against divergences.
    """

    draws: int = 250
    chains: int = 8
    warmup: int | None = None
    ess: int | None = None
    target_accept: float = 0.8

    _LEAST_WARMUP: ClassVar[int] = 8

    def __post_init__(self) -> None:
        require_count("draws", self.draws, 32)
        require_count("chains", self.chains, 1)
        for name in ("warmup", "ess"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        if not (isinstance(self.target_accept, float) and 0 < self.target_accept < 1):
            raise ArgumentError(f"target_accept must be a number between 0 and 1, not {self.target_accept!r}.")

    @abc.abstractmethod
    def _chains(self, forces: Forces, step_size: float) -> Chains: ...

    def run(self, target: Target, generator: torch.Generator, sketch: Sketch | None, progress: bool) -> Run:
        if sketch is None:
            size = 100 + 15 * target.dimension
            sketch = Importance(size, 20 * size).run(target, generator, None, progress).sketch
        assert sketch is not None
        good = sketch.efficiency > _GOOD_SKETCH
        warmup = self.warmup or max(self._LEAST_WARMUP, (64 if good else 400) // self.chains)
        offers = Offers(target, sketch.proposal, generator)
        with (
            progress_bar(type(self).__name__, "steps", progress, self.chains * (warmup + self.draws)) as bar,
            borrowed_generator(next_seed(generator), torch.device("cpu")),
            without_validation(),
        ):
            ensemble = Ensemble(target, sketch, offers, self._chains, self.chains, bar.update)
            ensemble.warm_up(warmup, self.target_accept, rewhiten=not good)
            for _ in range(_LONGEST if self.ess else 1):
                ensemble.advance(self.draws)
                points = weighted_draws(ensemble.draws(), offers, target)
                checks, failure = chain_checks(points, self.chains, ensemble.chains.divergences, self.ess)
                hopeless = checks["r_hat"] > 1.3 or checks["divergences"] > 0.03 * len(points.points)
                if failure is None or hopeless:
                    break
        return Run(points, checks, failure, sketch)


@dataclass(frozen=True)
class NUTS(_Hamiltonian):
    """Pyro's No-U-Turn sampler, for more parameters than `Importance` can manage.

    Args:
        max_depth: a trajectory takes fewer than 2 to this power gradients.
    """

    max_depth: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_depth", self.max_depth, 1)

    def _chains(self, forces: Forces, step_size: float) -> Chains:
        return PyroChains(functools.partial(pyro.infer.mcmc.NUTS, max_tree_depth=self.max_depth), forces, step_size)


@dataclass(frozen=True)
class HMC(_Hamiltonian):
    """Pyro's Hamiltonian Monte Carlo, with a trajectory of random length."""

    def _chains(self, forces: Forces, step_size: float) -> Chains:
        return PyroChains(JitteredHMC, forces, step_size)


@dataclass(frozen=True)
class BatchedHMC(_Hamiltonian):
    """The same as `HMC`, but with no Python work for each chain, so that many chains stay on the device."""

    draws: int = 125
    chains: int = 16

    _LEAST_WARMUP: ClassVar[int] = 24  # each chain tunes its step size alone

    def _chains(self, forces: Forces, step_size: float) -> Chains:
        return BatchedChains(forces, step_size)
