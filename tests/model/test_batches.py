"""A batch is its items, and they do not touch each other."""

import math
from dataclasses import replace

import pytest
import torch
from gpytorch import kernels

import torchbvm as bvm
from tests.model.more_models import plain
from tests.model.oracles import assert_near, built, moved, wobble
from tests.zoo import PlainGP, scaled
from torchbvm.numerics import batching

SOME = ["rbf_iso", "sgpr", "botorch_two_outputs", "replicates_with_different_gaps", "item_branch", "bessel"]


def everything(likelihood, points, data=None):
    steps = torch.full_like(points[0], 1e-4)
    return (
        likelihood.value(points, data),
        *likelihood.value_and_gradient(points, data),
        *likelihood.slope(points, steps, data),
        *likelihood.curvatures(points, data),
    )


def assert_rows_match(batch, rows, expected):
    for whole, part in zip(batch, expected, strict=True):
        assert_near(whole[rows], part, 1e-7)


@pytest.mark.parametrize("name", SOME)
def test_a_failing_item_leaves_its_neighbours_as_they_are_alone(name):
    problem = built(name)[2]
    points = moved(problem, 4)
    points[1, 0], points[3] = -5.0, math.nan  # a negative noise, and nonsense
    batch = everything(problem.natural_likelihood, points)
    assert batch[0][[1, 3]].tolist() == batch[1][[1, 3]].tolist() == [-math.inf] * 2
    assert batch[-1][[1, 3]].isnan().all()
    for row in (0, 2):
        assert_rows_match(batch, [row], everything(problem.natural_likelihood, points[[row]]))

    points.requires_grad_()
    (gradient,) = torch.autograd.grad(problem.natural_likelihood.differentiable_value(points)[[0, 2]].sum(), points)
    assert_near(gradient[[0, 2]], batch[2][[0, 2]], 1e-7)


def test_any_leading_shape():
    problem = built("closure_priors")[2]
    theta = problem.from_natural(moved(problem, 6))
    for function in (problem.log_likelihood, problem.log_prior):
        assert_near(function(theta.view(2, 3, -1)), torch.stack(list(map(function, theta))).view(2, 3), 1e-12)
        assert function(theta[:0]).shape == (0,)
    assert problem.moments(theta.view(2, 3, -1)).covariance.shape == (2, 3, 1, 40, 40)
    assert problem.natural_likelihood.value(theta[:0]).shape == (0,)


@pytest.mark.parametrize("chunk", [10**6, 500])
def test_each_point_meets_its_own_data_set(chunk, monkeypatch):
    monkeypatch.setattr(batching, "_CPU_CHUNK_ENTRIES", chunk)
    model = plain()
    targets = model.train_targets + wobble(3, 20)
    problems = [bvm.Problem(PlainGP(model.train_inputs[0], y, scaled(kernels.RBFKernel()))) for y in targets]
    together = replace(problems[0].natural_likelihood, columns=targets[:, None, :, None])
    points, data = moved(problems[0], 4), torch.tensor([2, 0, 1, 2])
    batch = everything(together, points, data)
    for row, index in enumerate(data):
        assert_rows_match(batch, [row], everything(problems[index].natural_likelihood, points[[row]]))


@pytest.mark.parametrize("name", ["rbf_iso", "item_branch"])
def test_threads_change_nothing(name, monkeypatch):
    problem = built(name)[2]
    points = moved(problem, 6)
    alone = everything(problem.natural_likelihood, points)
    monkeypatch.setattr(batching, "_WORTH_A_THREAD", 1)
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(2)
    try:
        assert_rows_match(everything(problem.natural_likelihood, points), slice(None), alone)
    finally:
        torch.set_num_threads(threads)
    assert torch.get_default_dtype() == dtype
