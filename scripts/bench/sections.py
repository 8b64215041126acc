"""The table of sections, and the rows of the simple ones."""

import importlib
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paper_model import SIZES
from untuned import UNTUNED
from workloads import WORKLOADS

from bench import predictions, vecchia
from bench.isolation import isolated
from bench.measure import REFITS, REPLICATES
from bench.race import race
from bench.tables import Row, print_table

_SCALED_FROM = {"paper-200": 200, "paper-500": 32, "mid": 32, "big": 8}  # replicates that one core is timed for
_TUNED, _EVERY = tuple(WORKLOADS), (*WORKLOADS, *UNTUNED)  # peers solve only the first


class Section(NamedTuple):
    run: Callable[[Sequence[str], Namespace], None]  # prints its tables, given models and the command's options
    models: Sequence[str] = _TUNED  # those measured unless others are asked for
    others: Sequence[str] = ()  # those that it can measure as well

    def chosen(self, asked: Sequence[str] | None) -> Sequence[str]:
        return [name for name in asked if name in (*self.models, *self.others)] if asked else self.models


def by_model(title: str, row: Callable[[str], Row | None], *models: Sequence[str]) -> Section:
    """A table with one row for each model, which is None where a measurement failed. The rest is as in `Section`."""

    def run(names: Sequence[str], _: Namespace) -> None:
        print_table(title, [{"model": name, **(row(name) or {"note": "failed"})} for name in names])

    return Section(run, *models)


def _job(job: str) -> Callable[[str], Row | None]:
    """For a measurement that returns its own row."""
    return lambda name: isolated(job, name)


def _mle(name: str) -> Row | None:
    ours, theirs = isolated("ours.point_estimate", name), isolated("theirs.point_estimate", name)
    if ours is None or theirs is None:
        return None
    return {"mle and standard errors s": ours, "fit_gpytorch_mll s": theirs, "ours / BoTorch": ours / theirs}


def _diagnose(name: str) -> Row | None:
    if (seconds := isolated("ours.diagnose", name)) is None:
        return None
    posterior, diagnose = seconds
    return {"posterior s": posterior, "diagnose s": diagnose, "fraction added": diagnose / posterior - 1}


def _cores(name: str) -> Row | None:
    one, two = (isolated("ours.posterior", name, cores=cores) for cores in (1, 2))
    if one is None or two is None:
        return None
    return {"one core s": one["seconds"], "two cores s": two["seconds"], "speed-up": one["seconds"] / two["seconds"]}


def _cholesky(name: str) -> Row | None:
    if (measured := isolated("ours.cholesky", name)) is None:
        return None
    total, factorising, evaluations = measured
    share = 100 * factorising / total
    return {"evaluations": evaluations, "posterior s": total, "Cholesky s": factorising, "Cholesky %": share}


def _memory(name: str) -> Row | None:
    if (measured := isolated("ours.memory", name)) is None:
        return None
    peak, n, d, p = (measured[key] for key in ("bytes", "n", "d", "p"))
    return {"n": n, "d": d, "p": p, "peak MiB": peak / 2**20, "peak / (p + d) n² doubles": peak / (8 * (p + d) * n**2)}


def _bootstrap(name: str) -> Row | None:
    ours, theirs = isolated("ours.bootstrap", name), isolated("theirs.bootstrap", name)
    if ours is None or theirs is None:
        return None
    return {"bootstrap s": ours, "loop of fit_gpytorch_mll s": theirs, "speed-up": theirs / ours}


def _gpu(name: str) -> Row | None:
    if (gpu := isolated("ours.on_device", name, "cuda")) is None:
        return {"note": "no CUDA device, or failed"}
    if (cpu := isolated("ours.on_device", name, "cpu")) is None:
        return None
    row: dict[str, float] = {}
    for job in gpu:
        row |= {f"{job}, one core s": cpu[job], f"{job}, GPU s": gpu[job], f"{job} speed-up": cpu[job] / gpu[job]}
    return row


def _gpu_study(name: str) -> Row | None:
    if (gpu := isolated("ours.replicates", name, REFITS, "cuda")) is None:
        return {"note": "no CUDA device, or failed"}
    count = _SCALED_FROM.get(name, 32)
    if (cpu := isolated("ours.replicates", name, count)) is None:
        return None
    one_core = cpu["seconds"] * REFITS / count
    return {"one core s": one_core, "GPU s": gpu["seconds"], "speed-up": one_core / gpu["seconds"]}


def _growth(name: str) -> Row | None:
    peaks = {count: isolated("ours.replicates", name, count) for count in (REPLICATES, 10 * REPLICATES)}
    return {f"{count:,} replicates, MiB": peak["bytes"] / 2**20 for count, peak in peaks.items() if peak}


def _study(names: Sequence[str], _: Namespace) -> None:
    sizes = [int(name.removeprefix("paper-")) for name in names]
    seconds = {size: (isolated("ours.study", size), isolated("theirs.study", size)) for size in sizes}
    if len(seconds) > 1 and all(map(all, seconds.values())):
        seconds["all"] = tuple(map(sum, zip(*seconds.values(), strict=True)))
    rows = (
        {"n": size, "simulate s": ours, "loop of NumPyro s": theirs, "speed-up": ours and theirs and theirs / ours}
        for size, (ours, theirs) in seconds.items()
    )
    print_table(f"The paper's study, with {REPLICATES} replicates", rows)


def _imported(module: str) -> Callable[[Sequence[str], Namespace], None]:
    """For a section that needs a package which the others do not."""
    return lambda names, _: importlib.import_module(f"bench.{module}").section(*names)


SECTIONS = {
    "posterior": Section(lambda names, options: race(names, options.contenders, options.effort)),
    "mle": by_model("A point estimate", _mle),
    "diagnose": by_model("What diagnose adds to the posterior", _diagnose, _TUNED, _EVERY),
    "cores": by_model("The default posterior on two cores", _cores, _TUNED, _EVERY),
    "cholesky": by_model("The default posterior's time in the Cholesky factorisation", _cholesky, _TUNED, _EVERY),
    "memory": by_model("Peak memory of diagnose, above the baseline", _memory, ("big", "n2000"), _EVERY),
    "bootstrap": by_model(f"A bootstrap of {REFITS:,} refits", _bootstrap, ("small", "mid", "ard"), _TUNED),
    "gpu": by_model(f"A GPU against one core: the posterior, and {REFITS:,} refits", _gpu, (*_TUNED, "n2000"), _EVERY),
    "gpu-study": by_model(f"A GPU against one core: {REFITS:,} data sets", _gpu_study, tuple(_SCALED_FROM), _TUNED),
    "growth": by_model("Peak memory of a study", _growth, ("paper-50",), _TUNED),
    "calls": Section(_imported("calls"), ("n100", "n1000")),
    "training": by_model("Standard errors in a training loop", _job("ours.training"), ("n100", "n1000")),
    "untuned": by_model("Models that were not tuned to, stage by stage", _job("ours.stages"), tuple(UNTUNED), _TUNED),
    "study": Section(_study, [f"paper-{size}" for size in SIZES]),
    "integrals": Section(_imported("integrals"), ()),
    "predict": by_model("Predictions from 32 components", predictions.row, tuple(predictions.CASES)),
    "botorch": Section(_imported("fully_bayesian"), ("hartmann-50", "hartmann-100", "hartmann-200")),
    "warm-start": by_model("Posteriors along a Bayesian optimisation", _job("warm_start.row"), ("branin", "hartmann")),
    "vecchia": Section(vecchia.section, vecchia.MODELS),
    "vecchia-errors": Section(vecchia.errors, ()),
}
