"""Pyro's NUTS and HMC, and a batched HMC, on a density that a short run of importance sampling has whitened.

Every few steps a chain is also offered an independent draw from that run's proposal, by the Metropolis rule. This lets
it cross between modes, and the offered points give the evidence by bridge sampling.
"""

import abc
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import ClassVar

import pyro.infer.mcmc
import torch

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.batching import how_many_fit
from torchbvm.numerics.isolation import borrowed_generator, next_seed
from torchbvm.numerics.progress import progress_bar
from torchbvm.numerics.stacks import select
from torchbvm.samplers.batched_chains import BatchedChains
from torchbvm.samplers.chains import Offers, chain_outcomes, weighted_draws
from torchbvm.samplers.contract import MOST_POINTS, Job, Method, Outcome, Run, Sketch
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
    _MANY_DATA_SETS: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count("draws", self.draws, 32)
        require_count("chains", self.chains, 1)
        require_count("draws times chains", self.draws * self.chains, 1, MOST_POINTS)
        for name in ("warmup", "ess"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        if not (isinstance(self.target_accept, float) and 0 < self.target_accept < 1):
            raise ArgumentError(f"target_accept must be a number between 0 and 1, not {self.target_accept!r}.")

    @abc.abstractmethod
    def _chains(self, forces: Forces, step_size: float) -> Chains: ...

    def run(self, job: Job) -> Iterator[Run]:
        size = 100 + 15 * job.target.dimension
        pilots = Importance(size, 20 * size).run(job)
        sketches = [(job.data, job.sketch)] if job.sketch else [(pilot.data, pilot.sketch()) for pilot in pilots]
        most = how_many_fit(32 * self.chains * self.draws, job.data.device) if self._MANY_DATA_SETS else 1
        for data, sketch in sketches:
            assert sketch is not None
            for rows in map(list, batched(range(len(data)), most)):
                yield self._sampled(job._replace(data=data[rows]), select(sketch, rows))

    def _sampled(self, job: Job, sketch: Sketch) -> Run:
        good = bool(sketch.efficiency.min() > _GOOD_SKETCH)
        warmup = self.warmup or max(self._LEAST_WARMUP, (64 if good else 400) // self.chains)
        offers = Offers(job, sketch.proposal)
        with (
            progress_bar(type(self).__name__, "steps", job.progress, self.chains * (warmup + self.draws)) as bar,
            borrowed_generator(next_seed(job.generator), torch.device("cpu")),
            without_validation(),
        ):
            ensemble = Ensemble(job, sketch, offers, self._chains, self.chains, bar.update)
            ensemble.warm_up(warmup, self.target_accept, rewhiten=not good)
            for _ in range(_LONGEST if self.ess else 1):
                ensemble.advance(self.draws)
                points = weighted_draws(ensemble.draws(), offers, job)
                outcomes = chain_outcomes(points, self.chains, ensemble.chains.divergences, self.ess)
                if all(_settled(outcome, points.points.shape[1]) for outcome in outcomes):
                    break
        return Run(job.data, points, outcomes, lambda: sketch)


def _settled(outcome: Outcome, draws: int) -> bool:
    """Whether more draws would change nothing."""
    return outcome.failure is None or outcome.checks["r_hat"] > 1.3 or outcome.checks["divergences"] > 0.03 * draws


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
    """The same as `HMC`, but with no Python work for each chain, and in a study with many data sets at once."""

    draws: int = 125
    chains: int = 16

    _LEAST_WARMUP: ClassVar[int] = 24  # each chain tunes its step size alone
    _MANY_DATA_SETS: ClassVar[bool] = True

    def _chains(self, forces: Forces, step_size: float) -> Chains:
        return BatchedChains(forces, step_size)
