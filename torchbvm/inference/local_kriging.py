"""Predictions under the Vecchia likelihood: each new point is conditioned on the observations nearest to it."""

import functools

import numpy as np
import torch
from torch import Tensor

from torchbvm.inference.kriging import Predictor
from torchbvm.model.problem import Problem
from torchbvm.model.process import Inputs, Prior
from torchbvm.model.vecchia import grouped
from torchbvm.numerics import neighbors
from torchbvm.numerics.blocks import Conditional, Piece
from torchbvm.numerics.conditionals import drawn_in_turn
from torchbvm.numerics.recomputed import recomputed

_KEPT_FOR_AUTOGRAD = 2**23  # entries of blocks; beyond this, the backward pass computes them again


class LocalKriging(Predictor):
    """It takes twice the likelihood's neighbours, since a prediction is made once."""

    def __init__(self, problem: Problem, naturals: Tensor) -> None:
        super().__init__(problem, naturals)
        assert problem.approximation
        self._data = problem.approximation
        self._count = 2 * self._data.neighbors

    def marginals(self, inputs: Inputs, noisy: bool) -> Prior:
        data, (x,) = self._data, inputs
        nearest = neighbors.nearest(data.scaled(data.x), data.scaled(x), min(self._count, len(data.x)))
        rows = max(1, _KEPT_FOR_AUTOGRAD // (len(self.naturals) * nearest.shape[1] ** 2))
        if x.requires_grad and len(x) > rows:
            parts = (slice(start, start + rows) for start in range(0, len(x), rows))
            found = torch.cat(
                [recomputed(functools.partial(self._given, nearest[part]), x[part]) for part in parts], -1
            )
        else:
            found = self._given(nearest, x)
        return Prior(found[0], found[1] + self._learned_noise(x, self.naturals) if noisy else found[1])

    @torch.no_grad()
    def draws(self, index: int, inputs: Inputs, noise: Tensor | None, normal: Tensor) -> Tensor:
        """The new points are drawn in turn, each given the nearest among the data and those drawn before it."""
        data, (x,), generator = self._data, inputs, np.random.default_rng(0)
        order = neighbors.spread_first(neighbors.untied(data.scaled(x), generator), generator)
        x, restored = x[torch.from_numpy(order).to(x.device)], torch.from_numpy(order.argsort()).to(x.device)
        places, known = neighbors.untied(data.scaled(torch.cat([data.x, x])), generator), len(data.x)
        blocks = grouped(
            neighbors.predecessors(places, min(self._count, len(places) - 1), known), places[known:], known
        )
        draws = drawn_in_turn(data.pieces(blocks, new=x), self.naturals[index], data.targets, normal[0])[restored]
        if noise is None:
            return draws
        return draws + (noise + self._learned_noise(inputs[0], self.naturals[[index]])[0]).sqrt()[:, None] * normal[1]

    def _given(self, nearest: np.ndarray, x: Tensor) -> Tensor:
        """(2, K, m): the latent means and variances at x (m, d), given these observations (m, s) for each."""
        data = self._data
        blocks, targets = grouped(nearest, data.scaled(x), len(data.x)), torch.cat([data.targets, x.new_zeros(len(x))])

        def at(piece: Piece, natural: Tensor) -> Tensor:
            # With a target of 0, the error of each block's last value is minus its mean.
            conditional = Conditional(piece, piece.moments(natural), targets, overwrite=not x.requires_grad)
            found = torch.stack([-conditional.z * conditional.deviation, conditional.deviation.square()])
            return found.masked_fill(conditional.log_density.isinf(), torch.nan)

        each = [
            torch.stack([at(piece, natural) for natural in self.naturals], 1) for piece in data.pieces(blocks, new=x)
        ]
        return torch.cat(each, -1)[..., torch.from_numpy(blocks[:, -1].argsort()).to(x.device)]

    def _learned_noise(self, x: Tensor, naturals: Tensor) -> Tensor:
        """(K, m)"""
        replay = self._data.pairs.points(x)
        return torch.stack([replay(natural)[2] for natural in naturals])
