"""What every sampler is given, and what it gives back."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.stacks import select
from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.landmarks import Landmarks
from torchbvm.samplers.proposal import Proposal

MOST_POINTS = 10_000_000  # that a method may be asked for, since it keeps them all


class Evaluation(NamedTuple):
    log_density: Tensor  # (D, ...), of u; -inf where it cannot be evaluated
    theta: Tensor  # (D, ..., p), the point to report
    log_slope: Tensor  # (D, ...), log |d theta / d u|


class Target(abc.ABC):
    """An unnormalised density of u on all of R^p for each data set.

    Methods take points (D, ..., p), and the data sets (D,) of their first axis.
    """

    landmarks: Landmarks

    @abc.abstractmethod
    def evaluate(self, u: Tensor, data: Tensor) -> Evaluation: ...

    def value_and_gradient(self, u: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """For points (D, p): the log density, and its gradient, which is meaningless where that is -inf."""
        raise TypeError("This density has no gradient, so Hamiltonian chains cannot sample it.")

    @property
    def dimension(self) -> int:
        return self.landmarks.prior_centre.shape[-1]


@dataclass(frozen=True)
class Sketch:
    """What one sampler has learned about the densities of u, for the next to start from."""

    proposal: Proposal
    points: Tensor  # (D, N, p)
    weights: Tensor  # (D, N), summing to one, and tamed so that they always give a covariance
    efficiency: Tensor  # (D,): effective points for each point drawn from the proposal


class Outcome(NamedTuple):
    checks: dict[str, float]
    failure: str | None  # which check failed, in words


@dataclass(frozen=True)
class Run:
    """The data sets that a method has finished with at the same time."""

    data: Tensor  # (D,)
    points: WeightedPoints  # in theta
    outcomes: list[Outcome]
    sketch: Callable[[], Sketch | None]  # made on demand, because most runs are the last

    def __getitem__(self, rows: list[int]) -> "Run":
        if len(rows) == len(self.data):
            return self
        outcomes = [self.outcomes[row] for row in rows]
        return Run(self.data[rows], self.points[rows], outcomes, lambda: select(self.sketch(), rows))


class Job(NamedTuple):
    target: Target
    data: Tensor  # (D,): which of its data sets
    generator: torch.Generator
    sketch: Sketch | None
    progress: bool


class Method(abc.ABC):
    """A way of computing posteriors."""

    @abc.abstractmethod
    def run(self, job: Job) -> Iterator[Run]:
        """Each of the job's data sets is in one of the runs."""

    def require_dimension(self, dimension: int) -> None:  # noqa: B027
        """Raises, before any work, if the method cannot serve this many parameters."""
