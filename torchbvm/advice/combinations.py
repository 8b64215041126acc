"""The products of powers of parameters that the data determine, where they leave the parameters themselves loose."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from torchbvm.inference.posterior import Posterior
from torchbvm.numerics.weighted import mean_and_covariance

_LINKED = 0.7  # a correlation of logarithms
_NARROWER = 0.6  # of the parameter's own interval, for a combination to be worth naming
_ROUNDING = 1.1  # how much wider a rounder exponent may leave it


class Combination(NamedTuple):
    """``name / other ** exponent``, in natural units."""

    name: str
    other: str
    exponent: float
    interval: Tensor  # (2,): the posterior's 95%
    alone: Tensor  # (2,): that of ``name`` itself

    def __str__(self) -> str:
        power = "" if abs(self.exponent) == 1 else f"^{abs(self.exponent):g}"
        return f"{self.name} {'/' if self.exponent > 0 else '*'} {self.other}{power}"


def combinations(result: Posterior) -> Iterator[Combination]:
    """Correlated parameters lie along a ridge. What is determined is each one's place across it."""
    problem, points = result.problem, result.points
    positive = problem.live.parameters.positive.nonzero()[:, 0]
    names, logs = (
        [problem.names[index] for index in positive.tolist()],
        problem.to_natural(points.points)[:, positive].log(),
    )
    if len(names) < 2:
        return

    def ends(values: Tensor) -> Tensor:
        """(N, m) to (2, m)."""
        return replace(points, points=values).quantile(values.new_tensor([0.025, 0.975]))

    # A plateau far from the bulk would turn the ridge towards itself.
    weights = points.weights[0] * (logs == logs.clamp(*ends(logs))).all(1)
    covariance = mean_and_covariance(logs, weights / weights.sum())[1]
    spread = covariance.diagonal().sqrt()
    linked = (covariance / spread.outer(spread)).abs() > _LINKED
    count, labels = scipy.sparse.csgraph.connected_components(linked.cpu().numpy())
    for *others, last in ((labels == label).nonzero()[0].tolist() for label in range(count)):
        ridge = torch.linalg.eigh(covariance[[*others, last]][:, [*others, last]]).eigenvectors[:, -1]
        for index, slope in zip(others, (ridge[:-1] / ridge[-1]).tolist(), strict=True):
            exponents = logs.new_tensor(
                [round(slope), round(2 * slope) / 2, round(slope, 1), float(f"{slope:.3g}"), 0.0]
            )
            intervals = ends(logs[:, index, None] - exponents * logs[:, last, None])
            widths = intervals[1] - intervals[0]
            choice = int((widths <= _ROUNDING * widths[-2]).long().argmax())
            if widths[choice] < _NARROWER * widths[-1]:
                yield Combination(
                    names[index],
                    names[last],
                    float(exponents[choice]),
                    intervals[:, choice].exp(),
                    intervals[:, -1].exp(),
                )
