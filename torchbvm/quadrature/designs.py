"""Where to evaluate. Each design gives nodes (n, d) for a measure."""

from typing import Any

import numpy as np
import scipy.optimize
import scipy.stats
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.isolation import autograd_available, new_generator
from torchbvm.quadrature.embedding import embedded
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.measures import Measure, Uniform, require_measure
from torchbvm.quadrature.points import as_nodes, informative, require_few
from torchbvm.quadrature.rules import Rule

_MOST_POINTS = 2**24
_BITS = 52
_OUTSKIRTS = 256
_RESOLVED = 1e-9  # a share of its variance, below which a candidate is as good as evaluated


def monte_carlo(measure: Measure, n: int, seed: int = 0) -> Tensor:
    """Independent draws."""
    require_count("n", n, 1, _MOST_POINTS)
    unit = torch.rand(
        n, require_measure(measure).dimension, generator=new_generator(seed), dtype=torch.float64, device="cpu"
    )
    return measure.from_unit(unit.to(measure.mean))


def sobol(measure: Measure, n: int, seed: int | None = 0) -> Tensor:
    """Sobol points, scrambled unless the seed is None. They are balanced if n is a power of two."""
    return digital_net(measure, n, 1, seed)


def digital_net(measure: Measure, n: int, order: int = 2, seed: int | None = None) -> Tensor:
    """Sobol points with the digits of ``order`` columns interlaced, for functions with that many derivatives."""
    require_count("n", n, 1, _MOST_POINTS)
    require_count("order", order, 1, 8)
    if seed is not None:
        require_count("seed", seed, 0)
    elif not isinstance(measure, Uniform):
        raise ArgumentError("Unscrambled points start at a corner, which only a box has. Give a seed.")
    depth = _BITS // order
    engine = scipy.stats.qmc.Sobol(
        order * require_measure(measure).dimension,
        scramble=seed is not None,
        bits=depth if depth > 30 else 30,
        rng=seed,
    )
    digits = (engine.random_base2((n - 1).bit_length())[:n] * 2**depth).astype(np.int64).reshape(n, -1, order)
    unit = digits[..., 0] / 2**depth if order == 1 else np.zeros(digits.shape[:2])
    for place in range(depth * (order > 1)):
        unit += (digits >> (depth - 1 - place) & 1) @ 0.5 ** (place * order + 1 + np.arange(order))
    return measure.from_unit(torch.from_numpy(unit).to(measure.mean))


@autograd_available()
def greedy_nodes(kernel: Any, measure: Measure, n: int, existing: Any = None, seed: int = 0) -> Tensor:
    """n further nodes, each the candidate that most lowers the integral's variance under a GPyTorch kernel."""
    require_count("n", n, 1)
    nodes = (
        require_measure(measure).mean[None][:0]
        if existing is None
        else as_nodes(existing, require_measure(measure).dimension)
    )
    require_few(n + len(nodes))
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
    emphasis = torch.cat([gains[: len(nodes)], emphasis * torch.ones_like(pool[:, 0])])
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
