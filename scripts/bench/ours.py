"""Our own measurements. Each runs in a process of its own, and each timing starts from a new model."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import psutil
import torch
from arviz_stats.base import array_stats
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP
from paper_model import paper_problem
from untuned import UNTUNED
from workloads import WORKLOADS, Model, Workload

import torchbvm as bvm
from bench.measure import EFFECTIVE_DRAWS, REFITS, REPLICATES, WARMING, Estimate, peak_bytes, repeated, timed
from torchbvm.studies.bootstrap import default_chunk_size

_CHAINS = {"nuts": bvm.NUTS, "batched": bvm.BatchedHMC}

_posterior = partial(bvm.posterior, progress=False)
_diagnose = partial(bvm.diagnose, progress=False)


def posterior(name: str, contender: str = "default") -> Estimate:
    """The run of median cost."""
    family = _CHAINS.get(contender)
    method = family and family(draws=EFFECTIVE_DRAWS // family.chains)

    def run(seed: int) -> Estimate:
        result, seconds = timed(partial(_posterior, method=method, seed=seed), _model(name))
        ess = float(result.ess.min())
        if method:  # by the same estimator as the peers' chains
            draws = result.points.points.T.unflatten(1, (method.chains, -1))
            ess = float(array_stats.ess(draws.numpy(), method="mean").min())
        return Estimate(
            seconds=seconds * max(1.0, EFFECTIVE_DRAWS / ess),
            ess=ess,
            mean=result.mean.tolist(),
            mcse=result.mcse.tolist(),
            method=result.method,
        )

    _posterior(Model(WARMING), method=family and family(draws=32))
    runs = sorted(repeated(run), key=lambda estimate: estimate["seconds"])
    return runs[len(runs) // 2]


def point_estimate(name: str) -> float:
    """Seconds for the MLE and its standard errors."""

    def fit(model: ExactGP) -> torch.Tensor:
        problem = bvm.Problem(model)
        bvm.mle(problem)
        return bvm.information(problem).standard_error

    fit(Model(WARMING))
    return median(repeated(lambda _: timed(fit, _model(name))[1]))


def diagnose(name: str) -> list[float]:
    """Seconds for posterior(model) and for diagnose(model), taken in turn so that they meet the same noise."""
    _diagnose(Model(WARMING))
    pairs = repeated(lambda _: [timed(verb, _model(name))[1] for verb in (_posterior, _diagnose)], seconds=15.0)
    return [median(column) for column in zip(*pairs, strict=True)]


def bootstrap(name: str) -> float:
    """Seconds from the model to the result, which includes the first fit and the posterior."""
    bvm.bootstrap(Model(WARMING), 10, progress=False)
    refit = partial(bvm.bootstrap, replicates=REFITS, progress=False)
    return median(repeated(lambda seed: timed(partial(refit, seed=seed), _model(name))[1]))


def study(size: int) -> float:
    """Seconds for the paper's study at one size."""
    bvm.simulate(paper_problem(), [7], 2, progress=False)
    return timed(partial(bvm.simulate, sizes=[size], replicates=REPLICATES, progress=False), paper_problem())[1]


def replicates(name: str, count: int, device: str = "cpu") -> dict[str, float] | None:
    """Seconds and peak resident bytes for a study on fresh designs: of a fitted workload, or as in "paper-200"."""
    if device == "cuda" and not torch.cuda.is_available():
        return None
    if name in WORKLOADS:
        size, problem = WORKLOADS[name].n, bvm.Problem(bvm.mle(_model(name).to(device)).to_model())
    else:
        size, problem = int(name.removeprefix("paper-")), paper_problem(device=device)
    simulate = partial(bvm.simulate, progress=False)
    simulate(problem, [20], 4)
    seconds = timed(partial(simulate, sizes=[size], replicates=count), problem)[1]
    return {"seconds": seconds, "bytes": peak_bytes()}


