"""What every contender's measurement has in common."""

import gc
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from workloads import Workload

EFFECTIVE_DRAWS = 1000
REFITS, REPLICATES = 1000, 200
WARMING = Workload(30, 2, matern=True)  # solved first and untimed, so that no timing includes loading code


class Estimate(TypedDict):
    """A posterior mean in log coordinates, and what it cost."""

    seconds: float  # for EFFECTIVE_DRAWS of the worst parameter
    ess: float  # of the worst parameter, in the run as it was made
    mean: list[float]
    mcse: list[float]
    method: str


def repeated[Result](run: Callable[[int], Result], most: int = 5, seconds: float = 5.0) -> list[Result]:
    """The results for seeds 0, 1, ..., stopping early once the time is used up."""
    deadline = time.perf_counter() + seconds
    results = [run(0)]
    while len(results) < most and time.perf_counter() < deadline:
        results.append(run(len(results)))
    return results


def timed[Result](verb: Callable[[Any], Result], subject: Any) -> tuple[Result, float]:
    gc.collect()  # of what earlier runs left behind
    start = time.perf_counter()
    result = verb(subject)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
