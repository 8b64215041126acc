"""The sections that have one row for each model. A row is None where a measurement failed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from paper_model import SIZES
from untuned import UNTUNED
from workloads import WORKLOADS

from bench.isolation import isolated
from bench.measure import REFITS, REPLICATES
from bench.tables import Row, print_table

_SCALED_FROM = {"paper-200": 200, "paper-500": 32, "mid": 32, "big": 8}  # replicates that one core is timed for


class Section(NamedTuple):
    title: str
    row: Callable[[str], Row | None]
    models: Sequence[str] = tuple(WORKLOADS)  # those measured unless others are asked for
    needs_peer: bool = False  # and so can measure only the workloads

    def run(self, models: Sequence[str] | None) -> None:
        names = [name for name in models or self.models if name in WORKLOADS or not self.needs_peer]
        print_table(self.title, [{"model": name, **(self.row(name) or {"note": "failed"})} for name in names])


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


def _questions(name: str) -> Row | None:
    return isolated("ours.questions", name)


def _untuned(name: str) -> Row | None:
    return isolated("ours.stages", name)


def study() -> None:
    seconds = {size: (isolated("ours.study", size), isolated("theirs.study", size)) for size in SIZES}
    if all(map(all, seconds.values())):
        seconds["all"] = tuple(map(sum, zip(*seconds.values(), strict=True)))
    rows = (
        {"n": size, "simulate s": ours, "loop of NumPyro s": theirs, "speed-up": ours and theirs and theirs / ours}
        for size, (ours, theirs) in seconds.items()
    )
    print_table(f"The paper's study, with {REPLICATES} replicates", rows)


SECTIONS = {
    "mle": Section("A point estimate", _mle, needs_peer=True),
    "diagnose": Section("What diagnose adds to the posterior", _diagnose),
    "cores": Section("The default posterior on two cores", _cores),
    "cholesky": Section("The default posterior's time in the Cholesky factorisation", _cholesky),
    "memory": Section("Peak memory of diagnose, above the baseline", _memory, ("big", "n2000")),
    "bootstrap": Section(f"A bootstrap of {REFITS:,} refits", _bootstrap, ("small", "mid", "ard"), needs_peer=True),
    "gpu": Section(f"A GPU against one core: the posterior, and {REFITS:,} refits", _gpu, (*WORKLOADS, "n2000")),
    "gpu-study": Section(f"A GPU against one core: a study of {REFITS:,} data sets", _gpu_study, tuple(_SCALED_FROM)),
    "growth": Section("Peak memory of a study", _growth, ("paper-50",)),
    "questions": Section("Seconds for the calls that follow a report", _questions, ("n100", "n1000")),
    "untuned": Section("Models that were not tuned to, stage by stage", _untuned, tuple(UNTUNED)),
}
