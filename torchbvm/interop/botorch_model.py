"""A posterior as a BoTorch model. Importing BoTorch changes GPyTorch's settings, so only `to_botorch` imports this."""

from typing import Any, NamedTuple

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.posteriors.fully_bayesian import MCMC_DIM, GaussianMixturePosterior
from botorch.posteriors.gpytorch import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.inference.joint import JointPredictions
from torchbvm.inference.kriging import Given, Kriging
from torchbvm.inference.posterior import Posterior
from torchbvm.inference.prediction import kriging_of
from torchbvm.model.new_inputs import known_noise, require_one_to_one
from torchbvm.model.process import Prior, concatenated
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.isolation import autograd_available


class _Added(NamedTuple):
    """Observations beyond the model's own, in its units. The axis before theirs runs over the components, or is 1."""

    x: Tensor  # (..., a, d)
    values: Tensor  # (..., K, a, t)
    noise: Tensor  # (..., K, a, t), the known part


class _Mixture(GaussianMixturePosterior):
    @property
    def mixture_variance(self) -> Tensor:
        """BoTorch subtracts squared means, which leaves noise, even negative, where the outcomes are far from zero."""
        return self.variance.mean(MCMC_DIM) + self.mean.var(MCMC_DIM, correction=0)


class AveragedGP(GPyTorchModel, FantasizeMixin):
    """The user's model at K equally likely settings of its hyperparameters.

    As with BoTorch's fully Bayesian models, a posterior at (..., q, d) has the shape (..., K, q, outputs).
    """

    _is_fully_bayesian = _is_ensemble = True

    def __init__(self, predictions: JointPredictions, added: _Added | None = None) -> None:
        super().__init__()
        self._predictions, self._added = predictions, added
        self._kriging, self._num_outputs = predictions.kriging, predictions.kriging.outcomes.count
        self._supports_cache_root = predictions.kriging.outcomes.linear and not predictions.kriging.process.tasks
        self.likelihood = None

    @property
    def num_mcmc_samples(self) -> int:
        return len(self._kriging.naturals)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size([*(self._added.values.shape[:-3] if self._added else ()), self.num_mcmc_samples])

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        x, outcomes = self._checked(X), self._kriging.outcomes
        if output_indices is not None and list(output_indices) != list(range(self.num_outputs)):
            raise ArgumentError("This model gives all its outputs. Choose among them with an objective instead.")
        (mean, covariance), learned = self._latent(x)
        if (noise := self._known_noise(observation_noise, x)) is not None:
            covariance = covariance + learned + outcomes.flat(noise).diag_embed()
        X = X if X.is_floating_point() else x
        mean, covariance = mean.to(X), covariance.to(X).expand(*mean.shape, -1)
        if self._kriging.process.tasks:
            law = MultitaskMultivariateNormal(outcomes.by_point(mean), to_linear_operator(covariance))
        else:
            law = MultivariateNormal(mean, to_linear_operator(covariance))
            if not outcomes.single:
                law = MultitaskMultivariateNormal.from_independent_mvns([law[..., t, :] for t in range(outcomes.count)])
        result = GPyTorchPosterior(law)
        if outcomes.transform is not None:
            result = outcomes.transform.untransform_posterior(
                result, X=X.unsqueeze(-3).expand(*result.mean.shape[:-1], -1)
            )
        if posterior_transform is not None:
            result = posterior_transform(posterior=result, X=X)
        return _Mixture(result.distribution) if isinstance(result, GPyTorchPosterior) else result

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> "AveragedGP":
        """The hyperparameters stay. ``Y`` and ``noise`` are (..., a, t), or (..., K, a, t) with more axes than X."""
        x, y = self._checked(X), Y.to(self._kriging.naturals)
        y = _by_component(y, x)
        if y.shape[-2:] != (x.shape[-2], self.num_outputs) or y.shape[-3] not in (1, self.num_mcmc_samples):
            raise ArgumentError(f"Y has shape {tuple(Y.shape)}. Give a row of {self.num_outputs} for each row of X.")
        values = self._kriging.outcomes.from_user(y, x.unsqueeze(-3))[0]
        if not values.isfinite().all():
            raise ArgumentError(
                "Y holds NaN or infinite values, or ones beyond the outcome transform. Drop those rows."
            )
        added = _Added(x, values, self._known_noise(True if noise is None else noise, x))
        if self._added:
            added = _Added(*map(concatenated, self._added, added))
        return AveragedGP(self._predictions, added)

    def _latent(self, x: Tensor) -> tuple[Prior, Tensor]:
        """With the covariance of the learned noise."""
        everything = concatenated(self._added.x, x) if self._added else x
        (mean, covariance), learned = self._predictions(everything.reshape(-1, *everything.shape[-2:]))
        mean, covariance, learned = (
            part.view(everything.shape[:-2] + part.shape[1:]) for part in (mean, covariance, learned)
        )
        if not self._added:
            return Prior(mean, covariance), learned
        values, noise = map(self._kriging.outcomes.flat, self._added[1:])
        old, new = slice(values.shape[-1]), slice(values.shape[-1], None)
        observed = (covariance + learned)[..., old, old] + noise.diag_embed()
        conditioning = Conditioning.of(observed)
        given = Given(conditioning.factor, conditioning.whitened((values - mean[..., old]).unsqueeze(-1)))
        rest = Prior(mean[..., new], covariance[..., new, new])
        return given.joint(rest, given.whitened(covariance[..., old, new])), learned[..., new, new]

    def _known_noise(self, choice: bool | Tensor, x: Tensor) -> Any:
        """(..., 1 or K, q, outputs), or None."""
        choice = _by_component(choice, x) if isinstance(choice, Tensor) else choice
        noise = known_noise(choice, (x.unsqueeze(-3),), self._kriging.process, self._kriging.outcomes)
        return None if noise is None else noise + x.new_zeros(1, x.shape[-2], self.num_outputs)

    def _checked(self, X: Tensor) -> Tensor:
        columns = self._kriging.process.inputs[0].shape[-1]
        if not isinstance(X, Tensor) or X.dim() < 2 or X.shape[-1] != columns:
            raise ArgumentError(f"X must be a tensor of shape (..., q, {columns}), as the training inputs have.")
        if not X.numel() or not X.isfinite().all():
            raise ArgumentError("X is empty, or holds NaN or infinite values. Give finite inputs.")
        return X.to(self._kriging.naturals)


def _by_component(values: Tensor, x: Tensor) -> Tensor:
    """With an axis for the components before that of the points. Those with more axes than ``x`` have it already."""
    return values.unsqueeze(-3) if 2 <= values.dim() <= x.dim() else values


@autograd_available()
def to_botorch(posterior: Posterior, components: int, strict: bool) -> AveragedGP:
    kriging = kriging_of(posterior, components, strict)
    assert isinstance(kriging, Kriging)
    process = kriging.process
    if len(process.inputs) > 1 or kriging.outcomes.by_point(process.targets).dim() > 2:
        raise ModelError(
            "BoTorch takes one tensor of inputs, and no batch of data sets. Put any task index in a column of the "
            "inputs, as its MultiTaskGP does, or use torchbvm.predict."
        )
    require_one_to_one(process)
    return AveragedGP(JointPredictions(kriging))
