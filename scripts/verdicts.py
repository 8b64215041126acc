"""Measures how often the Wald 95% intervals really cover under each verdict, and prints Markdown tables.

    python scripts/verdicts.py

Each model has default priors, and its data are drawn from the model itself at fresh uniform inputs.
"""

import argparse
import functools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from bench.tables import print_table
from gpytorch import kernels, means
from hard_problems import Regression

import torchbvm as bvm
from torchbvm.diagnostics.findings import VERDICTS

SIZES = (30, 80, 200)
# The smoothness, the lengthscales in the unit cube, the noise, and whether the mean is estimated.
CASES = {
    "RBF, short": (math.inf, [0.04], 0.1, False),
    "RBF, long": (math.inf, [0.2], 0.1, True),
    "Matérn 1/2": (0.5, [0.05], 0.2, False),
    "Matérn 3/2": (1.5, [0.04], 0.3, True),
    "Matérn 5/2": (2.5, [0.03], 0.1, False),
    "RBF, d = 2": (math.inf, [0.12, 0.2], 0.1, False),
    "Matérn 5/2, d = 2": (2.5, [0.12, 0.25], 0.05, True),
}


def model(smoothness: float, lengthscales: list[float], noise: float, with_mean: bool) -> Regression:
    columns = len(lengthscales)
    x = torch.linspace(0, 1, 10, dtype=torch.float64)[:, None].repeat(1, columns)
    family = functools.partial(kernels.MaternKernel, smoothness) if smoothness < math.inf else kernels.RBFKernel
    kernel = family(ard_num_dims=columns)
    built = Regression(x, x[:, 0], kernel, None if with_mean else means.ZeroMean())
    kernel.lengthscale, built.covar_module.outputscale, built.likelihood.noise = torch.tensor(lengthscales), 1.0, noise
    return built


def coverage(shares: np.ndarray) -> str:
    """``shares`` has, for each data set, the share of its intervals that cover."""
    if len(shares) < 10:
        return f"({len(shares)})"
    return f"{100 * shares.mean():.1f} ± {100 * shares.std(ddof=1) / math.sqrt(len(shares)):.1f} ({len(shares):,})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicates", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2, help="set OMP_NUM_THREADS=1 to give each one thread")
    parser.add_argument("--checkpoints", type=Path, help="a folder from which an interrupted run resumes")
    options = parser.parse_args()
    studies = []
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as executor:
        for index, case in enumerate(CASES.values()):
            folder = options.checkpoints and options.checkpoints / str(index)
            seed = options.seed * len(CASES) + index
            studies.append(
                bvm.simulate(model(*case), SIZES, options.replicates, seed=seed, executor=executor, checkpoint=folder)
            )
    verdicts = np.stack([study.verdict for study in studies])
    wald, credible = (
        np.stack([getattr(study, name).nan_to_num(0.0).mean(-1).numpy() for study in studies])
        for name in ("wald_coverage", "credible_coverage")
    )
    parts = {name: np.s_[index] for index, name in enumerate(CASES)}
    parts |= {f"n = {size}": np.s_[:, index] for index, size in enumerate(SIZES)} | {"all": np.s_[:]}
    for title, shares in (("Wald", wald), ("Posterior", credible)):
        rows = (
            {"data sets": label, **{name: coverage(shares[part][verdicts[part] == name]) for name in VERDICTS}}
            for label, part in parts.items()
        )
        print_table(f"{title} 95% intervals that cover, in percent (and the number of data sets)", rows)


if __name__ == "__main__":
    main()
