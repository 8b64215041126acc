"""A few equally weighted points that stand for many."""

import torch
from torch import Tensor

CANDIDATES = 1024
_SWEEPS = 4
_SPREAD = 0.3  # without it the points huddle, and predictions are 3% too narrow


def representatives(draws: Tensor, count: int) -> Tensor:
    """The indices (count,) of those equally weighted draws (N, p) that together lie closest to them all.

    Closeness is the energy distance, plus the error in the covariance.
    """
    centred = draws - draws.mean(0)
    spreads, directions = torch.linalg.eigh(torch.atleast_2d(centred.T.corrcoef()).nan_to_num(0.0))
    z = (centred / centred.std(0)).nan_to_num(0.0) @ directions / spreads.clamp_min(1e-9).sqrt()
    gram = _SPREAD * (z @ z.T).square_() / z.shape[1] ** 1.5 - torch.cdist(z, z)
    goal, own = gram.mean(0), 0.5 * gram.diagonal()

    # One at a time; then each in turn gives its place to whichever draw suits the others best.
    chosen: list[Tensor] = []
    total = torch.zeros_like(goal)
    for step in range(_SWEEPS * count):
        if step >= count:
            total = total - gram.index_select(0, chosen.pop(0))[0]
        chosen.append((total + own - (len(chosen) + 1) * goal).argmin(0, keepdim=True))
        total = total + gram.index_select(0, chosen[-1])[0]
    return torch.cat(chosen)
