"""Draws the figures of Zaitsev, Burnaev and Spokoiny's experiment on the Bernstein-von Mises theorem for GPs.

    python scripts/paper.py docs/figures

The paper gives neither the true parameter nor the prior's range, so the likeness is one of shape. Two more studies
repeat it in log coordinates and on an expanding domain.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
from paper_model import SIZES, paper_problem

import torchbvm as bvm
from torchbvm.diagnostics.ball import normal_tail

STUDIES = {
    "the paper's study": ("precision", "uniform"),
    "log coordinates": ("log", "uniform"),
    "expanding domain": ("precision", "expanding"),
}


def one_dimension() -> plt.Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    bell = bvm.simulate(paper_problem(), [500], 2, progress=False).replicate(500, 0)
    bvm.plots.marginal(bvm.diagnose(bell, progress=False), ax=left).set_title("n = 500, true value 10")
    weak = bvm.simulate(paper_problem(precision=0.1, least=1e-4), [50], 40, progress=False)
    first = int(weak.at_boundary[0, :, 0].nonzero()[0])
    bvm.plots.marginal(bvm.diagnose(weak.replicate(50, first), progress=False), ax=right)
    right.set(title=f"n = 50, true value 0.1: one of {int(weak.at_boundary.sum())} in 40", xlim=(-0.1, 3))
    return figure


def two_dimensions() -> plt.Figure:
    figure, ax = plt.subplots(figsize=(5, 4), layout="constrained")
    problem = bvm.simulate(paper_problem(dimension=2), [300], 2, progress=False).replicate(300, 0)
    bvm.plots.joint(bvm.diagnose(problem, progress=False), ax=ax).set_title("n = 300, true values 10 and 10")
    return figure


def against_size(studies: dict[str, bvm.Simulation]) -> plt.Figure:
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for ax, name in zip(axes, ("tail_probability", "hellinger", "wald_coverage"), strict=True):
        for label, study in studies.items():
            bvm.plots.trend(study, name, label=label, ax=ax)
    for ax in axes[:2]:
        ax.get_legend().remove()
    axes[0].axhline(normal_tail(1), color="grey", linestyle=":")
    axes[1].set_yscale("log")
    axes[2].axhline(0.95, color="grey", linestyle=":")
    axes[2].set_ylabel("wald_coverage")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the figures")
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2, help="set OMP_NUM_THREADS=1 to give each one thread")
    parser.add_argument("--checkpoints", type=Path, help="a folder from which an interrupted run resumes")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    one_dimension().savefig(options.folder / "one-dimension.png")
    two_dimensions().savefig(options.folder / "two-dimensions.png")
    studies = {}
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as executor:
        for label, (coordinates, design) in STUDIES.items():
            checkpoint = options.checkpoints and options.checkpoints / f"{coordinates}-{design}"
            studies[label] = bvm.simulate(
                paper_problem(coordinates),
                SIZES,
                options.replicates,
                design=design,
                executor=executor,
                checkpoint=checkpoint,
            )
            print(f"\n{label}\n\n{studies[label]}", flush=True)
    against_size(studies).savefig(options.folder / "against-size.png")


if __name__ == "__main__":
    main()
