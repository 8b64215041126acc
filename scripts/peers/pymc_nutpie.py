"""A PyMC model compiled by Numba and sampled by nutpie, with the squared differences computed once."""

import time

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from workloads import LENGTHSCALES, MEAN, NOISE, OUTPUTSCALE, Workload, data, prior, squared_differences

from peers import Chain


def sample(workload: Workload, warmup: int, draws: int, seed: int) -> Chain:
    x, y = data(workload)
    n, d, matern = workload
    with pm.Model() as model:
        theta = pm.Normal("theta", *prior(workload))
        squared = (pt.exp(-2 * theta[LENGTHSCALES]) @ squared_differences(x).reshape(d, -1)).reshape((n, n))
        if matern:
            r = pt.sqrt(5 * squared + 1e-300)  # the root has no derivative at zero
            correlation = (1 + r + r * r / 3) * pt.exp(-r)
        else:
            correlation = pt.exp(-squared / 2)
        covariance = pt.exp(theta[OUTPUTSCALE]) * correlation + pt.exp(theta[NOISE]) * np.eye(n)
        pm.MvNormal("y", mu=pt.full(n, theta[MEAN]), cov=covariance, observed=y)
    compiled = nutpie.compile_pymc_model(model, jitter_rvs=set())

    start = time.perf_counter()
    trace = nutpie.sample(
        compiled,
        tune=warmup,
        draws=draws,
        chains=1,
        seed=seed,
        progress_bar=False,
        low_rank_modified_mass_matrix=True,  # its nearest thing to a dense mass matrix
        return_raw_trace=True,  # converting to ArviZ is not sampling
    )
    seconds = time.perf_counter() - start
    (points,), (statistics,) = trace.get_arrow_trace()
    # nutpie does not time its phases, so the seconds are split as the gradients were.
    gradients = statistics["n_steps"].to_numpy()
    share = gradients[:warmup].sum() / gradients.sum()
    return Chain(np.array(points["theta"].to_pylist())[warmup:], share * seconds, (1 - share) * seconds)
