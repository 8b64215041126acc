"""Vecchia's approximation to the likelihood of a user's model, for data too many to factorise."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.model.pairs import Pairs, Replay
from torchbvm.numerics import neighbors
from torchbvm.numerics.blocks import Layout, Piece, entries_of
from torchbvm.numerics.conditionals import Conditionals
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.maximiser import Region, maximise

if TYPE_CHECKING:
    from torchbvm.model.problem import Problem

SAMPLE = 1024  # blocks that steer the search
_LATENT_JITTER = 1e-11  # as a share of the variance
_PIECE_ENTRIES = {"cpu": 2**20, "cuda": 2**26}


@dataclass(frozen=True)
class Vecchia:
    """A likelihood in which each observation depends on only its nearest earlier ones.

    Args:
        neighbors: how many. Time grows as n times their square or cube, and n - 1 of them is exact.
        seed: of the order in which the observations are taken.
    """

    neighbors: int = 30
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("neighbors", self.neighbors, 1)
        require_count("seed", self.seed, 0)


class Approximation:
    """The observations in their order, and the blocks that they form. ``exact`` is the problem of a few rows.

    Attributes:
        x, targets, noise: (n, d), (n,) and the fixed variances (n,), in that order.
    """

    def __init__(self, choice: Vecchia, model: Any, exact: "Problem") -> None:
        (x,), targets, noise = exact.live.data
        observed = (~targets.isnan()).nonzero()[:, 0]
        self.choice, self.exact, self.neighbors = choice, exact, min(choice.neighbors, len(observed) - 1)
        # An index for each entry of a block, and for about a third of its pairs, each column's squared difference.
        each = (self.neighbors + 1) ** 2 * (5 / 8 + x.shape[1] / 2 * min(1, x.shape[1] / 6))
        job = f"{len(observed):,} observations with {self.neighbors:,} neighbors"
        require_room(int(len(observed) * each), x.device, job)
        self.pairs = Pairs(model, exact.options.fixed, exact.live, exact.scales.near_typical(2))
        noise = torch.zeros_like(targets) if noise is None else noise
        self.x, self.targets, self.noise = (part[observed].double() for part in (x, targets, noise))
        self._arrange_by_lengthscales()

    def likelihood(self) -> Conditionals:
        return self._of(tuple(self.pieces(self._blocks)), self.sample(SAMPLE))

    def _of(self, pieces: tuple[Piece, ...], sample: tuple[Piece, ...] | None = None) -> Conditionals:
        return Conditionals(refuse_dense, self.targets.view(1, 1, -1, 1), 1, pieces=pieces, sample=sample)

    def _arrange_by_lengthscales(self) -> None:
        """Where their ratios matter they are estimated: from the few rows, then from the blocks that those suggest.

        Nothing depends on the values that the model happens to hold, so that it always has the same likelihood.
        """
        scales, share = self.exact.scales, (self.neighbors / len(self.x)) ** (1 / self.x.shape[1])
        units = functools.partial(self.pairs.units, x=self.x, share=share)
        starts = scales.starts(8)
        guesses = torch.stack([units(start) for start in starts])
        guesses = guesses / guesses.amin(1, keepdim=True)
        if guesses.allclose(guesses[0].expand_as(guesses)) or self.neighbors == len(self.x) - 1:
            self._arrange(guesses[0])
            return
        rough = _climbed(self.exact, self.exact.natural_likelihood, torch.stack([scales.typical, starts.amin(0)]))
        self._arrange(units(rough))
        if self.exact.observations < len(self.x):
            sample = self.sample(2 * SAMPLE) or tuple(self.pieces(self._blocks))
            self._arrange(units(_climbed(self.exact, self._of(sample), rough[None])))

    def _arrange(self, units: Tensor) -> None:
        self._units, generator = units, np.random.default_rng(self.choice.seed)
        places = neighbors.untied(self.scaled(self.x), generator)
        order = neighbors.spread_first(places, generator)
        self._places, rows = places[order], torch.from_numpy(order).to(self.x.device)
        self.x, self.targets, self.noise = self.x[rows], self.targets[rows], self.noise[rows]
        self._blocks = self.blocks(self.neighbors)

    def scaled(self, x: Tensor) -> np.ndarray:
        """Inputs (m, d) as the search for neighbours sees them."""
        return (x.detach() / self._units).cpu().numpy()

    def blocks(self, count: int) -> np.ndarray:
        """(n, count + 1): each observation after its neighbours. Those that are near each other come together."""
        return grouped(neighbors.predecessors(self._places, count), self._places, 0)

    def sample(self, count: int) -> tuple[Piece, ...] | None:
        """About this many blocks, weighted to stand for them all; None if that would save little.

        The first observations are far apart, and they alone tell a long lengthscale from a large variance. So every
        scale gets its share, and the first blocks are all kept.
        """
        size = len(self.x)
        if 2 * count > size:
            return None
        by_scale = 1 / np.arange(1 + count / 8, 1 + count / 8 + size)
        chances = np.minimum(1, count * (0.75 * by_scale / by_scale.sum() + 0.25 / size))
        chances[: count // 8] = 1
        kept = np.diff(np.floor(chances.cumsum() + 0.5), prepend=0) > 0
        blocks = self._blocks[kept[self._blocks[:, -1]]]
        return tuple(self.pieces(blocks, 1 / chances[blocks[:, -1]]))

    def pieces(
        self, blocks: np.ndarray, weights: np.ndarray | None = None, new: Tensor | None = None
    ) -> Iterator[Piece]:
        """For blocks of indices (b, s). Those from n on are of ``new`` inputs (m, d), where the function is latent."""
        x = self.x if new is None else torch.cat([self.x, new])
        count = max(1, _PIECE_ENTRIES.get(x.device.type, 2**20) // blocks.shape[1] ** 2)
        shares = torch.from_numpy(np.ones(len(blocks)) if weights is None else weights).to(x)
        parts = torch.from_numpy(blocks).to(x.device).tensor_split(math.ceil(len(blocks) / count))
        for part, share in zip(parts, shares.tensor_split(len(parts)), strict=True):
            layout, pairs = Layout.of(part)
            observed = layout.points < len(self.x)
            fixed = self.noise[layout.points.where(observed, 0)]
            replays = self.pairs.points(x[layout.points]), self.pairs.covariances(x[pairs])
            yield Piece(layout, functools.partial(_moments, *replays, fixed, observed), share)


def grouped(earlier: np.ndarray, places: np.ndarray, first: int) -> np.ndarray:
    """Blocks (b, s + 1) for the points from ``first`` on, which have these neighbours (b, s) and places (b, d)."""
    return np.column_stack([earlier, first + np.arange(len(earlier))])[neighbors.by_place(places)]


def _moments(points: Replay, covariances: Replay, fixed: Tensor, observed: Tensor, natural: Tensor) -> Moments:
    mean, variances, learned = points(natural)
    # A latent value would otherwise be singular given another at the same place.
    noise = torch.where(observed, learned + fixed, _LATENT_JITTER * variances)
    return Moments(mean, entries_of(covariances(natural)[0], variances + noise))


def _climbed(problem: "Problem", likelihood: Likelihood, starts: Tensor) -> Tensor:
    """Roughly the best of the maxima above these natural values (K, p)."""
    space, step = problem.scales.search_space, problem.scales.step
    lower, upper = space.from_natural(problem.priors.search_box)
    slope = likelihood.composed(space.to_natural).slope
    starts = space.from_natural(starts)[None]
    found = maximise(lambda x, data: slope(x, 1e-6 * step, data), starts, Region(lower, upper, step), 0.1, max_steps=30)
    return space.to_natural(found.x[0, found.value[0].argmax()])


def refuse_dense(*_: Any) -> NoReturn:
    raise ArgumentError(
        "This needs the covariance of all the observations, which the Vecchia likelihood never forms. Ask it of a "
        'model with a few thousand of the rows, and likelihood="ml".'
    )
