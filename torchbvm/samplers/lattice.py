"""A sparse lattice in u. A coarse one spans the whole domain; finer ones grow outwards from the nodes that matter."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.numerics import stacks
from torchbvm.numerics.sobol import fixed_points
from torchbvm.numerics.weighted import WeightedPoints, mean_and_covariance, mean_and_factor
from torchbvm.samplers.contract import Job, Sketch

_PRIOR_SCALES = 30.0  # how far the domain reaches
_LINEAR_RANGE = 2.5  # standard deviations beyond which the spacing grows in proportion
_FIRST_SPACING = 1.4
_BITS = 20  # for each axis of a node's key


class _Placement(NamedTuple):
    """Where each data set's lattice lies in u."""

    centre: Tensor  # (D, 1, p)
    axes: Tensor  # (D, p, p)
    prior_centre: Tensor  # (D, 1, p)
    reach: Tensor  # (D, 1, p), of the domain from the prior's centre
    landmarks: Tensor  # (D, K, p)


class _Nodes(NamedTuple):
    theta: Tensor  # (D, N, p)
    log_density: Tensor  # (D, N)
    log_heights: Tensor  # (D, N), of the integrand in the lattice's own coordinates


class Lattice:
    """The nodes evaluated so far: integer positions, packed into sorted keys, which D data sets share.

    Nodes more than ``-cutoff`` below the highest in log height do not have their neighbours evaluated.
    """

    def __init__(self, job: Job, cutoff: float, max_nodes: int, report: Callable[[int], object]) -> None:
        self._target, self._cutoff, self._max_nodes, self._report = job.target, cutoff, max_nodes, report
        self.data, self._sketch, self._spacing = job.data, job.sketch, _FIRST_SPACING
        self._placement = placement = _placement(job)
        dimension, device = job.target.dimension, job.data.device
        # Turned off the axes, so that no two nodes share a coordinate and the marginals come out smooth.
        self._turn = torch.linalg.qr(fixed_points(dimension + 3, dimension, device)[3:] - 0.5).Q
        self._shifts = _BITS * torch.arange(dimension, device=device)
        self._neighbours = self._cube(1)
        self._tilts = torch.nn.functional.normalize(self._neighbours.double()) * math.sqrt(dimension + 3)

        self.keys, none = torch.empty(0, dtype=torch.long, device=device), placement.centre[:, :0]
        self._nodes = _Nodes(none, none[..., 0], none[..., 0])
        farthest = (torch.linalg.inv(placement.axes).abs() @ placement.reach.mT).max()
        half_width = math.sqrt(dimension) * _LINEAR_RANGE * math.asinh(farthest / _LINEAR_RANGE)
        self._add(self._cube(math.ceil(half_width / self._spacing)))

    def select(self, rows: Tensor) -> "Lattice":
        part = copy.copy(self)
        own = (self.data, self._sketch, self._placement, self._nodes)
        part.data, part._sketch, part._placement, part._nodes = stacks.select(own, rows)
        return part

    def sketch(self) -> Sketch | None:
        """The one that it was given."""
        return self._sketch

    def grow(self) -> bool:
        """Adds the neighbours of every landmark and of every node that matters. Returns whether that was affordable."""
        offsets = self._placement.landmarks - self._placement.centre
        stretched = (torch.linalg.solve(self._placement.axes, offsets.mT).mT / _LINEAR_RANGE).asinh()
        seeds = (stretched.flatten(0, 1) @ self._turn.T * (_LINEAR_RANGE / self._spacing)).round().long()
        self._add((seeds[:, None] + self._neighbours).flatten(0, 1))
        matters = self._relevance()
        rows = matters(slice(None)).any(0).nonzero()[:, 0]
        while len(rows):
            if len(self.keys) > self._max_nodes:
                return False
            rows = self._add((self._positions(rows)[:, None] + self._neighbours).flatten(0, 1))
            rows = rows[matters(rows).any(0)]
        return True

    def can_halve(self) -> Tensor:
        """(D,) booleans: whether the finer lattice is affordable."""
        expected = len(self.keys) + self._relevance()(slice(None)).sum(1) * 2**self._target.dimension
        return (expected <= self._max_nodes) & (self._positions(slice(None)).abs().max() < 2 ** (_BITS - 3))

    def halved(self) -> "Lattice":
        finer = copy.copy(self)
        finer.keys, finer._spacing = self._pack(2 * self._positions(slice(None))), self._spacing / 2
        return finer

    def weighted_points(self) -> WeightedPoints:
        """The lattice's rule, then that of each sublattice of twice the spacing."""
        dimension, nodes = self._target.dimension, self._nodes
        parity = ((self._positions(slice(None)) & 1) << self._shifts // _BITS).sum(-1)
        members = parity == torch.arange(2**dimension, device=parity.device)[:, None, None]
        log_weights = nodes.log_heights + dimension * math.log(self._spacing)
        coarse = (log_weights + dimension * math.log(2)).where(members, -math.inf)
        return WeightedPoints(nodes.theta, nodes.log_density, torch.cat([log_weights[None], coarse]), random=False)

    def truncation_error(self, points: WeightedPoints) -> Tensor:
        """(D,): the share of any variance that comes from the domain's outskirts; large if a moment is infinite."""
        outskirts = ~self._within(self._place(self._positions(slice(None)))[0], 0.8)
        squares = points.weights[0, ..., None] * (points.points - points.means[0, :, None]).square()
        return ((squares * outskirts[..., None]).sum(1) / squares.sum(1)).amax(1)

    def _relevance(self) -> Callable[[Tensor | slice], Tensor]:
        """A node matters if it holds mass, as it is or under an exponential tilt, which can lift remote regions."""
        mean, covariance = mean_and_covariance(self._nodes.theta, self._nodes.log_heights.softmax(1))
        # The ridge keeps a coarse lattice, whose mass may sit on one node, from tilting without bound.
        centre, axes = self._placement[:2]
        near = self._target.evaluate(torch.cat([centre, centre + 0.05 * self._spacing * axes.mT], 1), self.data).theta
        resolution = near[:, 1:] - near[:, :1]
        factor = torch.linalg.cholesky_ex(covariance + resolution.mT @ resolution)[0]
        tilts = torch.linalg.solve_triangular(factor.mT, self._tilts.T, upper=True).nan_to_num(0.0, 0.0, 0.0)

        def tilted(rows: Tensor | slice) -> Tensor:
            return self._nodes.log_heights[:, rows, None] + (self._nodes.theta[:, rows] - mean[:, None]) @ tilts

        # Tilted moments are wanted less precisely than plain ones.
        floors = tilted(slice(None)).amax(1, keepdim=True) + self._cutoff + 7 * self._tilts.any(-1)
        return lambda rows: (tilted(rows) > floors).any(-1)

    def _add(self, positions: Tensor) -> Tensor:
        """Evaluates those of the positions (M, p) that are new and in a domain, and returns their rows."""
        keys = self._pack(positions).unique()
        keys = keys[~torch.isin(keys, self.keys, assume_unique=True)]
        u, log_volume = self._place(self._unpack(keys))
        inside = self._within(u, 1.0)
        kept = inside.any(0).nonzero()[:, 0]
        keys, u, log_volume, inside = keys[kept], u[:, kept], log_volume[:, kept], inside[:, kept]
        if not len(keys):
            return keys
        log_target, theta, log_slope = self._target.evaluate(
            u.where(inside[..., None], self._placement.centre), self.data
        )
        self._report(len(keys))
        usable = inside & log_target.isfinite() & theta.square().isfinite().all(-1) & log_slope.isfinite()
        densities = (part.where(usable, -math.inf) for part in (log_target - log_slope, log_target + log_volume))
        nodes = stacks.joined(self._nodes, _Nodes(theta.where(usable[..., None], 0.0), *densities))
        self.keys, order = torch.cat([self.keys, keys]).sort()
        self._nodes = stacks.mapped(lambda tensor: tensor[:, order], nodes)
        return torch.searchsorted(self.keys, keys)

    def _place(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """u (D, M, p), and the log volume in u of a unit cell there (D, M)."""
        stretched, axes = positions.double() @ self._turn * (self._spacing / _LINEAR_RANGE), self._placement.axes
        u = self._placement.centre + _LINEAR_RANGE * stretched.sinh() @ axes.mT
        return u, stretched.cosh().log().sum(-1) + axes.diagonal(0, -2, -1).log().sum(-1, keepdim=True)

    def _within(self, u: Tensor, fraction: float) -> Tensor:
        """(D, M): whether each point lies in this fraction of the domain."""
        return ((u - self._placement.prior_centre).abs() <= fraction * self._placement.reach).all(-1)

    def _cube(self, half_width: int) -> Tensor:
        side = torch.arange(-half_width, half_width + 1, device=self._shifts.device)
        return torch.cartesian_prod(*[side] * len(self._shifts)).reshape(-1, len(self._shifts))

    def _positions(self, rows: Tensor | slice) -> Tensor:
        return self._unpack(self.keys[rows])

    def _pack(self, positions: Tensor) -> Tensor:
        return ((positions + 2 ** (_BITS - 1)) << self._shifts).sum(-1)

    def _unpack(self, keys: Tensor) -> Tensor:
        return ((keys[:, None] >> self._shifts) & (2**_BITS - 1)) - 2 ** (_BITS - 1)


def _placement(job: Job) -> _Placement:
    known = stacks.select(job.target.landmarks, job.data)
    centre, factor = known.peaks.centres[:, 0], known.peaks.factors[:, 0]
    patches, prior_centre = stacks.joined(known.peaks, known.outskirts), known.prior_centre[:, None]
    landmarks = patches.centres.where(patches.present[..., None], centre[:, None])
    farthest_peak = (landmarks[:, : known.peaks.centres.shape[1]] - prior_centre).abs().amax(1, keepdim=True)
    if job.sketch is not None:
        centre, factor = mean_and_factor(job.sketch.points, job.sketch.weights)
    # Without weak shears, because arms and walls run along the parameters' own axes.
    axes = factor.where(factor.abs() > 0.7 * factor.diagonal(0, -2, -1)[..., None], 0.0)
    reach = _PRIOR_SCALES * known.prior_scale[:, None] + farthest_peak
    return _Placement(centre[:, None], axes, prior_centre, reach, landmarks)
