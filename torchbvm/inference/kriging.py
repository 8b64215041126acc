"""The model given its data, at each of K settings of its parameters."""

import abc
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.outcomes import Outcomes
from torchbvm.model.problem import Problem
from torchbvm.model.process import Inputs, Prior, Process
from torchbvm.numerics.batching import how_many_fit
from torchbvm.numerics.conditioning import EPSILON, Conditioning
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.recomputed import recomputed

_KEPT_FOR_AUTOGRAD = 2**23  # entries of cross-covariances; beyond this, the backward pass computes them again
_DENSE_ROWS, _ROWS_PER_TARGET = 256, 0.25  # new points at a time, for a model that computes all that it is given


class Given(NamedTuple):
    """What N targets say. A missing one is independent of everything."""

    factor: Tensor  # (..., N, N)
    residual: Tensor  # (..., N, 1), whitened

    @staticmethod
    def of(prior: Prior, targets: Tensor) -> "Given":
        factor, failed = torch.linalg.cholesky_ex(prior.covariance)
        if failed.any():
            raise ModelError(
                "The covariance of the observations is not positive definite at some of the posterior's points. "
                "Raise the least noise that the model allows, or remove repeated inputs."
            )
        residual = (targets - prior.mean).nan_to_num(0.0).unsqueeze(-1)
        return Given(factor, Conditioning(factor, 0.0).whitened(residual))

    def whitened(self, cross: Tensor) -> Tensor:
        """(..., N, M)"""
        return Conditioning(self.factor, 0.0).whitened(cross)

    def marginals(self, prior: Prior, whitened: Tensor) -> Prior:
        """From a prior's diagonal, and its `whitened` covariance with the targets. Rounding sets a least variance."""
        variance = (prior.covariance - whitened.square().sum(-2)).maximum(EPSILON * prior.covariance)
        return Prior(*torch.broadcast_tensors(self._mean(prior, whitened), variance.clamp_min(1e-300)))

    def joint(self, prior: Prior, whitened: Tensor) -> Prior:
        return Prior(self._mean(prior, whitened), prior.covariance - whitened.mT @ whitened)

    def _mean(self, prior: Prior, whitened: Tensor) -> Tensor:
        return prior.mean + (self.residual.mT @ whitened)[..., 0, :]


class Predictor(abc.ABC):
    """``naturals`` (K, p) are values of all the problem's free parameters, a mean's coefficients included."""

    def __init__(self, problem: Problem, naturals: Tensor) -> None:
        self.naturals = naturals
        self.process = Process(problem, naturals[0])
        self.outcomes = Outcomes(self.process.model, self.process.tasks)

    @abc.abstractmethod
    def marginals(self, inputs: Inputs, noisy: bool) -> Prior:
        """Means and variances, each (K, ..., M). ``noisy`` adds the noise that is not fixed."""

    @abc.abstractmethod
    def draws(self, index: int, inputs: Inputs, noise: Tensor | None, normal: Tensor) -> Tensor:
        """Joint ones (..., M, count) from one component, for two such sets of standard normal numbers.

        They are latent, unless there is a known ``noise`` (..., M) to add to the learned one.
        """


class Kriging(Predictor):
    def __init__(self, problem: Problem, naturals: Tensor) -> None:
        super().__init__(problem, naturals)
        process = self.process
        missing = process.targets.isnan()
        self._seen = ~missing.unsqueeze(-1) if missing.any() else None
        self._size = process.targets.shape[-1]
        self._blocks = math.prod(process.targets.shape[:-1])
        self._room = how_many_fit(self._blocks * self._size**2, problem.device)
        self._factorised: dict[int, Given] = {}

    def marginals(self, inputs: Inputs, noisy: bool) -> Prior:
        entries = len(self.naturals) * self._blocks * self._size * inputs[0].shape[-2]

        def piece(index: int, *part: Tensor) -> Tensor:
            given, process = self.given(index), self.process
            with process.at(self.naturals[index]):
                part = process.transformed(part)
                mean, variance = given.marginals(process.prior(part, diagonal=True), given.whitened(self.cross(part)))
                return torch.stack([mean, variance + process.noise(part, diagonal=True) if noisy else variance])

        def component(index: int) -> Tensor:
            run = functools.partial(piece, index)
            large = entries > _KEPT_FOR_AUTOGRAD
            return torch.cat([recomputed(run, *part) if large else run(*part) for part in self._parts(inputs)], -1)

        return Prior(*torch.stack(list(map(component, range(len(self.naturals)))), 1))

    def draws(self, index: int, inputs: Inputs, noise: Tensor | None, normal: Tensor) -> Tensor:
        size = normal.shape[-2]
        require_room(
            self._blocks * size * (8 * size + 2 * self._size), normal.device, f"Joint draws of {size:,} values"
        )
        given, process = self.given(index), self.process
        with process.at(self.naturals[index]):
            inputs = process.transformed(inputs)
            prior, added = process.prior(inputs), 0.0 if noise is None else process.noise(inputs) + noise.diag_embed()
            cross = torch.cat([self.cross(part) for part in self._parts(inputs)], -1)
        (mean, covariance), variances = given.joint(prior, given.whitened(cross)), prior.covariance.diagonal(0, -2, -1)
        return mean.unsqueeze(-1) + Conditioning.of(covariance + added, variances).factor @ normal[0]

    def given(self, index: int) -> Given:
        """Remembered for as many components as fit, and always for the latest."""
        if index not in self._factorised:
            if len(self._factorised) >= self._room:
                self._factorised.popitem()
            with torch.inference_mode(False), torch.no_grad():
                with self.process.at(self.naturals[index]):
                    mean, covariance = self.process.training()
                if self._seen is not None:
                    covariance = covariance * (self._seen & self._seen.mT) + (~self._seen[..., 0]).diag_embed()
                self._factorised[index] = Given.of(Prior(mean, covariance), self.process.targets)
        return self._factorised[index]

    def cross(self, transformed: Inputs) -> Tensor:
        """(..., N, M): the targets' covariance with new values, inside `Process.at`."""
        cross = self.process.between(self.process.training_inputs(), transformed)
        return cross if self._seen is None else cross * self._seen

    def _parts(self, inputs: Inputs) -> list[Inputs]:
        rows = max(_DENSE_ROWS, int(_ROWS_PER_TARGET * self._size))
        if self.process.lazy:
            rows = max(rows, how_many_fit(32 * self._blocks * self._size, inputs[0].device))
        return list(zip(*(x.split(rows // (self.process.tasks or 1) + 1, -2) for x in inputs), strict=True))
