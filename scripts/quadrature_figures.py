"""Draws the classical results of kernel interpolation and Bayesian quadrature, and Poisson's equation solved.

python scripts/quadrature_figures.py docs/figures
"""

import argparse
import math
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import Kernel, RBFKernel
from matplotlib.axes import Axes
from torch import Tensor

from torchbvm import kernels
from torchbvm import quadrature as bq

UNIT = bq.Uniform([0], [1])
LINE = torch.linspace(0, 1, 1001, dtype=torch.float64)


def held(kernel: Kernel, lengthscale: float) -> Kernel:
    return kernel.double().initialize(lengthscale=lengthscale).requires_grad_(False)


def midpoints(n: int) -> Tensor:
    return (torch.arange(n, dtype=torch.float64) + 0.5) / n


def power_against_fill(ax: Axes) -> None:
    cases = {
        "Gaussian": held(RBFKernel(), 0.5**0.5),
        "inverse multiquadric": held(kernels.InverseMultiquadricKernel(1), 1.0),
        "Askey, h^½": held(kernels.AskeyKernel(), 1.0),
        "Wendland, h^(3/2)": held(kernels.WendlandKernel(), 1.0),
    }
    for label, kernel in cases.items():
        designs = [torch.linspace(0, 1, n, dtype=torch.float64) for n in (2, 3, 4, 5, 7, 9, 12, 17, 33)]
        pairs = [(bq.fill_distance(x, UNIT), bq.power_function(kernel, x, LINE).max()) for x in designs]
        ax.loglog(*zip(*(pair for pair in pairs if pair[1] > 1e-6), strict=True), "o-", label=label)  # above rounding
    ax.set(title="The power function", xlabel="fill distance h", ylabel="its maximum", xlim=(0.01, 1))


def rates(ax: Axes) -> None:
    sizes, kernel = [2**power for power in range(3, 10)], kernels.SobolevKernel(2)

    def error(nodes: Tensor) -> Tensor:
        return bq.worst_case_error(kernel, UNIT, nodes, [1 / len(nodes)] * len(nodes))

    sampled = [
        torch.stack([error(bq.monte_carlo(UNIT, n, seed)) for seed in range(30)]).square().mean().sqrt() for n in sizes
    ]
    ax.loglog(sizes, sampled, "o-", label="Monte Carlo, n^-½")
    ax.loglog(sizes, [error(bq.sobol(UNIT, n, None)) for n in sizes], "o-", label="Sobol, n⁻¹")
    ax.loglog(sizes, [error(bq.digital_net(UNIT, n, 2)) for n in sizes], "o-", label="a net of order 2, n⁻²")
    ax.set(title="Equal weights, in the Sobolev space H²", xlabel="n", ylabel="worst-case error")


def trapezoids(ax: Axes) -> None:
    kernel = kernels.BrownianKernel()
    nodes = bq.optimal_nodes(kernel, UNIT, 4)
    fit = bq.interpolate(kernel, nodes, (4 * nodes).sin())
    ax.plot(LINE, (4 * LINE).sin(), "k:", label="the function")
    ax.plot(LINE, fit(LINE), label="its interpolant")
    ax.fill_between(LINE, fit(LINE) - fit.power(LINE), fit(LINE) + fit.power(LINE), alpha=0.2)
    ax.plot(nodes, fit(nodes), "o", label="the best nodes, 2i / 9")
    ax.set(title="Brownian motion gives the trapezoid rule", xlabel="x")


