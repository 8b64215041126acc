"""Markov chains as weighted points: their evidence, their errors and their convergence checks."""

import numpy as np
import torch
from torch import Tensor

from torchbvm.numerics.stacks import joined, pick
from torchbvm.numerics.weighted import WeightedPoints, jackknife_rows, resample
from torchbvm.samplers.contract import Job, Outcome
from torchbvm.samplers.proposal import Proposal

_BATCHES = 32
_LARGEST_R_HAT = 1.01
_SMALLEST_ESS = 100
_DIVERGENT_SHARE = 0.01


class Offers:
    """Independent draws from each data set's proposal, evaluated in batches. It keeps their log weights (D, M)."""

    def __init__(self, job: Job, proposal: Proposal) -> None:
        self._job, self.proposal = job, proposal
        self.log_weights = proposal.shares[:, :0]

    def challenge(self, present: Tensor, log_density: Tensor) -> tuple[Tensor, Tensor]:
        """A new point for each of the chains' present ones (D, C, p), and whether Metropolis's rule takes it (D, C)."""
        points, log_weights = self._weighted(present.shape[1])
        log_ratio = log_weights - (log_density - self.proposal.log_density(present))
        return points, self._uniform(present.shape[1]).log() < log_ratio

    def starts(self, count: int) -> Tensor:
        """(D, count, p), spread more widely than the target, where the density is not zero."""
        points, log_weights = self._weighted(8 * count)
        starts = pick(points, resample((0.3 * log_weights).softmax(1).nan_to_num(1.0), count))
        return starts.where(log_weights.isfinite().any(1)[:, None, None], self.proposal.landmarks.peaks.centres[:, :1])

    def _weighted(self, count: int) -> tuple[Tensor, Tensor]:
        points = self.proposal.transform(self._uniform(count, self.proposal.variates))
        log_weights = self._job.target.evaluate(points, self._job.data).log_density - self.proposal.log_density(points)
        self.log_weights = joined(self.log_weights, log_weights)
        return points, log_weights

    def _uniform(self, *shape: int) -> Tensor:
        data, generator = self._job.data, self._job.generator
        uniform = torch.rand((len(data), *shape), generator=generator, dtype=torch.float64, device="cpu")
        return uniform.clamp_min(1e-16).to(data.device)


def weighted_draws(u: Tensor, offers: Offers, job: Job) -> WeightedPoints:
    """Draws (D, chains, draws, p). Errors come from batches of neighbours."""
    u, offered = u.flatten(1, 2), offers.log_weights
    log_target, theta, log_slope = job.target.evaluate(u, job.data)
    rows = jackknife_rows(torch.arange(u.shape[1], device=u.device) * _BATCHES // u.shape[1], _BATCHES)
    offered_rows = jackknife_rows(torch.arange(offered.shape[1], device=u.device) % _BATCHES, _BATCHES)
    log_totals = _bridge(log_target - offers.proposal.log_density(u), rows, offered, offered_rows)
    return WeightedPoints(theta, log_target - log_slope, rows + log_totals, random=True)


def _bridge(drawn: Tensor, drawn_rows: Tensor, offered: Tensor, offered_rows: Tensor) -> Tensor:
    """Meng and Wong's fixed point for the log integral (1 + R, D, 1), from log weights (D, N) and (D, M)."""
    total = drawn.median(1, keepdim=True).values
    for _ in range(20):
        above = (offered_rows + torch.nn.functional.logsigmoid(offered - total)).logsumexp(-1, keepdim=True)
        below = (drawn_rows + torch.nn.functional.logsigmoid(total - drawn)).logsumexp(-1, keepdim=True)
        total = total + (above - below).clamp_min(-50)
    return total


def chain_outcomes(points: WeightedPoints, chains: int, divergences: Tensor, wanted_ess: int | None) -> list[Outcome]:
    """For each data set, the worst value of each diagnostic over the parameters, and the first that fails."""
    draws = points.points.unflatten(1, (chains, -1)).cpu().numpy()
    each = zip(draws, divergences.tolist(), points.effective_sizes.amin(1).tolist(), strict=True)
    return [_outcome(*numbers, wanted_ess) for numbers in each]


def _outcome(draws: np.ndarray, divergences: int, worth: float, wanted_ess: int | None) -> Outcome:
    from arviz_stats.base import array_stats  # slow to import, and only chains need it

    chains, length, dimension = draws.shape
    # R-hat wants at least two chains; it splits each in two again.
    compared = draws if chains > 1 else draws[0, : length // 2 * 2].reshape(2, -1, dimension)
    axes = {"chain_axis": 0, "draw_axis": 1}
    checks = {
        "r_hat": float(array_stats.rhat(compared, **axes).max()),
        "bulk_ess": float(array_stats.ess(draws, method="bulk", **axes).min()),
        "tail_ess": float(array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes).min()),
        "divergences": divergences,
    }
    size = min(checks["bulk_ess"], checks["tail_ess"], worth)
    # Even perfect chains give an R-hat of about 1 + chains / ESS.
    allowed = _LARGEST_R_HAT + 2 * len(compared) / max(checks["bulk_ess"], _SMALLEST_ESS)
    failure = None
    if not checks["r_hat"] <= allowed:
        failure = f"its chains disagree (R-hat = {checks['r_hat']:.3f})"
    elif divergences > _DIVERGENT_SHARE * chains * length:
        failure = f"{divergences} of its {chains * length} trajectories diverged"
    elif not size >= (wanted_ess or _SMALLEST_ESS):
        failure = f"it reached an effective sample size of {size:.0f}, short of {wanted_ess or _SMALLEST_ESS}"
    return Outcome(checks, failure)
