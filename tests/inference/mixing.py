"""Posteriors made by hand, and GPyTorch's own predictions to mix."""

import warnings

import gpytorch
import torch

import torchbvm as bvm
from tests.model.oracles import built, moved
from tests.zoo import F64, default_dtype, reference_moments, safe_deepcopy
from torchbvm.numerics.weighted import WeightedPoints


def equally_likely(problem, theta):
    """A posterior of just these points (K, p)."""
    zeros = torch.zeros_like(theta[:, 0])
    points = WeightedPoints(theta, zeros, zeros.expand(2, -1), random=True)
    return bvm.Posterior(problem, *[zeros] * 6, "by hand", True, {}, (), points)


def mixture_of(name, count=3):
    model, _, problem = built(name)
    theta = problem.from_natural(moved(problem, count))
    return equally_likely(problem, theta), theta, new_inputs(model)


def new_inputs(model, count=5):
    """Between the training inputs. Whole numbers, such as tasks, are those of training points."""

    def between(x):
        first, second = x[..., :count, :], x[..., -count:, :]
        return torch.where((x == x.round()).flatten(0, -2).all(0), first, 0.3 * first + 0.7 * second).to(x.dtype)

    inputs = safe_deepcopy(model).train().train_inputs
    several = getattr(model, "_aug_batch_shape", ()) != getattr(model, "_input_batch_shape", ())
    return tuple(between(x[0] if several else x) for x in inputs)


def own_prediction(model, inputs, noisy):
    """The mean and variance (m,) or (m, t) that the model's library gives, in float64."""
    model = safe_deepcopy(model).train().double()
    model.train_inputs = tuple(x.double() if x.is_floating_point() else x for x in model.train_inputs)
    model.train_targets = model.train_targets.double()
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    settings = gpytorch.settings
    with (
        torch.no_grad(),
        default_dtype(F64),
        warnings.catch_warnings(action="ignore"),
        settings.sgpr_diagonal_correction(False),
        settings.fast_computations(False, False, False),
    ):
        if model.train_targets.dim() == 1 and (seen := ~model.train_targets.isnan()).sum() < len(seen):
            model.set_train_data([x[seen] for x in model.train_inputs], model.train_targets[seen], strict=False)
        model(*model.train_inputs)  # scalings are learned in train mode
        if hasattr(model, "posterior"):
            law = model.posterior(*inputs, observation_noise=noisy)
            return law.mean.squeeze(-1), law.variance.squeeze(-1)
        law = model.eval()(*inputs)
        if noisy:
            by_task = isinstance(model.likelihood, gpytorch.likelihoods.HadamardGaussianLikelihood)
            law = model.likelihood(law, *(inputs[-1:] if by_task else inputs))
        return law.mean, law.variance


def by_hand(model, inputs, noisy):
    """The same for new observations, from the dense distribution of the old and the new together."""
    assert noisy
    model, count = safe_deepcopy(model).train(), inputs[0].shape[-2]
    targets = model.train_targets
    axis = -2 if isinstance(model.likelihood, gpytorch.likelihoods.MultitaskGaussianLikelihood) else -1
    model.train_inputs = tuple(torch.cat(pair, -2) for pair in zip(model.train_inputs, inputs, strict=True))
    places = torch.ones_like(targets.narrow(axis, 0, count)).flatten().cumsum(0).view_as(targets.narrow(axis, 0, count))
    model.train_targets = torch.cat([targets, 1e9 + places], axis)  # marks where each new value ends up
    mean, covariance, y = reference_moments(model)
    found = torch.zeros(2, places.numel(), dtype=F64)
    for row in torch.atleast_2d(y):
        old, new = row < 1e9, row > 1e9
        weights = torch.linalg.solve(covariance[old][:, old], covariance[old][:, new])
        variances = (covariance[new][:, new] - covariance[new][:, old] @ weights).diagonal()
        found[:, (row[new] - 1e9).long() - 1] = torch.stack([mean[new] + (row - mean)[old] @ weights, variances])
    mean, variance = found.view(2, *places.shape)
    transform = getattr(model, "outcome_transform", None)
    return transform.untransform(mean, variance) if transform else (mean, variance)


def brute_force(problem, theta, inputs, noisy, predictor=own_prediction):
    """Each point's means and variances, (K, ...)."""
    each = [predictor(problem.model_at(natural), inputs, noisy) for natural in problem.to_natural(theta)]
    return map(torch.stack, zip(*each, strict=True))
