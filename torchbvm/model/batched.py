"""The user's model with many values of its parameters at once, as a GPyTorch batch."""

from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.live import checked_marginal, prepared_copy
from torchbvm.model.private_copy import isolated_copy
from torchbvm.model.problem import Problem
from torchbvm.model.routes import agree
from torchbvm.model.substitutes import dense_covariance
from torchbvm.numerics.isolation import autograd_available


@autograd_available()
def batched_model(problem: Problem, naturals: Tensor) -> Any:
    """For natural values (K, p). It is checked, since a few kernels are silently wrong in a batch."""
    whole = problem.with_coefficients
    _require_same(whole, naturals[[0, len(naturals) // 2, -1]][: len(naturals)])
    return _holding(whole, naturals)


def _holding(whole: Problem, naturals: Tensor) -> Any:
    count = len(naturals)
    model, was_training = isolated_copy(whole.original), whole.original.training
    owners = set()
    model.train()
    for group in whole.live.parameters.free_groups:
        parameter = model.get_parameter(group.paths[0])
        parameter.grad, parameter.data = None, group.raw_for(naturals).to(parameter)
        owners |= {model.get_submodule(path.rpartition(".")[0]) for path in group.paths}
    for module in (model, *owners):
        for name in {"batch_shape", "_batch_shape", "_input_batch_shape", "_aug_batch_shape"} & vars(module).keys():
            vars(module)[name] = torch.Size([count, *vars(module)[name]])
    model.train_inputs = tuple(x.expand(count, *x.shape).clone() for x in model.train_inputs)
    model.train_targets = model.train_targets.expand(count, *model.train_targets.shape).clone()
    return model.train(was_training)


def _require_same(problem: Problem, naturals: Tensor) -> None:
    """At the two ends of a batch."""

    @torch.no_grad()
    def moments(model: Any) -> tuple[Tensor, Tensor]:
        model = prepared_copy(model, problem.device)
        law = checked_marginal(model, model.train_inputs)
        return law.mean.detach(), dense_covariance(law)

    failure = None
    try:
        together = moments(_holding(problem, naturals))
        alone = {index: moments(problem.model_at(naturals[index])) for index in (0, -1)}
        if all(agree(tuple(part[index] for part in together), parts, 1e-6) for index, parts in alone.items()):
            return
    except (ModelError, RuntimeError, IndexError) as error:
        failure = error
    raise ModelError(
        f"{problem.model_name} does not work with a batch of parameters. Use torchbvm.predict or to_botorch(), which "
        "serve any model; or problem.model_at for each row of posterior.components()."
    ) from failure
