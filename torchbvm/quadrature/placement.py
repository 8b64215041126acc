"""Nodes (n, d) that are chosen, for a kernel or beside those that there are."""

from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.isolation import autograd_available
from torchbvm.quadrature.designs import sobol
from torchbvm.quadrature.embedding import embedded
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.measures import Measure, Uniform, require_measure
from torchbvm.quadrature.points import as_nodes, informative, require_few
from torchbvm.quadrature.rules import Rule

_OUTSKIRTS = 256
_RESOLVED = 1e-9  # a share of its variance, below which a candidate is as good as evaluated


@autograd_available()
def greedy_nodes(kernel: Any, measure: Measure, n: int, existing: Any = None, seed: int = 0) -> Tensor:
    """n further nodes, each the candidate that most lowers the integral's variance under a GPyTorch kernel."""
    require_count("n", n, 1)
    require_measure(measure)
    nodes = measure.mean[None][:0] if existing is None else as_nodes(existing, measure.dimension)
    require_few(n + len(nodes), nodes.device)
    pool = candidates(measure.to(nodes.device), nodes, n, seed)
    return pool[greedy_rows(PrivateKernel(kernel, pool), measure, nodes, pool, n)]


def candidates(measure: Measure, nodes: Tensor, count: int, seed: int) -> Tensor:
    """Distinct points of the measure that are none of the nodes, to choose ``count`` from."""
    even = sobol(measure, max(1024, 2 * (count + len(nodes))), seed)
    pool = torch.cat([nodes, even, measure.outskirts(_OUTSKIRTS)])
    rows = informative(pool)
    return pool[rows[rows >= len(nodes)]]


def farthest_rows(measure: Measure, nodes: Tensor, pool: Tensor, count: int) -> Tensor:
    """Up to ``count`` rows of the ``pool``, each as far as can be from the nodes and from those before it."""
    nodes, pool, chosen = nodes @ measure.whitening(), pool @ measure.whitening(), []
    distances = torch.cdist(pool, nodes).amin(1)
    for _ in range(min(count, len(pool))):
        chosen.append(distances.argmax())
        distances = distances.minimum((pool - pool[chosen[-1]]).norm(dim=1)).index_fill(0, chosen[-1], -1.0)
    return torch.stack(chosen)


def greedy_rows(
    kernel: PrivateKernel,
    measure: Measure,
    nodes: Tensor,
    pool: Tensor,
    count: int,
    unknown_mean: bool = False,
    emphasis: Tensor | float = 1.0,
) -> Tensor:
    """Up to ``count`` different rows of the ``pool``, by a Cholesky factorisation that chooses its own pivots.

    ``emphasis`` multiplies what each is expected to gain.
    """
    points = torch.cat([nodes, pool])
    variances = kernel.diagonal(points)
    constant, floor = 100 * unknown_mean * variances.mean(), _RESOLVED * variances
    variances, gains = variances + constant, embedded(kernel, measure, points).means + constant
    free = torch.ones_like(variances, dtype=torch.bool)
    factor, chosen = points.new_zeros(len(nodes) + count, len(points)), []
    known = kernel(nodes, points) + constant
    emphasis = torch.nn.functional.pad(emphasis * torch.ones_like(pool[:, 0]), (len(nodes), 0))
    for step in range(len(nodes) + min(count, len(pool))):
        if step < len(nodes):
            row, column = step, known[step]
        else:
            # Once the kernel sees nothing left to learn, the pool's own order spreads the points.
            row = int((emphasis * gains.square() / variances).where(variances > floor, 0.0).where(free, -1.0).argmax())
            column = kernel(points[row, None], points)[0] + constant
            chosen.append(row - len(nodes))
        free[row] = False
        scale = variances[row].rsqrt().where(variances[row] > floor[row], 0.0)
        factor[step] = (column - factor[:step, row] @ factor[:step]) * scale
        variances, gains = variances - factor[step].square(), gains - factor[step] * gains[row] * scale
    return pool.new_tensor(chosen, dtype=torch.long)


@autograd_available()
def optimal_nodes(kernel: Any, measure: Measure, n: int, seed: int = 0) -> Tensor:
    """n nodes moved together to a minimum of the integral's variance, from greedy ones and from Sobol's."""
    require_count("n", n, 1, 512)
    starts = greedy_nodes(kernel, measure, n, seed=seed), sobol(measure, n, seed)
    private = PrivateKernel(kernel, starts[0])
    if not has_closed_form(form_of(private.module, measure.dimension), measure):
        raise ArgumentError("Moving nodes needs kernel means in closed form, which these lack. Use greedy_nodes.")
    units = measure.covariance.diagonal().sqrt()

    def placed(z: Tensor) -> Tensor:
        return measure.mean + z.view(n, -1) * units

    def log_variance(flat: np.ndarray) -> tuple[float, np.ndarray]:
        z = units.new_tensor(flat).requires_grad_()
        nodes = placed(z)
        gram = private(nodes, nodes)
        given = Conditioning.of(gram + 1e-13 * gram.diagonal().max() * torch.ones_like(gram[0]).diag())
        value = Rule.of(given, embedded(private, measure, nodes), nodes[:, 0]).variance.log()
        return value.item(), torch.autograd.grad(value, z)[0].nan_to_num(0.0, 0.0, 0.0).cpu().numpy()

    bounds = [(-(3**0.5), 3**0.5)] * starts[0].numel() if isinstance(measure, Uniform) else None
    options = {"ftol": 1e-15, "gtol": 1e-9, "maxiter": 1000}
    fits = [
        scipy.optimize.minimize(
            log_variance,
            ((start - measure.mean) / units).flatten().cpu().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=options,
        )
        for start in starts
    ]
    nodes = placed(units.new_tensor(min(fits, key=lambda fit: fit.fun).x))
    return nodes[nodes[:, 0].argsort()]
