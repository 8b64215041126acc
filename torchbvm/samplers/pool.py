"""The points that an adaptive importance sampler has drawn, and the proposals that they came from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbvm.numerics.sobol import random_shifts, sobol_points
from torchbvm.numerics.stacks import joined, pick, select
from torchbvm.numerics.weighted import WeightedPoints, jackknife_rows, kish_size, weighted_mean
from torchbvm.samplers.contract import Evaluation, Job, Sketch, Target
from torchbvm.samplers.proposal import Proposal, log_sum

STREAMS = 32
FLATTENING = 0.8  # the proposal is fitted to this power of the target, since too wide costs less than too narrow
_GOOD_EFFICIENCY, _BROAD_SHARE = 0.5, 0.8


@dataclass
class Pool:
    """N points for each of D data sets, the last ``latest_count`` of them from the present proposal."""

    target: Target
    generator: torch.Generator
    data: Tensor  # (D,)
    proposal: Proposal
    shifts: Tensor  # (D, streams, variates), of the present proposal's Sobol points
    points: Tensor  # (D, N, p)
    values: Evaluation
    log_present: Tensor  # (D, N): the present proposal's density
    log_earlier: Tensor  # that of the earlier ones together, at as many points as it has been needed for
    # From 0 to 1. The worse the fits have been, the likelier that they miss a thin, far part that moves a mean.
    poorness: Tensor
    earlier: tuple[tuple[Proposal, int], ...] = ()
    latest_count: int = 0
    inherited: int = 0  # how many points of a sketch trained the first proposal

    @staticmethod
    def empty(job: Job) -> "Pool":
        proposal = job.sketch.proposal if job.sketch else Proposal.laplace(select(job.target.landmarks, job.data))
        points = proposal.core.centres[:, :0]
        none, shifts = points[..., 0], _new_shifts(job.generator, proposal)
        values = Evaluation(none, points, none)
        pool = Pool(job.target, job.generator, job.data, proposal, shifts, points, values, none, none, none.sum(1))
        if job.sketch:
            pool.poorness, pool.inherited = poorness_of(job.sketch.efficiency), job.sketch.points.shape[1]
        return pool

    @property
    def size(self) -> int:
        return self.points.shape[1]

    def select(self, rows: list[int]) -> "Pool":
        return self if len(rows) == len(self.data) else select(self, self.data.new_tensor(rows))

    def extend(self, count: int, report: Callable[[int], object]) -> None:
        uniform = sobol_points(self.shifts, max(1, count // STREAMS), self.latest_count // STREAMS).flatten(1, 2)
        points, values = self.proposal.transform(uniform), [self.values]
        for piece in points.split(1024, 1):
            values.append(self.target.evaluate(piece, self.data))
            report(piece.shape[1])
        self.points, self.values = joined(self.points, points), joined(*values)
        self.log_present = joined(self.log_present, self.proposal.log_density(points))
        self.latest_count += points.shape[1]

    def latest(self) -> WeightedPoints:
        """The present proposal's points, in theta."""
        log_target, theta, log_slope = (part[:, -self.latest_count :] for part in self.values)
        rows = jackknife_rows(torch.arange(self.latest_count, device=theta.device) % STREAMS, STREAMS)
        log_weights = log_target - self.log_present[:, -self.latest_count :]
        points = WeightedPoints.jackknifed(theta, log_target - log_slope, log_weights, rows)
        return replace(points, unseen=self.poorness)

    def pooled_mean(self) -> Tensor:
        """(D, p), of theta, from every point."""
        weights = (self.values.log_density - self._log_pooled()).softmax(1)
        return weighted_mean(self.values.theta.where(weights[..., None] > 0, 0.0), weights)

    def efficiency(self) -> Tensor:
        """(D,), of the present proposal."""
        return kish_size((self.values.log_density - self.log_present)[:, -self.latest_count :]) / self.latest_count

    def refit(self) -> None:
        log_pooled = self._log_pooled()
        log_target, log_leverage = self.values.log_density, self._log_leverage(log_pooled)
        # Over a proposal's density, this is a point's term in the variance of the worst mean.
        log_numerators = 2 * log_target - log_pooled + log_leverage
        gaps = pick(self.points, (log_numerators - self.log_present).topk(3).indices)
        weights = self._training_weights(log_pooled, FLATTENING * log_target + 0.5 * log_leverage)
        refitted = self.proposal.refitted(self.points, weights, gaps)
        self.poorness = poorness_of(kish_size(log_target - log_pooled) / self.size)
        if self.poorness.any():
            weights = self._training_weights(log_pooled, log_target + log_leverage)
            refitted = refitted.broadened(self.points, weights, broad_share(self.poorness))
        self.earlier, self.log_earlier = (*self.earlier, (self.proposal, self.latest_count)), log_pooled
        self.proposal, self.latest_count = refitted.rebalanced(self.points, log_numerators), 0
        self.shifts, self.log_present = _new_shifts(self.generator, refitted), self.proposal.log_density(self.points)

    def sketch(self) -> Sketch:
        weights = self._training_weights(self._log_pooled(), self.values.log_density)
        return Sketch(self.proposal, self.points, weights, self.efficiency())

    def _log_pooled(self) -> Tensor:
        """(D, N): the density of all the proposals together, each counted as often as it was drawn from."""
        unseen = self.points[:, self.log_earlier.shape[1] :]
        if unseen.numel():
            earlier = log_sum(self.earlier, unseen) if self.earlier else torch.full_like(unseen[..., 0], -math.inf)
            self.log_earlier = joined(self.log_earlier, earlier)
        return self.log_earlier.logaddexp(self.log_present + math.log(self.latest_count))

    def _log_leverage(self, log_pooled: Tensor) -> Tensor:
        """(D, N): how much more an error in a point's weight moves some mean than it moves the total."""
        log_target, theta = self.values.log_density, self.values.theta.nan_to_num(0.0).clamp(-1e100, 1e100)
        weights = self._training_weights(log_pooled, log_target) * log_target.isfinite()
        squares = (theta - weighted_mean(theta, weights / weights.sum(1, keepdim=True))[:, None]).square()
        return (squares / weighted_mean(squares, weights)[:, None]).nan_to_num(0.0, 0.0).amax(-1).clamp_min(2).log()

    def _training_weights(self, log_pooled: Tensor, log_goal: Tensor) -> Tensor:
        """(D, N), summing to one. While few points matter, the largest are clipped and the present fit lends weight."""
        dimension = self.target.dimension
        present = (self.proposal.log_core(self.points) - log_pooled).softmax(1)
        log_weights = log_goal - log_pooled
        largest = log_weights.topk(min(self.size, 5 + dimension)).values
        log_weights = log_weights.clamp_max(largest.nan_to_num(neginf=math.inf).amin(1, keepdim=True))
        lent = 2 * dimension / (2 * dimension + kish_size(log_weights))
        return log_weights.softmax(1).nan_to_num(0.0).lerp(present, lent[:, None])


def poorness_of(efficiency: Tensor) -> Tensor:
    return (1 - efficiency / _GOOD_EFFICIENCY).clamp_min(0)


def broad_share(poorness: Tensor) -> Tensor:
    return _BROAD_SHARE * poorness


def _new_shifts(generator: torch.Generator, proposal: Proposal) -> Tensor:
    return random_shifts(generator, (len(proposal.shares), STREAMS, proposal.variates), proposal.shares.device)
