"""Take maxima onto any edge that they are creeping towards."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.search import Search
from torchbvm.numerics.maximiser import Maxima

# In log likelihood.
_TIE = 1e-7
_NO_EFFECT = 1e-3


class Summits(NamedTuple):
    """The maximum for each of D data sets. `MLE` describes most of the fields."""

    natural: Tensor  # (D, p)
    log_likelihood: Tensor  # (D,)
    converged: Tensor  # (D,)
    at_boundary: Tensor  # (D, p)
    diverging: Tensor  # (D, p)
    inert: Tensor  # (D, p) booleans: as good at both of its edges as at the maximum
    edge_drops: Tensor  # (D, 2, p): the fall in log likelihood if one parameter goes to an edge


def summits(search: Search, reached: Maxima, tolerance: float) -> Summits:
    """From one maximum for each of the search's data sets, already climbed to this ``tolerance``."""
    rows = search.likelihood.data_sets
    found, better, starts = _examined(search, reached, rows)
    for _ in range(starts.shape[-1]):
        rows, starts = rows[better], starts[better]
        if not len(rows):
            break
        again, better, starts = _examined(search, search.select(rows).maximise(starts[:, None], tolerance), rows)
        for field, update in zip(found, again, strict=True):
            field[rows] = update
    return found


def _examined(search: Search, reached: Maxima, data: Tensor) -> tuple[Summits, Tensor, Tensor]:
    """The maxima, whether moving one parameter to an edge is as good (D,), and the best such point (D, p)."""
    priors, edges = search.problem.priors, torch.stack([search.region.lower, search.region.upper])
    best = Maxima(*(field[:, 0] for field in reached))
    x, moved = best.x[:, None], torch.ones_like(edges[0]).diag().bool()
    probes = torch.where(moved, edges[:, None], x[:, None])
    drops = best.value[:, None, None] - search.likelihood.value(probes, data)
    # A parameter that is as good at both of its edges has no effect, which is not the same as a boundary maximum.
    inert, on_edge = (drops.abs() < _NO_EFFECT).all(1), edges == x
    better = (drops < _TIE) & ~inert[:, None] & ~on_edge
    choice = drops.where(better, torch.inf).flatten(1).argmin(1)

    natural = torch.where(on_edge[:, 0], priors.search_box[0], search.space.to_natural(best.x))
    natural = torch.where(on_edge[:, 1], priors.search_box[1], natural)
    diverging = (on_edge & priors.invented & priors.constraints.isinf()).any(1) & ~inert
    found = Summits(natural, best.value, best.converged, on_edge.any(1) & ~inert, diverging, inert, drops)
    return found, better.any((1, 2)), probes.flatten(1, 2).take_along_dim(choice[:, None, None], 1)[:, 0]
