"""The `predict` section: means and variances at many points, beside a loop of GPyTorch's own predictions."""

import math
from typing import NamedTuple

import torch
from gpytorch import settings
from torch import Tensor
from workloads import Model, Workload, prior

import torchbvm as bvm
from bench.isolation import isolated
from bench.measure import WARMING, peak_bytes, timed
from bench.tables import Row
from torchbvm.inference.posterior import COMPONENTS
from torchbvm.numerics.weighted import WeightedPoints


class Case(NamedTuple):
    workload: Workload
    points: int


CASES = {"n100": Case(Workload(100, 2, matern=True), 1000), "n2048": Case(Workload(2048, 3, matern=True), 10_000)}
_TIMED_COMPONENTS, _GPYTORCH_ROWS = 4, 1000


def row(name: str) -> Row | None:
    runs = {
        "predict": isolated("predictions.ours", name, False),
        "with a backward pass": isolated("predictions.ours", name, True),
        "loop of GPyTorch": isolated("predictions.theirs", name),
    }
    if None in runs.values():
        return None
    cells: dict[str, float] = {"points": CASES[name].points}
    for label, (seconds, peak) in runs.items():
        cells |= {f"{label}, s": seconds, f"{label}, peak MiB": peak / 2**20}
    return cells | {"speed-up": runs["loop of GPyTorch"][0] / runs["predict"][0]}


def ours(name: str, backward: bool) -> tuple[float, int]:
    """Seconds, and the process's peak bytes."""

    def measure(case: Case) -> float:
        def run(posterior: bvm.Posterior) -> None:
            prediction = bvm.predict(posterior, x)
            if backward:
                (prediction.mean + prediction.variance).sum().backward()

        x = _inputs(case).requires_grad_(backward)
        return timed(run, _by_hand(case.workload))[1]

    measure(Case(WARMING, 10))
    return measure(CASES[name]), peak_bytes()


def theirs(name: str) -> tuple[float, int]:
    """The same, scaled up from a few components."""

    @torch.no_grad()
    def one(natural: Tensor) -> tuple[Tensor, Tensor]:
        model = posterior.problem.model_at(natural).eval()
        with settings.fast_pred_var(), settings.fast_computations(False, False, False):
            parts = [(law.mean, law.variance) for law in map(model, x.split(_GPYTORCH_ROWS))]
        mean, variance = map(torch.cat, zip(*parts, strict=True))
        return mean, variance

    for case in (Case(WARMING, 10), CASES[name]):
        posterior, x = _by_hand(case.workload), _inputs(case)
        results, seconds = timed(lambda few: list(map(one, few)), posterior.components(_TIMED_COMPONENTS))
    peak, (means, variances) = peak_bytes(), map(torch.stack, zip(*results, strict=True))
    expected = bvm.predict(posterior, x[:100], components=_TIMED_COMPONENTS)
    torch.testing.assert_close(means.mean(0)[:100], expected.mean)
    torch.testing.assert_close(variances.mean(0)[:100], expected.gp_variance)
    return seconds * COMPONENTS / _TIMED_COMPONENTS, peak


def _inputs(case: Case) -> Tensor:
    return torch.rand(case.points, case.workload.d, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def _by_hand(workload: Workload) -> bvm.Posterior:
    """Points near the prior's centre. The real posterior takes minutes, and its predictions need the same steps."""
    centre, generator = torch.as_tensor(prior(workload)[0]), torch.Generator().manual_seed(0)
    theta = centre + 0.1 * torch.randn(1000, len(centre), dtype=torch.float64, generator=generator)
    zeros = torch.zeros_like(theta[:, 0])
    points = WeightedPoints(theta, zeros, zeros.expand(2, -1), random=True)
    unused = [torch.tensor(math.nan)] * 6
    return bvm.Posterior(bvm.Problem(Model(workload)), *unused, "by hand", True, {}, (), points)
