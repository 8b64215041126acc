"""The peers' measurements. Each runs in a process of its own."""

import importlib
import statistics

import numpy as np
from arviz_stats.base import array_stats
from peers import NotInstalledError
from workloads import WORKLOADS

from bench.measure import EFFECTIVE_DRAWS, REFITS, WARMING, Estimate, repeated

TIMED_REFITS = 50


def posterior(module: str, workload: str, warmup: int, draws: int) -> Estimate | str:
    """One chain of the sampler in ``peers.<module>``, or the reason why it cannot run."""
    try:
        chain = importlib.import_module(f"peers.{module}").sample(WORKLOADS[workload], warmup, draws, seed=1)
    except (ModuleNotFoundError, NotInstalledError) as error:
        return str(error)
    ess = array_stats.ess(chain.draws.T[:, None], method="mean")
    return Estimate(
        seconds=chain.warmup_seconds + chain.sampling_seconds * EFFECTIVE_DRAWS / ess.min(),
        ess=ess.min(),
        mean=chain.draws.mean(0).tolist(),
        mcse=np.sqrt(chain.draws.var(0, ddof=1) / ess).tolist(),
        method=f"{warmup} warm-up + {draws} draws",
    )


def point_estimate(workload: str) -> float:
    """Seconds for BoTorch's fit."""
    from peers.botorch_fit import fit  # importing BoTorch would change GPyTorch's settings under the Pyro recipe

    fit(WARMING)
    return statistics.median(repeated(lambda _: fit(WORKLOADS[workload])[1]))


def bootstrap(workload: str) -> float:
    """Seconds for a loop of BoTorch's fits, scaled up from a few."""
    from peers.botorch_fit import refit_seconds

    refit_seconds(WARMING, 2)
    return refit_seconds(WORKLOADS[workload], TIMED_REFITS) * REFITS / TIMED_REFITS
