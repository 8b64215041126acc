"""Answers that owe nothing to the code under test."""

import functools
import pickle

import torch

from tests.model.more_models import RECORDABLE, UNRECORDABLE
from tests.zoo import ZOO
from torchbvm import Problem

MODELS = ZOO | RECORDABLE | UNRECORDABLE


def fingerprint(model):
    """Everything that a model holds, down to the bytes of its tensors and the identity of its attributes."""

    def describe(value):
        if isinstance(value, torch.Tensor):
            content = pickle.dumps(value.detach().cpu().numpy())
            return id(value), type(value), value.requires_grad, content, describe(value.grad if value.is_leaf else 0)
        if isinstance(value, dict):
            return [(key, describe(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(describe, value))
        return repr(value) if isinstance(value, int | float | str | None) else id(value)

    # All of GPyTorch's constraints share one Softplus, whose mode every other model changes.
    return [describe(vars(module)) for module in model.modules() if not isinstance(module, torch.nn.Softplus)]


@functools.cache
def built(name):
    """A model, its fingerprint before torchbvm saw it, and its problem. Shared between tests: change neither."""
    model = MODELS[name]()
    return model, fingerprint(model), Problem(model)


def wobble(*shape):
    """The same numbers in (-1, 1) on every call."""
    return 2 * torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) - 1


def moved(problem, count=1):
    """(count, p) natural values near the model's own, and strictly within its constraints."""
    natural = problem.to_natural(problem.theta + 0.3 * wobble(count, len(problem.names)).to(problem.device))
    lower, upper = problem.priors.constraints
    return natural.where((natural > lower) & (natural < upper), problem.to_natural(problem.theta))


def differences(function, point, step=2e-4):
    """The derivatives (p, ...) of a batched function at ``point`` (p,), by fourth-order central differences."""
    shifts = (step * torch.ones_like(point)).diag()
    values = function(torch.cat([point + multiple * shifts for multiple in (-2, -1, 1, 2)]))
    a, b, c, d = values.detach().unflatten(0, (4, -1))
    return (a - 8 * b + 8 * c - d) / (12 * shifts.diagonal().view(-1, *[1] * (a.dim() - 1)))


def assert_near(actual, expected, tolerance):
    """Relative to the largest expected element."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device).detach()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
