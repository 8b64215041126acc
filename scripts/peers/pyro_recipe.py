"""GPyTorch's own route to a posterior: ``pyro_sample_from_prior`` under Pyro's NUTS."""

import time

import gpytorch
import pyro
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_median
from workloads import MEAN, Model, Workload

from peers import Chain

SITES = (
    "likelihood.noise_covar.noise_prior",
    "mean_module.mean_prior",
    "covar_module.outputscale_prior",
    "covar_module.base_kernel.lengthscale_prior",
)


def sample(workload: Workload, warmup: int, draws: int, seed: int) -> Chain:
    model = Model(workload)
    pyro.set_rng_seed(seed)
    pyro.enable_validation(False)

    def joint() -> None:
        drawn = model.pyro_sample_from_prior()
        pyro.sample("y", drawn.likelihood(drawn(*drawn.train_inputs)), obs=model.train_targets)

    times: list[float] = []
    mcmc = MCMC(
        NUTS(joint, init_strategy=init_to_median),
        num_samples=draws,
        warmup_steps=warmup,
        disable_progbar=True,
        hook_fn=lambda *_: times.append(time.perf_counter()),
    )
    with gpytorch.settings.fast_computations(False, False, False), gpytorch.settings.debug(False):
        joint()  # the first call loads code
        start = time.perf_counter()
        mcmc.run()
    samples = mcmc.get_samples()
    natural = torch.cat([samples[site].reshape(draws, -1) for site in SITES], -1)
    theta = natural.log()
    theta[:, MEAN] = natural[:, MEAN]
    return Chain(theta.numpy(), times[warmup - 1] - start, times[-1] - times[warmup - 1])
