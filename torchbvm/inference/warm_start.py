"""An earlier posterior as a sampler's first guess. The search for peaks still runs, so nothing rests on the guess."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.target import PosteriorTarget
from torchbvm.numerics.stacks import pick
from torchbvm.numerics.weighted import WeightedPoints, kish_size
from torchbvm.samplers.contract import Sketch
from torchbvm.samplers.pool import FLATTENING, broad_share, poorness_of
from torchbvm.samplers.proposal import Proposal

_REFITS = 2  # each may add three components
_HARD = 0.05  # an efficiency


class Start(NamedTuple):
    natural: Tensor  # (N, p)
    points: WeightedPoints  # the same, with their weights
    chained: bool  # whether it took chains, whose equal weights say nothing of how hard the posterior is


def warm_sketch(target: PosteriorTarget, start: Start) -> Sketch:
    points, earlier = target.guessed(start.natural)[None], start.points
    proposal, log_weights = Proposal.laplace(target.landmarks), earlier.log_weights[:1]
    flattened = (log_weights + (FLATTENING - 1) * earlier.log_density).nan_to_num(-torch.inf, neginf=-torch.inf)
    # The largest are clipped, or a few far points would make the fit.
    weights = flattened.clamp_max(flattened.topk(1 + points.shape[1] // 100).values[:, -1:]).softmax(1)
    for _ in range(_REFITS):
        neglect = weights.log() + FLATTENING * earlier.log_density - proposal.log_density(points)
        proposal = proposal.refitted(points, weights, pick(points, neglect.topk(3).indices))
    efficiency = (kish_size(log_weights) / points.shape[1]).clamp_max(_HARD if start.chained else 1.0)
    if (poorness := poorness_of(efficiency)).any():
        proposal = proposal.broadened(points, weights, broad_share(poorness))
    proposal = proposal.rebalanced(points, log_weights + earlier.log_density)
    return Sketch(proposal, points, weights, efficiency)
