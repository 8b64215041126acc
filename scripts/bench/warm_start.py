"""The `warm-start` section: what `start=` saves along a run of Bayesian optimisation."""

from functools import partial

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from botorch.utils.sampling import draw_sobol_samples

import torchbvm as bvm
from bench.measure import timed
from bench.tables import Row

STEPS = 10
_RUNS = {"branin": (Branin(negate=True), 10), "hartmann": (Hartmann(negate=True), 30)}  # and the first design's size


def row(name: str) -> Row:
    """Averages over the steps. The first posterior has no start, and is left out."""
    function, first = _RUNS[name]
    torch.manual_seed(0)
    x = draw_sobol_samples(function.bounds, first, 1)[:, 0]

    def model() -> SingleTaskGP:
        return SingleTaskGP(x, function(x)[:, None], input_transform=Normalize(function.dim, bounds=function.bounds))

    warm, costs, distances, failures = bvm.posterior(model(), progress=False), [], [], 0
    for step in range(1, STEPS + 1):
        acquisition = LogExpectedImprovement(warm.to_botorch(strict=False), function(x).max())
        x = torch.cat([x, optimize_acqf(acquisition, function.bounds, q=1, num_restarts=4, raw_samples=128)[0]])
        posterior = partial(bvm.posterior, seed=step, progress=False)
        cold, cold_seconds = timed(posterior, model())
        warm, warm_seconds = timed(partial(posterior, start=warm), model())
        costs.append([cold.evaluations, warm.evaluations, cold_seconds, warm_seconds])
        distances.append(float(((cold.mean - warm.mean).abs() / cold.mcse.hypot(warm.mcse)).max()))
        failures += (not cold.converged) + (not warm.converged)
    columns = ("cold, likelihood values", "warm, likelihood values", "cold s", "warm s")
    averages = dict(zip(columns, torch.tensor(costs).mean(0).tolist(), strict=True))
    checks = {"largest z": max(distances), "failed checks": failures}
    return {"n": f"{first + 1} to {len(x)}", **averages, "speed-up": averages["cold s"] / averages["warm s"], **checks}
