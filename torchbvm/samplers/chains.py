"""Markov chains as weighted points: their evidence, their errors and their convergence checks."""

import torch
from torch import Tensor

from torchbvm.numerics.weighted import WeightedPoints, resample
from torchbvm.samplers.contract import Target
from torchbvm.samplers.proposal import Proposal

_BATCHES = 32
_LARGEST_R_HAT = 1.01
_SMALLEST_ESS = 100
_DIVERGENT_SHARE = 0.01


class Offers:
    """Independent draws from a proposal, evaluated in batches. It keeps their log weights."""

    def __init__(self, target: Target, proposal: Proposal, generator: torch.Generator) -> None:
        self._target, self.proposal, self._generator = target, proposal, generator
        self.log_weights = target.landmarks.prior_centre[:0]

    def challenge(self, present: Tensor, log_density: Tensor) -> tuple[Tensor, Tensor]:
        """A new point for each of the chains' present ones (B, p), and whether Metropolis's rule takes it (B,)."""
        points, log_weights = self._weighted(len(present))
        log_ratio = log_weights - (log_density - self.proposal.log_density(present))
        return points, self._uniform(len(present)).log() < log_ratio

    def starts(self, count: int) -> Tensor:
        """(count, p), spread more widely than the target, where the density is not zero."""
        points, log_weights = self._weighted(8 * count)
        if not log_weights.isfinite().any():
            return self._target.landmarks.peaks.centres[:1].expand(count, -1)
        return points[resample((0.3 * log_weights).softmax(0), count)]

    def _weighted(self, count: int) -> tuple[Tensor, Tensor]:
        points = self.proposal.transform(self._uniform(count, self.proposal.variates))
        log_weights = self._target.evaluate(points).log_density - self.proposal.log_density(points)
        self.log_weights = torch.cat([self.log_weights, log_weights])
        return points, log_weights

    def _uniform(self, *shape: int) -> Tensor:
        uniform = torch.rand(shape, generator=self._generator, dtype=torch.float64, device="cpu")
        return uniform.clamp_min(1e-16).to(self._target.device)


def weighted_draws(u: Tensor, offers: Offers, target: Target) -> WeightedPoints:
    """Draws (chains, draws, p). Errors come from batches of neighbours."""
    u = u.flatten(0, 1)
    log_target, theta, log_slope = target.evaluate(u)
    batches = torch.arange(len(u), device=u.device) * _BATCHES // len(u)
    unit = WeightedPoints.jackknifed(theta, log_target - log_slope, torch.zeros_like(log_target), batches)
    offered = offers.log_weights
    streams = torch.arange(len(offered), device=u.device) % _BATCHES
    offered_rows = WeightedPoints.jackknife_rows(streams, _BATCHES)
    log_totals = _bridge(log_target - offers.proposal.log_density(u), unit.log_weights, offered, offered_rows)
    return WeightedPoints(theta, unit.log_density, unit.log_weights + log_totals[:, None], random=True)


def _bridge(drawn: Tensor, drawn_rows: Tensor, offered: Tensor, offered_rows: Tensor) -> Tensor:
    """Meng and Wong's fixed point for the log integral (1 + R,), from log weights (N,) and (M,) and their rows."""
    total = drawn.median().expand(len(drawn_rows), 1)
    for _ in range(20):
        above = (offered_rows + torch.nn.functional.logsigmoid(offered - total)).logsumexp(-1, keepdim=True)
        below = (drawn_rows + torch.nn.functional.logsigmoid(total - drawn)).logsumexp(-1, keepdim=True)
        total = total + (above - below).clamp_min(-50)
    return total[:, 0]


def chain_checks(
    points: WeightedPoints, chains: int, divergences: int, wanted_ess: int | None
) -> tuple[dict[str, float], str | None]:
    """The worst value of each diagnostic over the parameters, and the first that fails."""
    from arviz_stats.base import array_stats  # slow to import, and only chains need it

    draws = points.points.unflatten(0, (chains, -1)).cpu()
    # R-hat wants at least two chains; it splits each in two again.
    compared = draws if chains > 1 else draws[0, : draws.shape[1] // 2 * 2].unflatten(0, (2, -1))
    axes = {"chain_axis": 0, "draw_axis": 1}
    checks = {
        "r_hat": float(array_stats.rhat(compared.numpy(), **axes).max()),
        "bulk_ess": float(array_stats.ess(draws.numpy(), method="bulk", **axes).min()),
        "tail_ess": float(array_stats.ess(draws.numpy(), method="tail", prob=(0.05, 0.95), **axes).min()),
        "divergences": divergences,
    }
    size = min(checks["bulk_ess"], checks["tail_ess"], float(points.effective_sizes.min()))
    # Even perfect chains give an R-hat of about 1 + chains / ESS.
    allowed = _LARGEST_R_HAT + 2 * len(compared) / max(checks["bulk_ess"], _SMALLEST_ESS)
    failure = None
    if not checks["r_hat"] <= allowed:
        failure = f"its chains disagree (R-hat = {checks['r_hat']:.3f})"
    elif divergences > _DIVERGENT_SHARE * len(points.points):
        failure = f"{divergences} of its {len(points.points)} trajectories diverged"
    elif not size >= (wanted_ess or _SMALLEST_ESS):
        failure = f"it reached an effective sample size of {size:.0f}, short of {wanted_ess or _SMALLEST_ESS}"
    return checks, failure
