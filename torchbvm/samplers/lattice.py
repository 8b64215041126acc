"""A sparse lattice in u. A coarse one spans the whole domain; finer ones grow outwards from the nodes that matter."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchbvm.numerics.isolation import fixed_points
from torchbvm.numerics.weighted import WeightedPoints, mean_and_factor
from torchbvm.samplers.contract import Sketch, Target

_PRIOR_SCALES = 30.0  # how far the domain reaches
_LINEAR_RANGE = 2.5  # standard deviations beyond which the spacing grows in proportion
_FIRST_SPACING = 1.4
_BITS = 20  # for each axis of a node's key


class Lattice:
    """The nodes evaluated so far: integer positions, packed into sorted keys.

    Nodes more than ``-cutoff`` below the highest in log height do not have their neighbours evaluated.
    """

    def __init__(
        self, target: Target, sketch: Sketch | None, cutoff: float, max_nodes: int, report: Callable[[int], object]
    ) -> None:
        self._target, self._cutoff, self._max_nodes, self._report = target, cutoff, max_nodes, report
        landmarks, dimension, device = target.landmarks, target.dimension, target.device
        self._centre, factor, self._spacing = landmarks.peaks.centres[0], landmarks.peaks.factors[0], _FIRST_SPACING
        if sketch is not None:
            self._centre, factor = mean_and_factor(sketch.points, sketch.weights)
        self._axes = _frame(factor)
        # Turned off the axes, so that no two nodes share a coordinate and the marginals come out smooth.
        self._turn = torch.linalg.qr(fixed_points(dimension + 3, dimension, device)[3:] - 0.5).Q
        self._shifts = _BITS * torch.arange(dimension, device=device)
        self._reach = _PRIOR_SCALES * landmarks.prior_scale + (
            landmarks.peaks.centres - landmarks.prior_centre
        ).abs().amax(0)
        self._neighbours = self._cube(1)
        self._tilts = torch.nn.functional.normalize(self._neighbours.double()) * math.sqrt(dimension + 3)

        self.keys = torch.empty(0, dtype=torch.long, device=device)
        self._theta, self._log_density = landmarks.peaks.centres[:0], landmarks.peaks.centres[:0, 0]
        self._log_heights = self._log_density  # of the integrand in the lattice's own coordinates
        farthest = (torch.linalg.inv(self._axes).abs() @ self._reach).max()
        half_width = math.sqrt(dimension) * _LINEAR_RANGE * math.asinh(farthest / _LINEAR_RANGE)
        self._add(self._cube(math.ceil(half_width / self._spacing)))

    def grow(self) -> bool:
        """Adds the neighbours of every landmark and of every node that matters. Returns whether that was affordable."""
        landmarks = self._target.landmarks
        offsets = torch.cat([landmarks.peaks.centres, landmarks.outskirts.centres]) - self._centre
        stretched = (torch.linalg.solve(self._axes, offsets.T).T / _LINEAR_RANGE).asinh()
        seeds = (stretched @ self._turn.T * (_LINEAR_RANGE / self._spacing)).round().long()
        self._add((seeds[:, None] + self._neighbours).flatten(0, 1))
        matters = self._relevance()
        rows = matters(slice(None)).nonzero()[:, 0]
        while len(rows):
            if len(self.keys) > self._max_nodes:
                return False
            rows = self._add((self._positions(rows)[:, None] + self._neighbours).flatten(0, 1))
            rows = rows[matters(rows)]
        return True

    def halve(self) -> bool:
        """Returns whether the finer lattice is affordable; if it is not, nothing changes."""
        positions = self._positions(slice(None))
        expected = len(self.keys) + int(self._relevance()(slice(None)).sum()) * 2**self._target.dimension
        if expected > self._max_nodes or positions.abs().max() >= 2 ** (_BITS - 3):
            return False
        self.keys, self._spacing = self._pack(2 * positions), self._spacing / 2
        return True

    def weighted_points(self) -> WeightedPoints:
        """The lattice's rule, then that of each sublattice of twice the spacing."""
        dimension = self._target.dimension
        parity = ((self._positions(slice(None)) & 1) << self._shifts // _BITS).sum(-1)
        members = parity == torch.arange(2**dimension, device=parity.device)[:, None]
        log_weights = self._log_heights + dimension * math.log(self._spacing)
        coarse = (log_weights + dimension * math.log(2)).masked_fill(~members, -math.inf)
        rows = torch.cat([log_weights[None], coarse])
        return WeightedPoints(self._theta, self._log_density, rows, random=False).without_empty_points()

    def truncation_error(self, points: WeightedPoints) -> float:
        """The share of any variance that comes from the domain's outskirts: large if a moment is infinite."""
        u, _ = self._place(self._positions(self._log_density.isfinite()))
        outskirts = ((u - self._target.landmarks.prior_centre).abs() > 0.8 * self._reach).any(-1)
        squares = points.weights[0, :, None] * (points.points - points.means[0]).square()
        return float((squares[outskirts].sum(0) / squares.sum(0)).max())

    def _relevance(self) -> Callable[[Tensor | slice], Tensor]:
        """A node matters if it holds mass, as it is or under an exponential tilt, which can lift remote regions."""
        weights = self._log_heights.softmax(0)
        mean = weights @ self._theta
        # The ridge keeps a coarse lattice, whose mass may sit on one node, from tilting without bound.
        resolution = self._target.evaluate(self._centre + 0.05 * self._spacing * self._axes.T).theta
        resolution = resolution - self._target.evaluate(self._centre[None]).theta
        covariance = torch.cov(self._theta.T, correction=0, aweights=weights) + resolution.T @ resolution
        tilts = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance)[0].T, self._tilts.T, upper=True)
        tilts = tilts.nan_to_num(0.0, 0.0, 0.0)
        peaks = (self._log_heights[:, None] + (self._theta - mean) @ tilts).amax(0)
        # Tilted moments are wanted less precisely than plain ones.
        floors = peaks + self._cutoff + 7 * self._tilts.any(-1)

        def matters(rows: Tensor | slice) -> Tensor:
            return (self._log_heights[rows, None] + (self._theta[rows] - mean) @ tilts > floors).any(-1)

        return matters

    def _add(self, positions: Tensor) -> Tensor:
        """Evaluates those of the positions (M, p) that are new and in the domain, and returns their rows."""
        keys = self._pack(positions).unique()
        keys = keys[~torch.isin(keys, self.keys, assume_unique=True)]
        u, log_volume = self._place(self._unpack(keys))
        inside = ((u - self._target.landmarks.prior_centre).abs() <= self._reach).all(-1)
        keys, u, log_volume = keys[inside], u[inside], log_volume[inside]
        if not len(keys):
            return keys
        log_target, theta, log_slope = self._target.evaluate(u)
        self._report(len(keys))
        usable = log_target.isfinite() & theta.square().isfinite().all(-1) & log_slope.isfinite()
        self.keys, order = torch.cat([self.keys, keys]).sort()
        self._theta = torch.cat([self._theta, theta.where(usable[:, None], 0.0)])[order]
        self._log_density = torch.cat([self._log_density, (log_target - log_slope).where(usable, -math.inf)])[order]
        self._log_heights = torch.cat([self._log_heights, (log_target + log_volume).where(usable, -math.inf)])[order]
        return torch.searchsorted(self.keys, keys)

    def _place(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """u (M, p), and the log volume in u of a unit cell there (M,)."""
        stretched = positions.double() @ self._turn * (self._spacing / _LINEAR_RANGE)
        u = self._centre + _LINEAR_RANGE * stretched.sinh() @ self._axes.T
        return u, stretched.cosh().log().sum(-1) + self._axes.slogdet().logabsdet

    def _cube(self, half_width: int) -> Tensor:
        side = torch.arange(-half_width, half_width + 1, device=self._shifts.device)
        return torch.cartesian_prod(*[side] * len(self._shifts)).reshape(-1, len(self._shifts))

    def _positions(self, rows: Tensor | slice) -> Tensor:
        return self._unpack(self.keys[rows])

    def _pack(self, positions: Tensor) -> Tensor:
        return ((positions + 2 ** (_BITS - 1)) << self._shifts).sum(-1)

    def _unpack(self, keys: Tensor) -> Tensor:
        return ((keys[:, None] >> self._shifts) & (2**_BITS - 1)) - 2 ** (_BITS - 1)


def _frame(factor: Tensor) -> Tensor:
    """A Cholesky factor (p, p) without its weak shears: arms and walls run along the parameters' own axes."""
    strong = factor.abs() > 0.7 * factor.diagonal()[:, None]
    return factor.where(strong, 0.0)
