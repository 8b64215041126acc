"""Take rough maxima to full precision, and onto any edge that they are creeping towards."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.search import Search

# In log likelihood.
_TIE = 1e-7
_NO_EFFECT = 1e-3


class Summits(NamedTuple):
    """B maxima. `MLE` describes the fields."""

    natural: Tensor  # (B, p)
    log_likelihood: Tensor  # (B,)
    converged: Tensor  # (B,)
    at_boundary: Tensor  # (B, p)
    diverging: Tensor  # (B, p)
    inert: Tensor  # (B, p)
    edge_drops: Tensor  # (B, 2, p)


def summits(search: Search, starts: Tensor, tolerance: float) -> Summits:
    """From one start (B, p) for each of the search's data sets."""
    rows = torch.arange(len(starts), device=starts.device)
    found, better, starts = _attempt(search, starts, rows, tolerance)
    for _ in range(starts.shape[-1]):
        rows, starts = rows[better], starts[better]
        if not len(rows):
            break
        again, better, starts = _attempt(search, starts, rows, tolerance)
        for field, update in zip(found, again, strict=True):
            field[rows] = update
    return found


def _attempt(search: Search, starts: Tensor, data: Tensor, tolerance: float) -> tuple[Summits, Tensor, Tensor]:
    """The maxima, whether moving one parameter to an edge is as good (B,), and the best such point (B, p)."""
    priors, edges = search.problem.priors, torch.stack([search.region.lower, search.region.upper])
    best = search.maximise(starts, data, tolerance)
    x, moved = best.x[:, None], torch.ones_like(edges[0]).diag().bool()
    probes = torch.where(moved, edges[:, None], x[:, None]).flatten(1, 2)
    values = search.likelihood.value(probes.flatten(0, 1), data.repeat_interleave(edges.numel()))
    drops = best.value[:, None, None] - values.view(-1, *edges.shape)
    # A parameter that is as good at both of its edges has no effect, which is not the same as a boundary maximum.
    inert, on_edge = (drops.abs() < _NO_EFFECT).all(1), edges == x
    better = (drops < _TIE) & ~inert[:, None] & ~on_edge
    choice = drops.where(better, torch.inf).flatten(1).argmin(1)

    natural = torch.where(on_edge[:, 0], priors.search_box[0], search.space.to_natural(best.x))
    natural = torch.where(on_edge[:, 1], priors.search_box[1], natural)
    diverging = (on_edge & priors.invented & priors.constraints.isinf()).any(1) & ~inert
    found = Summits(natural, best.value, best.converged, on_edge.any(1) & ~inert, diverging, inert, drops)
    return found, better.any((1, 2)), probes.take_along_dim(choice[:, None, None], 1)[:, 0]
