"""A problem's question, asked of other data or in other coordinates."""

import torch
from torch import Tensor

from torchbvm.model.coordinates import Choice, Coordinates
from torchbvm.model.live import marginal_of
from torchbvm.model.other_data import on_inputs, same_inputs
from torchbvm.model.problem import Problem
from torchbvm.model.scales import Scales
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.stacks import own_or_shared, select


def in_coordinates(problem: Problem, choice: Choice) -> Problem:
    """The same likelihood and prior, described in others with the same base."""
    coordinates = Coordinates(choice, problem.live.parameters)
    theta = coordinates.from_natural(problem.live.parameters.current)
    return problem.replaced(coordinates=coordinates, theta=theta, options=problem.options._replace(coordinates=choice))


@autograd_available()
def with_data(problem: Problem, inputs: tuple[Tensor, ...], targets: Tensor | None = None) -> Problem:
    """The targets are by default zeros, missing where the model's own are."""
    problem.require_exact()
    inputs = tuple(x.to(problem.device) for x in inputs)
    model, own = on_inputs(problem.original, inputs), problem.live.model
    if targets is None:
        law = marginal_of(model, problem.device)(inputs)
        batch = torch.broadcast_shapes(own.train_targets.shape[: -len(law.event_shape)], law.batch_shape)
        targets = problem.theta.new_zeros(batch + law.event_shape)
        if same_inputs(own.train_inputs, inputs):
            targets = targets.masked_fill(own.train_targets.isnan(), torch.nan)
    model.train_targets = targets
    return Problem(model, *problem.options._replace(device=problem.device))


def with_likelihood(problem: Problem, likelihood: Likelihood, designs: Tensor | None = None) -> Problem:
    """``designs`` (D, ..., rows, d) are the inputs of its data sets, if they differ."""
    return problem.replaced(natural_likelihood=likelihood, designs=problem.designs if designs is None else designs)


def of_data_sets(problem: Problem, rows: Tensor) -> Problem:
    likelihood, memory = problem.natural_likelihood.select(rows), select(problem.memory, rows)
    return problem.replaced(natural_likelihood=likelihood, designs=own_or_shared(problem.designs, rows), memory=memory)


def scaled_to(problem: Problem, columns: Tensor) -> Problem:
    """With the default boxes and starting points that suit these targets (b, n, k)."""
    scales = Scales(problem.live)
    return problem.replaced(scales=scales, priors=problem.probed(scales, columns))
