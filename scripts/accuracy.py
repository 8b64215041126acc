"""Measures whether the posterior's reported errors can be believed, and prints Markdown tables.

    python scripts/accuracy.py errors --data FOLDER    # the folder holds yacht.csv, concrete.csv and airfoil.csv
    python scripts/accuracy.py calibration
    python scripts/accuracy.py refits --data FOLDER

`errors` runs the default method with many seeds on each hard posterior. A mean's true error, divided by its reported
`mcse`, should have a root mean square near 1. The reference is Grid for up to three parameters, and otherwise a long
run of NUTS, whose own error is counted in the divisor. "scatter" takes the average over the seeds as the truth
instead, which has almost no noise but would hide a bias. `calibration` ranks true parameters in their posteriors.
`refits` counts the bootstrap's replicates for which the full search of `mle` finds a higher maximum.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from bench.tables import Row, print_table
from calibration import QUANTITIES, ranks, uniformity
from hard_problems import FROM_FILES, GENERATED, PRIORS, hard_problem
from torch import Tensor

import torchbvm as bvm
from torchbvm.inference.mle import finish
from torchbvm.inference.search import Search
from torchbvm.studies.data import simulated

METHODS = {
    "default": None,
    "Importance": bvm.Importance(),
    "Grid": bvm.Grid(),
    "NUTS": bvm.NUTS(draws=64),
    "HMC": bvm.HMC(draws=64),
    "BatchedHMC": bvm.BatchedHMC(draws=32),
}


class Reference(NamedTuple):
    mean: Tensor
    mcse: Tensor
    description: str


def reference_posterior(problem: bvm.Problem, draws: int, first_seed: int) -> Reference:
    """Up to three runs of NUTS, until those that pass their checks are together worth a tenth of one run's draws.

    They are pooled, because the run with the largest ESS tends to be one that missed a tail.
    """
    if len(problem.names) <= 3:
        grid = bvm.posterior(problem, bvm.Grid(max_nodes=2_000_000), progress=False)
        return Reference(grid.mean, grid.mcse, "Grid")
    method, runs = bvm.NUTS(draws=draws // 32, chains=32, warmup=24, target_accept=0.85, max_depth=6), []
    for seed in range(first_seed, first_seed + 3):
        runs.append(bvm.posterior(problem, method, seed, progress=False))
        passed = [run for run in runs if run.converged]
        moments = [torch.stack([run.mean, run.covariance.diagonal(), run.mcse.square()]) for run in passed or runs]
        mean, variance, squared_error = torch.stack(moments).mean(0)
        mcse = (squared_error / len(moments)).sqrt()
        ess = (variance / mcse.square()).min()
        if passed and ess > draws / 10:
            break
    return Reference(mean, mcse, f"NUTS, ESS {ess:,.0f}" + ("" if passed else ", failed its checks"))


def errors(name: str, prior: str, folder: Path | None, seeds: int, draws: int) -> Row:
    problem = hard_problem(name, prior, folder)
    reference = reference_posterior(problem, draws, first_seed=seeds)
    results = [bvm.posterior(problem, seed=seed, progress=False) for seed in range(seeds)]
    passed = [result for result in results if result.converged]
    row: dict[str, object] = {
        "posterior": name,
        "prior": prior,
        "p": len(problem.names),
        "reference": reference.description,
        "passed": ", ".join(f"{count} {method}" for method, count in Counter(r.method for r in passed).items()),
        "median values": sorted(result.evaluations for result in results)[seeds // 2],
    }
    if len(passed) > 1:
        means, mcse = (torch.stack(column) for column in zip(*((r.mean, r.mcse) for r in passed), strict=True))
        squares = ((means - reference.mean) / mcse.hypot(reference.mcse)).square()
        row["RMS"], row["worst parameter"] = float(squares.mean().sqrt()), float(squares.mean(0).max().sqrt())
        row["scatter"] = float(((means - means.mean(0)) / mcse).square().mean().sqrt())
    print(row, file=sys.stderr, flush=True)
    return row


def calibration(method: str, replicates: int) -> Row:
    found = torch.stack([ranks(METHODS[method], seed) for seed in range(replicates)])
    histogram = " ".join(f"{count:.0f}" for count in found[:, -1].histc(10, 0, 1))
    p_values = dict(zip(QUANTITIES, uniformity(found), strict=True))
    return {"method": method, **p_values, "histogram for the log likelihood": histogram}


def refits(name: str, folder: Path | None, replicates: int) -> Row:
    problem = hard_problem(name, "flat", folder)
    result = bvm.bootstrap(problem, replicates, progress=False)
    search = Search(problem, simulated(problem, result.mle.natural, 0, range(replicates)))
    gaps = finish(search, search.optima()).summits.log_likelihood - result.log_likelihood
    counts = {"lower by 0.01": gaps > 0.01, "lower by 0.5": gaps > 0.5, "higher by 0.01": gaps < -0.01}
    return {"problem": name, "p": len(problem.names), **{label: int(flags.sum()) for label, flags in counts.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", choices=["errors", "calibration", "refits"])
    parser.add_argument("--data", type=Path, help="without it, only the generated problems run")
    parser.add_argument("--problems", nargs="+", choices=[*GENERATED, *FROM_FILES])
    parser.add_argument("--priors", nargs="+", choices=PRIORS, default=PRIORS)
    parser.add_argument("--seeds", type=int, default=50, help="and the replicates of `refits`")
    parser.add_argument("--reference-draws", type=int, default=9600)
    parser.add_argument("--replicates", type=int, default=200, help="for `calibration`")
    options = parser.parse_args()
    if options.section == "calibration":
        print_table("P-values for uniform ranks", (calibration(method, options.replicates) for method in METHODS))
        return
    names = options.problems or [*GENERATED, *(FROM_FILES if options.data else ())]
    if options.data is None and FROM_FILES.keys() & names:
        parser.error("these problems need --data")
    if options.section == "refits":
        print_table("Refits against the full search", (refits(name, options.data, options.seeds) for name in names))
        return
    settings = options.data, options.seeds, options.reference_draws
    print_table("True error / mcse", (errors(name, prior, *settings) for name in names for prior in options.priors))


if __name__ == "__main__":
    main()
