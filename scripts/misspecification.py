"""Measures what torchbvm says about wrong models, and prints Markdown tables.

python scripts/misspecification.py check       # how often the model check fails right models, and wrong ones
python scripts/misspecification.py sandwich    # coverage with and without the sandwich
"""

import argparse

import torch
from bench.tables import Row, print_table
from gpytorch.kernels import RBFKernel
from wrong_models import CASES, ROUGH, Model, failures

import torchbvm as bvm


def sandwich(size: int, replicates: int) -> list[Row]:
    """An RBF model on Matérn 1/2 data, with five points for each lengthscale whatever their number."""
    x = torch.arange(size, dtype=torch.float64) / 5
    study = bvm.simulate(Model(x, RBFKernel()), replicates=replicates, truth=Model(x, ROUGH()), progress=False)
    kinds = ("wald", "credible", "sandwich", "adjusted")
    shares = {kind: 100 * study.average(f"{kind}_coverage")[0] for kind in kinds}
    return [
        {"n": size, "parameter": name, **{f"{kind} %": float(share[index]) for kind, share in shares.items()}}
        for index, name in enumerate(study.names)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", choices=["check", "sandwich"])
    parser.add_argument("--sizes", nargs="+", type=int)
    parser.add_argument("--replicates", type=int, default=400)
    options = parser.parse_args()
    if options.section == "sandwich":
        rows = [row for size in options.sizes or [300] for row in sandwich(size, options.replicates)]
        print_table("How often 95% intervals cover θ*", rows)
        return
    rows = [
        {"data": case}
        | {f"n = {n}": 100 * failures(case, n, options.replicates) for n in options.sizes or [30, 100, 200]}
        for case in CASES
    ]
    print_table("Percentage of data sets that fail the model check", rows)


if __name__ == "__main__":
    main()
