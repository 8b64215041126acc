"""A posterior as ArviZ's container of draws."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import needing
from torchbvm.inference.posterior import Posterior
from torchbvm.interop.stored_problem import variables_of
from torchbvm.numerics.weighted import kish_size

_MOST_DRAWS = 4000


def to_arviz(posterior: Posterior, natural: bool, seed: int) -> Any:
    """A ``DataTree`` from ArviZ 1, and an ``InferenceData`` before."""
    with needing("arviz", "ArviZ"):
        import arviz
    if not posterior.converged:  # resampled points look healthy to ArviZ, whatever they came from
        warnings.warn(f"The posterior is not reliable: {posterior.reason}.", stacklevel=3)
    problem, theta = posterior.problem, _draws(posterior, seed)
    values = (problem.to_natural(theta) if natural else theta).cpu()
    variables, draws = variables_of(problem), {}
    parts = values.split([int(variable.free.sum()) for variable in variables], -1)
    for (name, free, held), part in zip(variables, parts, strict=True):
        whole = (held.cpu() if natural else torch.nan * held.cpu()).expand(*values.shape[:2], *free.shape)
        draws[name] = whole.masked_scatter(free.cpu(), part).numpy()
    # The old version silently misreads the new form.
    old = arviz.__version__.startswith("0.")
    data = arviz.from_dict(posterior=draws) if old else arviz.from_dict({"posterior": draws})
    data["posterior"].attrs.update(
        posterior.checks,
        inference_library="torchbvm",
        method=posterior.method,
        converged=int(posterior.converged),  # netCDF has no booleans
        resampled=int(not posterior.chains),
        coordinates="natural" if natural else problem.coordinates.name,
    )
    return data


def _draws(posterior: Posterior, seed: int) -> Tensor:
    """(chains, draws, p)"""
    points = posterior.points
    if posterior.chains:
        return points.points.unflatten(0, (posterior.chains, -1))
    # ArviZ takes shuffled draws as independent. Half leaves room for the noise of resampling, and of its estimate.
    count = posterior.ess.nan_to_num(0.0).min() / 2
    if points.random:  # Sobol points give a mean more precisely than their weights suggest, but not the tails
        count = count.minimum(kish_size(points.log_weights[0]))
    return posterior.sample(int(count.clamp(1, _MOST_DRAWS)), seed)[None]
