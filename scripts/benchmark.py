"""Times torchbvm beside its peers, and prints Markdown tables. It needs the `benchmark` extra.

    python scripts/benchmark.py                                  # everything
    python scripts/benchmark.py posterior mle --workloads mid ard --contenders default numpyro

Every measurement has a process to itself, pinned to one core (two in the `cores` section), and they run one at a time.
Where the system cannot pin a process, only the thread counts are limited. Compare figures only within one run.

The measure is effective draws per second for the worst parameter: 1,000 divided by the seconds that 1,000 effective
draws cost. The effective size is variance / mcse² for everyone, which for a chain is ArviZ's ESS of the mean.

A peer runs one chain, and costs its warm-up seconds plus 1,000 / (effective draws per second of sampling). So its
chain can be short, and its warm-up still counts exactly once. Its imports and compilation do not count. Short chains
give a rough ESS, and the worst of several rough figures errs low: `--effort` lengthens them. CmdStan runs only where
it is installed; the environment variable CMDSTAN names its folder, and CXX the compiler that it was built with.

Our cost is the whole time from a new model to the result, set-up included. It is scaled up if the run gives fewer
than 1,000 effective draws, and never scaled down. Imports do not count, and the process first solves a different,
tiny problem. Short runs are repeated with up to five seeds, and the median is shown.

"largest z" compares a contender's posterior means with ours, in units of their joint Monte Carlo error.

In the `bootstrap` section BoTorch's loop is timed for 50 refits, and scaled up. In the `gpu` section so is the
CPU, for two whole chunks of refits, and in `gpu-study` for 8 to 200 data sets.

In the `study` section NumPyro takes 200 warm-up steps and 1,000 draws on two data sets of each size, and is
scaled up.

In the `integrals` section both loops start from 16 or 18 Sobol nodes, and stop when their true error first meets the
goal, or at 128 nodes. Emukit's is checked after every node, and ours after every eight.

In the `untuned` section each stage reuses the one before, so posterior(model) costs the first three together, and
the Cholesky share is of that sum.

In the `calls` section each call is timed once, after a pass on a small problem, and reuses what the earlier ones have
computed. The import is timed in new processes, and Python's cache of compiled files should be in place.

In the `predict` section the 32 components are made by hand, and memory is the whole process's peak. GPyTorch is set
to be exact and to cache its factor, takes 1,000 points at a time, is timed for four components and is scaled up.

In the `botorch` section both sides have the kernel, mean and priors of FullyBayesianSingleTaskGP, and three data sets
from Hartmann's function in six dimensions, with noise. BoTorch has its default settings but for the progress bar: it
samples in float32 and keeps 16 of 256 draws. Its compilation is what JAX reports, and is taken out of its fit. Our
time runs from the data to to_botorch(). Seconds are medians, and log densities are means over 1,000 new observations
for each data set. optimize_acqf is timed once, on the first, with 10 restarts from 256 points.

In the `vecchia` section both sides start from arrays or a new model, and end with Fisher's standard errors. The
sections that use the Argo data read them from ../shared/data.

In the `warm-start` section each step's posterior is computed twice, with one seed: cold, and from the last warm one.
"""

import argparse
import platform
from importlib.metadata import distributions

from bench.race import CONTENDERS
from bench.sections import SECTIONS

PACKAGES = (
    "torch",
    "gpytorch",
    "botorch",
    "pyro-ppl",
    "numpyro",
    "jax",
    "pymc",
    "nutpie",
    "cmdstanpy",
    "emukit",
    "gpboost",
)


def main() -> None:
    models = list(dict.fromkeys(name for each in SECTIONS.values() for name in (*each.models, *each.others)))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), help="default: all")
    parser.add_argument("--workloads", nargs="+", choices=models, help="each section takes those that it can measure")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="for `posterior`")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the number of draws that peers keep")
    options = parser.parse_args()

    versions = {package.name: package.version for package in distributions()}
    installed = ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)
    print(f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, {installed}", flush=True)
    for name in options.sections or SECTIONS:
        section = SECTIONS[name]
        if (chosen := section.chosen(options.workloads)) or not options.workloads:
            section.run(chosen, options)
        elif options.sections:
            print(f"\nThe section {name} measures none of these workloads.")


if __name__ == "__main__":
    main()
