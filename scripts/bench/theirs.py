"""The peers' measurements. Each runs in a process of its own."""

import importlib
import statistics

import numpy as np
import torch
from arviz_stats.base import array_stats
from peers import NotInstalledError
from workloads import WORKLOADS

from bench.measure import EFFECTIVE_DRAWS, REFITS, REPLICATES, WARMING, Estimate, repeated

TIMED_REFITS, TIMED_FITS = 50, 2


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
    from peers.botorch_fit import fit_seconds  # BoTorch would change GPyTorch's settings under the Pyro recipe

    fit_seconds(WARMING)
    return statistics.median(repeated(lambda _: fit_seconds(WORKLOADS[workload])))


def bootstrap(workload: str) -> float:
    """Seconds for a loop of BoTorch's fits, scaled up from a few."""
    from peers.botorch_fit import refit_seconds

    refit_seconds(WARMING, 2)
    return refit_seconds(WORKLOADS[workload], TIMED_REFITS) * REFITS / TIMED_REFITS


def study(size: int) -> float:
    """Seconds for a loop of NumPyro's fits to the paper's data sets of one size, scaled up from a few."""
    from paper_model import paper_problem
    from peers.numpyro_nuts import sample_paper

    import torchbvm as bvm

    ours = bvm.simulate(paper_problem(), [size], TIMED_FITS, progress=False)
    seconds = 0.0
    for index in range(TIMED_FITS):
        model = ours.replicate(size, index).model_at(torch.ones(1))
        chain = sample_paper(model.train_inputs[0].numpy(), model.train_targets.numpy(), 200, 1000, seed=index)
        seconds += chain.warmup_seconds + chain.sampling_seconds
        error = float(array_stats.mcse(chain.draws.T, method="mean"))
        assert abs(chain.draws.mean() - ours.posterior_mean[0, index].item()) < 5 * error, "the posteriors differ"
    return seconds * REPLICATES / TIMED_FITS
