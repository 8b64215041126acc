"""The points that an adaptive importance sampler has drawn, and the proposals that they came from."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.numerics.isolation import SobolStreams
from torchbvm.numerics.weighted import WeightedPoints, kish_size
from torchbvm.samplers.contract import Evaluation, Sketch, Target
from torchbvm.samplers.proposal import Proposal, log_sum

STREAMS = 32
_FLATTENING = 0.8  # the proposal is fitted to this power of the target, since too wide costs less than too narrow
_GOOD_EFFICIENCY, _BROAD_SHARE = 0.5, 0.8


class Pool:
    """All the points (N, p) so far, the last ``latest_count`` of them from the present proposal."""

    def __init__(self, target: Target, generator: torch.Generator, proposal: Proposal) -> None:
        self._target, self._generator = target, generator
        self.points: Tensor = target.landmarks.peaks.centres[:0]
        self._theta: Tensor = self.points
        self._log_target = self._log_slope = self._log_earlier = self._log_present = self.points[:, 0]
        self.latest_count = 0
        self.earlier: list[tuple[Proposal, int]] = []
        # From 0 to 1. The worse the fits have been, the likelier that they miss a thin, far part that moves a mean.
        self._poorness = 0.0
        self._begin(proposal)

    def extend(self, count: int, report: Callable[[int], object]) -> None:
        uniform = self._streams.draw(max(1, count // STREAMS)).flatten(0, 1)
        points = self._proposal.transform(uniform.to(self._target.device))
        values = [Evaluation(self._log_target, self._theta, self._log_slope)]
        for piece in points.split(1024):
            values.append(self._target.evaluate(piece))
            report(len(piece))
        self.points, self.latest_count = torch.cat([self.points, points]), self.latest_count + len(points)
        self._log_target, self._theta, self._log_slope = map(torch.cat, zip(*values, strict=True))
        self._log_present = torch.cat([self._log_present, self._proposal.log_density(points)])

    def latest(self) -> WeightedPoints:
        """The present proposal's points, in theta."""
        rows = slice(-self.latest_count, None)
        theta, log_slope = self._theta[rows], self._log_slope[rows]
        log_target = self._log_target[rows]
        streams = torch.arange(self.latest_count, device=theta.device) % STREAMS
        log_weights = log_target - self._log_present[rows]
        points = WeightedPoints.jackknifed(theta, log_target - log_slope, log_weights, streams).without_empty_points()
        return replace(points, unseen=self._poorness)

    def pooled_mean(self) -> Tensor:
        """(p,), of theta, from every point."""
        weights = (self._log_target - self._log_pooled()).softmax(0)
        return weights[weights > 0] @ self._theta[weights > 0]

    def efficiency(self) -> float:
        """Of the present proposal."""
        return float(kish_size((self._log_target - self._log_present)[-self.latest_count :])) / self.latest_count

    def refit(self) -> None:
        log_pooled = self._log_pooled()
        log_target, log_leverage = self._log_target, self._log_leverage(log_pooled)
        # Over a proposal's density, this is a point's term in the variance of the worst mean.
        log_numerators = 2 * log_target - log_pooled + log_leverage
        gaps = self.points[(log_numerators - self._log_present).topk(3).indices]
        weights = self._training_weights(log_pooled, _FLATTENING * log_target + 0.5 * log_leverage)
        refitted = self._proposal.refitted(self.points, weights, gaps)
        efficiency = float(kish_size(log_target - log_pooled)) / len(self.points)
        self._poorness = max(0.0, 1 - efficiency / _GOOD_EFFICIENCY)
        if self._poorness:
            weights = self._training_weights(log_pooled, log_target + log_leverage)
            refitted = refitted.broadened(self.points, weights, _BROAD_SHARE * self._poorness)
        refitted = refitted.rebalanced(self.points, log_numerators)
        self.earlier.append((self._proposal, self.latest_count))
        self._log_earlier = log_pooled
        self._begin(refitted)

    def sketch(self) -> Sketch:
        return Sketch(
            self._proposal, self.points, self._training_weights(self._log_pooled(), self._log_target), self.efficiency()
        )

    def _begin(self, proposal: Proposal) -> None:
        self._proposal, self.latest_count = proposal, 0
        self._streams = SobolStreams(proposal.variates, STREAMS, self._generator)
        if len(self.points):
            self._log_present = proposal.log_density(self.points)

    def _log_pooled(self) -> Tensor:
        """(N,): the density of all the proposals together, each counted as often as it was drawn from."""
        unseen = self.points[len(self._log_earlier) :]
        if len(unseen):
            earlier = log_sum(self.earlier, unseen) if self.earlier else torch.full_like(unseen[:, 0], -math.inf)
            self._log_earlier = torch.cat([self._log_earlier, earlier])
        return self._log_earlier.logaddexp(self._log_present + math.log(self.latest_count))

    def _log_leverage(self, log_pooled: Tensor) -> Tensor:
        """(N,): how much more an error in a point's weight moves some mean than it moves the total."""
        weights = self._training_weights(log_pooled, self._log_target) * self._log_target.isfinite()
        theta = self._theta.nan_to_num(0.0).clamp(-1e100, 1e100)
        squares = (theta - weights @ theta / weights.sum()).square()
        return (squares / (weights @ squares)).nan_to_num(0.0, 0.0).amax(-1).clamp_min(2).log()

    def _training_weights(self, log_pooled: Tensor, log_goal: Tensor) -> Tensor:
        """(N,), summing to one. While few points matter, the largest are clipped and the present fit lends weight."""
        dimension = self._target.dimension
        present = (self._proposal.log_core(self.points) - log_pooled).softmax(0)
        log_weights = log_goal - log_pooled
        usable = int(log_weights.isfinite().sum())
        if not usable:
            return present
        log_weights = log_weights.clamp_max(log_weights.topk(min(usable, 5 + dimension)).values[-1])
        return log_weights.softmax(0).lerp(present, 2 * dimension / (2 * dimension + kish_size(log_weights)))