def on_device(name: str, device: str) -> dict[str, float] | None:
    """Seconds for the posterior from the model and, for a workload, for the refits that follow it."""
    if device == "cuda" and not torch.cuda.is_available():
        return None
    bvm.bootstrap(Model(WARMING).to(device), 10, progress=False)
    runs = repeated(lambda seed: timed(partial(_posterior, seed=seed), _model(name).to(device)))
    seconds = {"posterior": median(seconds for _, seconds in runs)}
    if name in WORKLOADS:
        result = runs[0][0]
        count = REFITS if device == "cuda" else min(REFITS, 2 * default_chunk_size(result.problem))
        refit = partial(bvm.bootstrap, replicates=count, progress=False)
        seconds["refits"] = median(repeated(lambda seed: timed(partial(refit, seed=seed), result)[1])) * REFITS / count
    return seconds


def cholesky(name: str) -> list[float]:
    """Seconds for the default posterior, the seconds of those spent factorising, and the number of evaluations."""

    def run(seed: int) -> list[float]:
        model = _model(name)
        with _factorisation_times() as times:
            result, seconds = timed(partial(_posterior, seed=seed), model)
        return [seconds, sum(times), result.evaluations]

    _posterior(Model(WARMING))
    runs = sorted(repeated(run))
    return runs[len(runs) // 2]


def memory(name: str) -> dict[str, int]:
    """The peak resident bytes of diagnose(model) above those with the model in hand, and the problem's sizes."""
    _diagnose(Model(WARMING))
    model = _model(name)
    gc.collect()
    baseline = psutil.Process().memory_info().rss
    _diagnose(model)
    peak = peak_bytes()
    p = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return {"bytes": peak - baseline, "n": model.train_targets.numel(), "d": model.train_inputs[0].shape[-1], "p": p}


def stages(name: str) -> dict[str, Any]:
    """One pass from the model to the report. Each stage is timed alone and builds on the one before."""
    model = _model(name)
    _diagnose(Model(WARMING))
    with _factorisation_times() as times:
        problem, problem_seconds = timed(bvm.Problem, model)
        _, mle_seconds = timed(bvm.mle, problem)
        result, posterior_seconds = timed(_posterior, problem)
    _, diagnose_seconds = timed(_diagnose, result)
    return {
        "n": model.train_targets.numel(),
        "p": len(problem.names),
        "Problem s": problem_seconds,
        "mle s": mle_seconds,
        "posterior s": posterior_seconds,
        "diagnose s": diagnose_seconds,
        "method": result.method,
        "evaluations": result.evaluations,
        "worst ESS": float(result.ess.min()),
        "Cholesky %": 100 * sum(times) / (problem_seconds + mle_seconds + posterior_seconds),
    }


def training(name: str) -> dict[str, float]:
    """Milliseconds for one step of Adam under GPyTorch's defaults, and for the standard errors."""
    model = Model(Workload(int(name.removeprefix("n")), 1, matern=False))
    objective = ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)

    def step(model: ExactGP) -> None:
        optimiser.zero_grad()
        (-objective(model(*model.train_inputs), model.train_targets)).backward()
        optimiser.step()

    pairs = repeated(lambda _: [timed(verb, model)[1] for verb in (step, bvm.standard_errors)], 21, 20.0)
    one_step, errors = (1e3 * median(column) for column in zip(*pairs, strict=True))
    return {"one step, ms": one_step, "standard_errors, ms": errors, "ratio": errors / one_step}


def _model(name: str) -> ExactGP:
    return Model(WORKLOADS[name]) if name in WORKLOADS else UNTUNED[name]()


@contextmanager
def _factorisation_times() -> Iterator[list[float]]:
    times: list[float] = []
    factorise = torch.linalg.cholesky_ex

    def counted(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = factorise(*arguments, **options)
        times.append(time.perf_counter() - start)
        return result

    with mock.patch.object(torch.linalg, "cholesky_ex", counted):
        yield times
