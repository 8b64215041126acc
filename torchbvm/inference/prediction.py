"""Predictions that count the uncertainty of the hyperparameters."""

import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count, require_level
from torchbvm.inference.kriging import Kriging, Predictor
from torchbvm.inference.local_kriging import LocalKriging
from torchbvm.inference.mle import MLE
from torchbvm.inference.posterior import COMPONENTS, posterior, posterior_in
from torchbvm.model.new_inputs import checked_inputs, known_noise
from torchbvm.model.process import Inputs
from torchbvm.numerics.conversion import as_numbers
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.isolation import autograd_available, new_generator
from torchbvm.numerics.mixtures import NormalMixture


@dataclass(frozen=True)
class Prediction:
    """A mixture at each of m points, in the user's units. Tensors are (m,), or (m, t) for t outputs.

    A batched model's own batch comes before those axes.
    """

    mean: Tensor
    variance: Tensor  # the sum of the next two
    gp_variance: Tensor  # what would remain, on average, if the hyperparameters were known
    hyperparameter_variance: Tensor  # how much the mean varies with them
    _mixture: NormalMixture = field(repr=False)  # in the model's units, (..., m, t)
    _kriging: Predictor = field(repr=False)
    _inputs: Inputs = field(repr=False)
    _noise: Tensor | None = field(repr=False)  # the known part, (..., m, t); None for the latent function

    def quantile(self, q: Any) -> Tensor:
        """Levels (...) to (..., *mean.shape)."""
        levels = as_numbers(q, "q", self.mean.device)
        if not ((levels > 0) & (levels < 1)).all():
            raise ArgumentError(f"Quantile levels lie strictly between 0 and 1, unlike {levels.tolist()}.")
        outcomes, x, centre = self._kriging.outcomes, self._inputs[0], self._mixture.means[0]
        rising = outcomes.to_user(centre + self._mixture.deviations[0], x) >= outcomes.to_user(centre, x)
        ends = [self._mixture.quantile(level.where(rising, 1 - level)) for level in levels.flatten()]
        return outcomes.to_user(torch.stack(ends), x).reshape(levels.shape + self.mean.shape)

    def interval(self, level: float = 0.95) -> Tensor:
        """(2, *mean.shape), with equal tails."""
        require_level(level)
        return self.quantile([(1 - level) / 2, (1 + level) / 2])

    def log_prob(self, y: Any) -> Tensor:
        """The log density of each value (..., *mean.shape) on its own."""
        y, outcomes = as_numbers(y, "y", self.mean.device), self._kriging.outcomes
        if outcomes.single and y.shape == (*self.mean.shape, 1) != (*y.shape[:-1], *self.mean.shape):
            y = y[..., 0]  # as BoTorch shapes one output
        if y.shape[-self.mean.dim() :] != self.mean.shape:
            raise ArgumentError(f"y has shape {tuple(y.shape)}. Give values of shape {tuple(self.mean.shape)}.")
        values, log_slope = outcomes.from_user(y.unsqueeze(-1) if outcomes.single else y, self._inputs[0])
        density = (self._mixture.log_density(values) + log_slope).reshape(y.shape)
        return density.where(~density.isnan() | y.isnan(), -math.inf)  # beyond what the transform can give

    def sample(self, k: int, seed: int = 0) -> Tensor:
        """(k, *mean.shape). Each is one function, drawn with one setting of the hyperparameters."""
        require_count("k", k, 1)
        require_room(4 * k * self.mean.numel(), self.mean.device, f"{k:,} draws of {self.mean.numel():,} values")
        generator, kriging, outcomes = new_generator(seed), self._kriging, self._kriging.outcomes
        shape, count = outcomes.flat(self._mixture.means[0]).shape, len(kriging.naturals)
        shares = torch.randint(count, (k,), generator=generator, device="cpu").bincount().tolist()
        noise = None if self._noise is None else outcomes.flat(self._noise)
        draws = []
        for index, share in enumerate(shares):
            if share:
                normal = torch.randn((2, *shape, share), generator=generator, dtype=torch.float64, device="cpu")
                draws.append(kriging.draws(index, self._inputs, noise, normal.to(self.mean.device)).movedim(-1, 0))
        shuffled = torch.cat(draws)[torch.randperm(k, generator=generator, device="cpu").to(self.mean.device)]
        return outcomes.to_user(outcomes.by_point(shuffled), self._inputs[0]).reshape(k, *self.mean.shape)


def predict(
    result: Any, x: Any, observation_noise: bool | Tensor = False, components: int = COMPONENTS, strict: bool = True
) -> Prediction:
    """The distribution at new inputs. It is differentiable in ``x``.

    Args:
        result: a `Posterior`, a `Report`, or a model or `Problem` whose posterior is then computed. An `MLE` gives the
            plug-in prediction, which takes the estimate as known.
        x: (m, d), as the model takes them; a tuple if it takes several tensors.
        observation_noise: whether to predict new observations and not the latent function; or their known noise
            variances, in the user's units, for a model with fixed noise.
        components: how many settings of the hyperparameters stand for the posterior.
        strict: whether to refuse a posterior that failed its checks.
    """
    kriging = kriging_of(result, components, strict)
    outcomes, inputs = kriging.outcomes, checked_inputs(x, kriging.process)
    count, rows = len(kriging.naturals), inputs[0].shape[-2]
    job = f"Predictions at {rows:,} points from {count:,} components"
    require_room(12 * count * rows * outcomes.count, inputs[0].device, job, "Take the points in parts.")
    noise = known_noise(observation_noise, inputs, kriging.process, outcomes)
    means, variances = map(outcomes.by_point, kriging.marginals(inputs, noise is not None))
    if noise is not None:
        noise = noise.expand_as(means[0])
    mixture = NormalMixture(means, (variances if noise is None else variances + noise).sqrt())
    if not (means + mixture.deviations).isfinite().all():
        raise ArgumentError("The model gives NaN or infinite values at some of x. Keep x where the model is defined.")
    moments = mixture.moments(functools.partial(outcomes.to_user, x=inputs[0]), outcomes.linear)
    mean, within, between = (part.squeeze(-1) if outcomes.single else part for part in moments)
    return Prediction(mean, within + between, within, between, mixture, kriging, inputs, noise)


@autograd_available()
def kriging_of(result: Any, components: int, strict: bool) -> Predictor:
    """The problem keeps the latest, so that predicting again repeats no factorisation that fits in memory."""
    if not isinstance(result, MLE):
        result = posterior_in(result) or posterior(result)
    problem = result.problem
    kept = problem.memory.get("kriging")
    if kept is None or kept.result is not result or kept.choices != (components, strict):
        naturals = (
            problem.completed(result.theta[None]) if isinstance(result, MLE) else result.components(components, strict)
        )
        kriging = (LocalKriging if problem.approximation else Kriging)(problem, naturals)
        kept = SimpleNamespace(result=result, choices=(components, strict), kriging=kriging)
        problem.memory["kriging"] = kept
    return kept.kriging
