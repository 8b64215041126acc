"""Simulated targets. A replicate's depend on nothing but its own entropy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.problem import Problem
from torchbvm.model.truth import Law
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.conditionals import Conditionals, drawn_in_turn
from torchbvm.numerics.likelihood import Likelihood, Model

type Source = Callable[[Tensor], Law]  # from the indices (B,) of designs to the distribution on each


def simulated(problem: Problem, natural: Tensor, seed: int, indices: Sequence[int]) -> Likelihood:
    """The likelihood of these replicates, drawn from the model at ``natural`` (p,) on its own design."""
    full = problem.full_likelihood
    entropies = ([seed, index] for index in indices)
    if isinstance(full, Conditionals):
        normal = _normal(entropies, full.columns[0]).flatten(1)
        return replace(full, columns=drawn_in_turn(full.pieces, natural, natural[:0], normal.T).T[:, None, :, None])
    columns = drawn(problem, model_source(full.moments, natural), entropies)
    return problem.restricted(replace(full, columns=columns))


def model_source(moments: Model, natural: Tensor) -> Source:
    """The model at these natural values (p,)."""

    def source(designs: Tensor) -> Law:
        mean, covariance = moments(natural.expand(len(designs), -1), designs)
        return Law(mean[..., None], covariance)

    return source


def drawn(problem: Problem, source: Source, entropies: Iterable[Sequence[int]], one_design: bool = True) -> Tensor:
    """Columns (D, b, n, k), shaped as the problem's own: a data set for each of the D ``entropies``."""
    observations = problem.live.observations
    like, gaps = observations.columns, 1 - observations.present

    @torch.no_grad()
    def draw(designs: Tensor, normal: Tensor) -> Tensor:
        mean, covariance = source(designs)
        factor, failed = torch.linalg.cholesky_ex(covariance + gaps.diag_embed())
        if failed.any():
            raise ModelError(
                "The covariance that the data should be drawn from is not positive definite. Raise the noise of the "
                "model or of the truth."
            )
        return observations.without_gaps(mean + torch.einsum("...ij,...jk->...ik", factor, normal))

    normal = _normal(entropies, like)
    designs = torch.arange(len(normal), device=like.device)
    if one_design:
        return draw(designs[:1], normal)
    return in_chunks(draw, designs, normal, entries=problem.full_likelihood.entries)


def _normal(entropies: Iterable[Sequence[int]], like: Tensor) -> Tensor:
    """NumPy's generators take a seed of several numbers. Torch's keep 32 bits of one, so replicates could collide."""
    return torch.from_numpy(
        np.stack([np.random.default_rng(each).standard_normal(like.shape) for each in entropies])
    ).to(like)
