"""Point sets (n, d) for a measure, which need no kernel."""

import numpy as np
import scipy
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.isolation import new_generator
from torchbvm.quadrature.measures import Measure, Uniform, require_measure

_MOST_POINTS = 2**24
_BITS = 52


def monte_carlo(measure: Measure, n: int, seed: int = 0) -> Tensor:
    """Independent draws."""
    _require_points(n, require_measure(measure).dimension)
    unit = torch.rand(n, measure.dimension, generator=new_generator(seed), dtype=torch.float64, device="cpu")
    return measure.from_unit(unit.to(measure.mean))


def sobol(measure: Measure, n: int, seed: int | None = 0) -> Tensor:
    """Sobol points, scrambled unless the seed is None. They are balanced if n is a power of two."""
    return digital_net(measure, n, 1, seed)


def digital_net(measure: Measure, n: int, order: int = 2, seed: int | None = None) -> Tensor:
    """Sobol points with the digits of ``order`` columns interlaced, for functions with that many derivatives."""
    require_count("order", order, 1, 8)
    _require_points(n, order * require_measure(measure).dimension)
    if seed is not None:
        require_count("seed", seed, 0)
    elif not isinstance(measure, Uniform):
        raise ArgumentError("Unscrambled points start at a corner, which only a box has. Give a seed.")
    depth = _BITS // order
    engine = scipy.stats.qmc.Sobol(order * measure.dimension, scramble=seed is not None, bits=max(depth, 30), rng=seed)
    digits = (engine.random_base2((n - 1).bit_length())[:n] * 2**depth).astype(np.int64).reshape(n, -1, order)
    if order == 1:
        unit = digits[..., 0] / 2**depth
    else:
        values = 0.5 ** np.arange(1, depth * order + 1).reshape(depth, order)  # of each column's digit in each place
        unit = sum((digits >> (depth - 1 - place) & 1) @ values[place] for place in range(depth))
    return measure.from_unit(torch.from_numpy(unit).to(measure.mean))


def _require_points(n: int, columns: int) -> None:
    require_count("n", n, 1, _MOST_POINTS)
    require_room(6 * n * columns, torch.device("cpu"), f"{n:,} points")
