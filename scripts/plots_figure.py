"""Draws the picture in the manual's page on plots.

python scripts/plots_figure.py docs/figures
"""

import argparse
from pathlib import Path

import gpytorch
import numpy as np
import torch
from hard_problems import Regression
from matplotlib.figure import Figure

import torchbvm as bvm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the picture")
    folder = parser.parse_args().folder
    x = torch.linspace(0, 10, 40)
    y = torch.sin(2 * x) + 0.3 * torch.randn(40, generator=torch.Generator().manual_seed(0))
    model = Regression(x.double(), y.double(), gpytorch.kernels.RBFKernel(), gpytorch.means.ZeroMean())
    report = bvm.diagnose(model, progress=False)

    figure = Figure(figsize=(13, 6), layout="constrained")
    left, right = figure.subfigures(1, 2)
    above, below = right.subfigures(2, 1, height_ratios=(2, 3))
    bvm.plots.corner(report, ax=left.subplots(3, 3))
    bvm.plots.profile(bvm.profile(report.problem), ax=above.subplots(1, 3))
    bvm.plots.bands(report, np.linspace(-1, 12, 200), ax=below.subplots())
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "plots.png", dpi=80)


if __name__ == "__main__":
    main()
