"""Quick, seeded versions of scripts/accuracy.py."""

import pytest
import torch

import torchbvm as bvm
from scripts.calibration import ranks, uniformity
from scripts.hard_problems import PRIORS, hard_problem


def scores(problem, reference, seeds):
    """(seeds, 2 p + 1): the true over the reported error of the means, the variances and the log evidence."""

    def estimates(points):
        rows = [points.means, points.covariances.diagonal(0, -2, -1), points.log_totals]
        return points.estimate(torch.column_stack(rows))

    results = [bvm.posterior(problem, seed=seed, progress=False) for seed in range(seeds)]
    assert all(result.converged for result in results)
    exact, uncertainty = estimates(reference.points)
    pairs = (estimates(result.points) for result in results)
    return torch.stack([(value - exact) / error.hypot(uncertainty) for value, error in pairs])


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("name", ["two-modes", "boundary"])
def test_reported_errors_match_true_ones(name, prior):
    """Both have an arm that holds a tenth of the mass, and that draws around the peak alone seldom find."""
    problem = hard_problem(name, prior)
    z = scores(problem, bvm.posterior(problem, bvm.Grid(max_nodes=10**6), progress=False), 20)
    # The root mean square of 20 scores scatters by 0.16, and the columns are far from independent.
    assert 0.5 < z[:, :3].square().mean().sqrt() < 1.4
    assert z[:, 3:].square().mean().sqrt() < 1.6


@pytest.mark.parametrize(("name", "prior"), [("funnel", "flat"), ("irrelevant-input", "log-normal")])
def test_the_default_agrees_with_nuts_in_more_dimensions(name, prior):
    problem = hard_problem(name, prior)
    z = scores(problem, bvm.posterior(problem, bvm.NUTS(100, 16, target_accept=0.9), progress=False), 3)
    assert z.abs().max() < 4.5


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(None, id="Importance"),
        pytest.param(bvm.Grid(0.05), id="Grid", marks=pytest.mark.slow),
        pytest.param(bvm.NUTS(32, chains=4), id="NUTS", marks=pytest.mark.slow),
        pytest.param(bvm.HMC(32, chains=4), id="HMC", marks=pytest.mark.slow),
        pytest.param(bvm.BatchedHMC(32, 8, 8), id="BatchedHMC", marks=pytest.mark.slow),
    ],
)
def test_simulation_based_calibration(method):
    assert min(uniformity(torch.stack([ranks(method, seed) for seed in range(25)]))) > 1e-3
