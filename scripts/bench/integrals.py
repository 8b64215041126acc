"""Integrals of Genz's families on the unit cube, beside Emukit and plain scrambled Sobol points."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean, mean, median

import numpy as np
import torch
from peers import emukit_bq

from bench.isolation import isolated
from bench.tables import Row, print_table
from torchbvm import quadrature as bq

TRIALS, DIMENSIONS = 24, (1, 2, 3)
RACES = [(family, *case) for family in ("oscillatory", "product peak", "gaussian") for case in ((2, 1e-4), (3, 1e-3))]

_MOST_NODES, _RACERS = 128, 3
_INTEGRATORS = {"ours": bq.integrate, "Emukit": lambda pair, _: emukit_bq.integral(*(part.numpy() for part in pair))}


def trials(contender: str, n: int) -> dict[str, dict[str, list[float]]]:
    """For each family, each trial's outcome and seconds."""
    found = {}
    for family in bq.GENZ:
        start = time.perf_counter()
        runs = [
            bq.coverage(
                partial(bq.genz, family, d), _cube(d), n, TRIALS, integrator=_INTEGRATORS[contender], progress=False
            )
            for d in DIMENSIONS
        ]
        names, count = ("covered", "error", "interval_score"), TRIALS * len(DIMENSIONS)
        found[family] = {name: torch.cat([getattr(run, name) for run in runs]).double().tolist() for name in names}
        found[family]["seconds"] = [(time.perf_counter() - start) / count] * count
    return found


def race(contender: str) -> list[list[float]]:
    """For each of the `RACES`: the seconds and the nodes until the true error first falls to its goal, on average."""
    reach = _our_time if contender == "ours" else _their_time
    reach(bq.genz("gaussian", 1), 1, 1e-2)  # loads code
    each = ([reach(bq.genz(family, d, seed), d, goal) for seed in range(_RACERS)] for family, d, goal in RACES)
    return [list(map(mean, zip(*runs, strict=True))) for runs in each]


def eight_dimensions(family: str) -> Row:
    rows = []
    for seed in range(3):
        (function, truth), x = bq.genz(family, 8, seed), bq.sobol(_cube(8), 512, seed)
        start = time.perf_counter()
        result = bq.integrate((x, function(x)), _cube(8))
        seconds, (lower, upper) = time.perf_counter() - start, result.interval().tolist()
        errors = [abs(float(estimate) / truth - 1) for estimate in (result.mean, function(x).mean())]
        rows.append([*errors, seconds, lower <= truth <= upper])
    ours, plain, seconds, covered = zip(*rows, strict=True)
    summary = {"our relative error": geometric_mean(ours), "Sobol's": geometric_mean(plain)}
    return {"family": family, **summary, "covered": f"{sum(covered)} of {len(rows)}", "seconds": median(seconds)}


def section() -> None:
    print_table("95% intervals from scrambled Sobol nodes, for d = 1 to 3", _coverage_rows())
    ours, theirs = (isolated("integrals.race", contender) for contender in _INTEGRATORS)
    rows = (
        {"family": family, "d": d, "error": goal, "our s": a[0], "Emukit's s": b[0], "ratio": a[0] / b[0]}
        | {"our nodes": a[1], "Emukit's nodes": b[1]}
        for (family, d, goal), a, b in zip(RACES, ours, theirs, strict=True)
    )
    print_table("The sequential loop, to a true error", rows)
    print_table("d = 8, with 512 nodes", [isolated("integrals.eight_dimensions", family) for family in bq.GENZ])


def _coverage_rows() -> Iterator[Row]:
    for n in (8, 32):
        results = {contender: isolated("integrals.trials", contender, n) for contender in _INTEGRATORS}
        for family in (*bq.GENZ, "all"):
            row: dict[str, object] = {"n": n, "family": family}
            for contender, found in results.items():
                chosen = [values for name, values in found.items() if family in (name, "all")]
                covered, error, score, seconds = (np.concatenate([each[key] for each in chosen]) for key in chosen[0])
                row |= {f"{contender}: % covered": 100 * covered.mean(), f"{contender}: median error": np.median(error)}
                row |= {
                    f"{contender}: median score": np.median(score),
                    f"{contender}: 90% score": np.quantile(score, 0.9, method="lower"),
                }
                row |= {f"{contender}: s": seconds.mean()}
            yield row


def _our_time(integrand: bq.Integrand, dimension: int, goal: float) -> tuple[float, int]:
    """Of the first call whose budget suffices, which is what the loop costs if it is stopped there."""
    for budget in range(16, _MOST_NODES + 1, 8):
        start = time.perf_counter()
        result = bq.integrate(integrand.function, _cube(dimension), max_evals=budget, progress=False)
        if abs(result.mean - integrand.integral) <= goal:
            break
    return time.perf_counter() - start, budget


def _their_time(integrand: bq.Integrand, dimension: int, goal: float) -> tuple[float, int]:
    np.random.seed(0)
    start, first = time.perf_counter(), bq.sobol(_cube(dimension), 16).numpy()
    estimates = emukit_bq.loop(lambda x: integrand.function(torch.from_numpy(x)).numpy(), first)
    for count, estimate in zip(itertools.count(len(first)), estimates):
        if abs(estimate - integrand.integral) <= goal or count == _MOST_NODES:
            break
    return time.perf_counter() - start, count


def _cube(dimension: int) -> bq.Uniform:
    return bq.Uniform([0] * dimension, [1] * dimension)
