"""What every sampler is given, and what it gives back."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.samplers.proposal import Landmarks, Proposal


@dataclass(frozen=True)
class Target:
    """An unnormalised density of u on all of R^p. Each function takes a batch (B, p)."""

    log_density: Callable[[Tensor], Tensor]  # (B,), -inf where it cannot be evaluated
    value_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]]  # (B,) and (B, p)
    to_theta: Callable[[Tensor], tuple[Tensor, Tensor]]  # the reported point (B, p), and log |d theta / d u| (B,)
    landmarks: Landmarks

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
    mean: Tensor  # (p,)
    covariance: Tensor  # (p, p)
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
