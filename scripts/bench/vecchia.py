"""The Vecchia likelihood beside GPBoost's, and its errors beside the exact answers."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import spatial
import torch

import torchbvm as bvm
from bench.isolation import isolated
from bench.measure import peak_bytes, timed
from bench.tables import print_table

NEIGHBORS = 30
MODELS = ("argo", "field-10000", "field-30000", "field-100000")
_SUBSETS, _ROWS = 8, 2000


def section(names: Sequence[str], _: Namespace) -> None:
    rows = []
    for name in names:
        mine, peer = isolated("vecchia.ours", name), isolated("vecchia.theirs", name)
        row = {"data": name, **(mine or {})}
        if mine and peer:
            estimate, error = torch.tensor(row.pop("estimate")), torch.tensor(row.pop("error"))
            row |= {"GPBoost s": peer["seconds"], "speed-up": peer["seconds"] / mine["estimate s"]}
            row["estimates differ by, SE"] = float(((estimate - torch.tensor(peer["estimate"])) / error).abs().max())
            row["SEs differ by, %"] = float(100 * (torch.tensor(peer["error"]) / error - 1).abs().max())
        rows.append(row)
    print_table(f"The Vecchia likelihood with {NEIGHBORS} neighbours", rows)


def ours(name: str) -> dict[str, Any]:
    """Each stage builds on the one before. The standard errors are Fisher's, in natural units, as GPBoost's are."""
    bvm.information(_problem(spatial.model("field-50")))
    fit, seconds = timed(lambda model: bvm.information(_problem(model)), spatial.model(name))
    result, posterior_seconds = timed(lambda problem: bvm.posterior(problem, progress=False), fit.problem)
    _, diagnose_seconds = timed(bvm.diagnose, result)
    natural = fit.problem.to_natural(fit.theta)
    return {
        "estimate s": seconds,
        "posterior s": posterior_seconds,
        "worst ESS": float(result.ess.min()),
        "diagnose s": diagnose_seconds,
        "peak GiB": peak_bytes() / 2**30,
        "estimate": natural.tolist(),
        "error": (
            fit.expected_covariance.diagonal().sqrt() / fit.problem.coordinates.log_slope(natural).exp()
        ).tolist(),
    }


def theirs(name: str) -> dict[str, Any]:
    from peers.gpboost_vecchia import fit

    fit(*spatial.data("field-50"), NEIGHBORS)
    return fit(*spatial.data(name), NEIGHBORS)


def errors(_: Sequence[str], __: Namespace) -> None:
    """On Argo: the estimate against the exact one, and the default posterior against one of the whole likelihood."""
    x, y = map(torch.as_tensor, spatial.data("argo"))
    rows = []
    for seed in range(_SUBSETS):
        chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:_ROWS]
        model = spatial.Spatial(x[chosen], y[chosen])
        fits = {count: bvm.information(_problem(model, count)) for count in (NEIGHBORS, 2 * NEIGHBORS)}
        exact, near = bvm.Problem(model), fits[2 * NEIGHBORS]
        theta = near.theta
        for _step in range(2):  # of Newton's method
            gradient = exact.natural_likelihood.composed(exact.to_natural).value_and_gradient(theta[None])[1][0]
            theta = theta + near.covariance @ gradient
        gaps = {f"{count} neighbours": (fit.theta - theta) / fit.standard_error for count, fit in fits.items()}
        rows.append({"subset": seed, **{label: float(gap.abs().max()) for label, gap in gaps.items()}})
    print_table(f"The largest error of an estimate on {_ROWS:,} rows, in standard errors", rows)

    problem = _problem(spatial.model("argo"))
    cheap, whole = (bvm.posterior(problem, method, progress=False) for method in (None, bvm.Importance()))
    spread = whole.covariance.diagonal().sqrt()
    columns = (cheap.mean - whole.mean) / spread, cheap.mcse / spread, cheap.covariance.diagonal().sqrt() / spread
    labels = "parameter", "error of the mean, sd", "reported, sd", "ratio of sds"
    rows = [
        dict(zip(labels, row, strict=True)) for row in zip(problem.names, *torch.stack(columns).tolist(), strict=True)
    ]
    print_table("The default posterior against that of the whole likelihood", rows)


def _problem(model: spatial.Spatial, neighbors: int = NEIGHBORS) -> bvm.Problem:
    return bvm.Problem(model, likelihood=bvm.Vecchia(neighbors))
