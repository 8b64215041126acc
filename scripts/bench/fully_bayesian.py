"""The `botorch` section: `to_botorch` beside `fit_fully_bayesian_model_nuts`."""

import math
from functools import partial
from statistics import mean, median, stdev
from typing import Any

import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from peers import botorch_nuts
from torch import Tensor

import torchbvm as bvm
from bench.isolation import isolated
from bench.measure import timed
from bench.tables import Row, print_table

DATA_SETS, HELD_OUT, NOISE = 3, 1000, 0.05
PEER, METHODS = "BoTorch", {"default": None, "ess=256": bvm.Importance(ess=256)}

_FUNCTION = Hartmann(negate=True, noise_std=NOISE)


def section(*names: str) -> None:
    fits: list[Row] = []
    searches: list[Row] = []
    for size in (int(name.removeprefix("hartmann-")) for name in names):
        results = {contender: isolated("fully_bayesian.measure", contender, size) for contender in (PEER, *METHODS)}
        for contender, result in results.items():
            label = {"n": size, "contender": contender}
            fits.append(label | (_fit_row(result, results[PEER]) if result else {"note": "failed"}))
            if result and result["searches"]:
                searches.append(label | result["searches"])
    print_table("A fully Bayesian fit", fits)
    print_table("Seconds for one optimize_acqf", searches)


def measure(contender: str, size: int) -> dict[str, Any]:
    """A list of each figure over the data sets, and the searches on the first."""
    fit = _their_fit if contender == PEER else partial(_our_fit, METHODS[contender])
    searched = contender in (PEER, "default")  # our others have as many components as the default
    x, y = _data(12, DATA_SETS)
    model, _ = _their_fit(x, y, warmup_steps=8, num_samples=32) if contender == PEER else fit(x, y)  # loads code
    if searched:
        _searches(model, x, y, restarts=1)
    runs, searches = [], None
    for seed in range(DATA_SETS):
        x, y = _data(size + HELD_OUT, seed)
        model, figures = fit(x[:size], y[:size])
        runs.append(figures | {"log density": _log_density(model, x[size:], y[size:])})
        if seed == 0 and searched:
            searches = _searches(model, x[:size], y[:size], restarts=10)
        if seed == 0 and contender == PEER:
            botorch_nuts.require_same_posterior(model, x[:size], y[:size])
    return {name: [run[name] for run in runs] for name in runs[0]} | {"searches": searches}


def _fit_row(result: dict[str, Any], peer: dict[str, Any] | None) -> dict[str, object]:
    seconds = median(result["seconds"])
    row: dict[str, object] = {"fit s": seconds, "slowest s": max(result["seconds"])}
    row["log density"] = f"{mean(result['log density']):.3f}"
    if result is peer:
        return row | {"compilation s": median(result["compiling"])}
    if peer:
        gains = [ours - theirs for ours, theirs in zip(result["log density"], peer["log density"], strict=True)]
        row["speed-up"] = median(peer["seconds"]) / seconds
        row["with compilation"] = (median(peer["seconds"]) + median(peer["compiling"])) / seconds
        row["gain in log density"] = f"{mean(gains):.3f} ± {stdev(gains) / math.sqrt(len(gains)):.3f}"
    return row | {"likelihood values": median(result["evaluations"]), "failed checks": sum(result["failed"])}


def _their_fit(x: Tensor, y: Tensor, **options: int) -> tuple[Any, dict[str, float]]:
    model, compiling, seconds = botorch_nuts.fit(x, y, **options)
    return model, {"seconds": seconds, "compiling": compiling}


def _our_fit(method: bvm.Importance | None, x: Tensor, y: Tensor) -> tuple[Any, dict[str, float]]:
    def fit(_: None) -> tuple[bvm.Posterior, Any]:
        posterior = bvm.posterior(botorch_nuts.same_model(x, y), method, progress=False)
        return posterior, posterior.to_botorch(strict=False)

    (posterior, model), seconds = timed(fit, None)
    return model, {"seconds": seconds, "evaluations": posterior.evaluations, "failed": not posterior.converged}


def _data(size: int, seed: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(seed)
    x = torch.rand(size, _FUNCTION.dim, dtype=torch.float64)
    return x, _FUNCTION(x)[:, None]


@torch.no_grad()
def _log_density(model: Any, x: Tensor, y: Tensor) -> float:
    """Of each point on its own, from either side's BoTorch model."""
    densities = []
    for points, values in zip(x.split(100), y.split(100), strict=True):
        posterior = model.posterior(points, observation_noise=True)
        each = torch.distributions.Normal(posterior.mean, posterior.variance.sqrt()).log_prob(values)
        densities.append(each.logsumexp(0) - math.log(len(each)))
    return float(torch.cat(densities).mean())


def _searches(model: Any, x: Tensor, y: Tensor, restarts: int) -> dict[str, float]:
    """Seconds to build each acquisition function and maximise it."""

    def search(build: partial) -> None:
        torch.manual_seed(0)
        optimize_acqf(build(), _FUNCTION.bounds, q=1, num_restarts=restarts, raw_samples=256 if restarts > 1 else 8)

    builders = partial(LogExpectedImprovement, model, y.max()), partial(qLogNoisyExpectedImprovement, model, x)
    return {"components": model.num_mcmc_samples} | {each.func.__name__: timed(search, each)[1] for each in builders}
