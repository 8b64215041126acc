"""What every sampler is given, and what it gives back."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.landmarks import Landmarks
from torchbvm.samplers.proposal import Proposal


class Evaluation(NamedTuple):
    log_density: Tensor  # (B,), of u; -inf where it cannot be evaluated
    theta: Tensor  # (B, p), the point to report
    log_slope: Tensor  # (B,), log |d theta / d u|


class Target(abc.ABC):
    """An unnormalised density of u on all of R^p. Methods take a batch (B, p)."""

    landmarks: Landmarks

    @abc.abstractmethod
    def evaluate(self, u: Tensor) -> Evaluation: ...

    @abc.abstractmethod
    def value_and_gradient(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The log density (B,), and its gradient (B, p), which is meaningless where that is -inf."""

    @property
    def dimension(self) -> int:
        return len(self.landmarks.prior_centre)

    @property
    def device(self) -> torch.device:
        return self.landmarks.prior_centre.device


@dataclass(frozen=True)
class Sketch:
    """What one sampler has learned about the density of u, for the next to start from."""

    proposal: Proposal
    points: Tensor  # (N, p)
    weights: Tensor  # (N,), summing to one, and tamed so that they always give a covariance
    efficiency: float  # effective points for each point drawn from the proposal


@dataclass(frozen=True)
class Run:
    points: WeightedPoints  # in theta
    checks: dict[str, float]
    failure: str | None  # which check failed, in words
    sketch: Sketch | None


class Method(abc.ABC):
    """A way of computing a posterior."""

    @abc.abstractmethod
    def run(self, target: Target, generator: torch.Generator, sketch: Sketch | None, progress: bool) -> Run: ...

    def require_dimension(self, dimension: int) -> None:  # noqa: B027
        """Raises, before any work, if the method cannot serve this many parameters."""