def prior_draws(kernel: Kernel, nodes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Values (count, n), and the integrals (count,) of the same functions, by a fine midpoint rule."""
    points = torch.cat([nodes, midpoints(500)])
    values, vectors = torch.linalg.eigh(kernel(points).to_dense())
    normal = torch.randn(count, len(points), dtype=torch.float64, generator=torch.Generator().manual_seed(len(nodes)))
    draws = normal @ (vectors * values.clamp_min(0).sqrt()).T
    return draws[:, : len(nodes)], draws[:, len(nodes) :].mean(1)


def variance_is_worst_case(ax: Axes) -> None:
    kernel, sizes, squares = held(kernels.ProductMaternKernel(1.5), 0.3), (2, 3, 5, 8, 12, 20), []
    for n in sizes:
        values, integrals = prior_draws(kernel, midpoints(n), 4000)
        squares.append((values @ bq.optimal_weights(kernel, UNIT, midpoints(n)) - integrals).square().mean())
    ax.loglog(sizes, [bq.worst_case_error(kernel, UNIT, midpoints(n)) ** 2 for n in sizes], label="worst-case error²")
    ax.loglog(sizes, squares, "o", label="mean square error over prior draws")
    ax.set(title="The variance is the worst-case error²", xlabel="n")
    ax.set_xticks(sizes, map(str, sizes))


def contraction(ax: Axes) -> None:
    integrate = partial(
        bq.integrate, measure=UNIT, kernel=held(kernels.ProductMaternKernel(1.5), 0.3), calibration="fixed"
    )
    results = [integrate((midpoints(n), (4 * midpoints(n)).sin())) for n in range(2, 21)]
    for radius in (0.03, 0.01, 0.003):
        masses = [result.mass_outside((1 - math.cos(4)) / 4, radius) for result in results]
        ax.semilogy(range(2, 21), masses, "o-", label=f"ε = {radius}")
    ax.set(
        title="Contraction", xlabel="n", ylabel="mass beyond ε of the truth", ylim=(1e-12, 3), xticks=range(2, 21, 3)
    )


def overconfidence(ax: Axes) -> None:
    kernel, sizes = held(kernels.ProductMaternKernel(1.5), 0.3), (2, 3, 5, 10, 20)
    for calibration, label in (("empirical", "empirical Bayes"), ("marginal", "Student-t")):
        shares = []
        for n in sizes:
            values, integrals = prior_draws(kernel, midpoints(n), 1000)
            results = (bq.integrate((midpoints(n), y), UNIT, kernel=kernel, calibration=calibration) for y in values)
            levels = torch.stack([result.cdf(truth) for result, truth in zip(results, integrals, strict=True)])
            shares.append(((levels - 0.5).abs() < 0.475).double().mean())
        ax.plot(sizes, shares, "o-", label=label)
    ax.axhline(0.95, color="k", linestyle=":")
    ax.set(title="95% intervals, on prior draws", xlabel="n", ylabel="coverage", xticks=sizes)


def poisson() -> plt.Figure:
    figure, (line, error, deviation) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    inside = torch.tensor([0.25, 0.5, 0.75], dtype=torch.float64)
    given = [(bq.Value([0, 1]), [0, 0]), (-bq.Laplacian(inside), math.pi**2 * (math.pi * inside).sin())]
    mean, variance = bq.condition(held(RBFKernel(), 0.1**0.5), given).predict(bq.Value(LINE))
    line.fill_between(LINE, mean - 2 * variance.sqrt(), mean + 2 * variance.sqrt(), alpha=0.3, label="± 2 deviations")
    line.plot(LINE, (math.pi * LINE).sin(), "k:", label="the solution")
    line.set(title="One dimension, from five observations", xlabel="x")
    line.legend()

    grid, fine = (torch.cartesian_prod(side, side) for side in (LINE[::200], LINE[::20]))
    edge = grid[((grid == 0) | (grid == 1)).any(1)]
    given = [(bq.Value(edge), 0 * edge[:, 0]), (-bq.Laplacian(grid), 2 * math.pi**2 * (math.pi * grid).sin().prod(1))]
    mean, variance = bq.condition(held(RBFKernel(), 0.3), given).predict(bq.Value(fine))
    images = {
        "Two dimensions: the error": (mean - (math.pi * fine).sin().prod(1)).abs(),
        "Its standard deviation": variance.sqrt(),
    }
    for ax, (title, values) in zip((error, deviation), images.items(), strict=True):
        figure.colorbar(ax.imshow(values.view(51, 51), origin="lower", extent=(0, 1, 0, 1), vmin=0))
        ax.set_title(title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    figure, axes = plt.subplots(2, 3, figsize=(13, 7.5), layout="constrained")
    panels = power_against_fill, rates, trapezoids, variance_is_worst_case, contraction, overconfidence
    for draw, ax in zip(panels, axes.flat, strict=True):
        draw(ax)
        ax.legend()
        ax.minorticks_off()
    figure.savefig(folder / "quadrature.png", dpi=90)
    poisson().savefig(folder / "poisson.png", dpi=90)


if __name__ == "__main__":
    main()
