"""The training targets, lined up with the model's distribution: b independent blocks of n values."""

import math

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.substitutes import kernel_and_noise


class Observations:
    """Missing targets are dropped. Target vectors that share one distribution become columns of one block."""

    def __init__(self, targets: Tensor, marginal: MultivariateNormal) -> None:
        self.multitask = isinstance(marginal, MultitaskMultivariateNormal)
        self.task_major = self.multitask and not marginal._interleaved
        self.shape = targets.shape
        self._batch = _batch_shape(targets, marginal)
        flat = self.flatten(targets)
        self._size = flat.shape[-1]
        flat = flat.expand(*self._batch, -1).reshape(-1, self._size)
        seen = ~flat.isnan()
        self.count = int(seen.sum())
        self.shared = math.prod(marginal.batch_shape) == 1 and bool((seen == seen[0]).all())
        self.blocks = marginal.batch_shape if self.shared else self._batch
        # Blocks must keep one size, so only what is missing from all of them can be cut out.
        anywhere = seen.any(0)
        self._kept = None if anywhere.all() else anywhere.nonzero()[:, 0]
        self._present = None if seen[:, anywhere].all() else seen[:, anywhere]
        self.columns = self.as_columns(targets)

    def flatten(self, values: Tensor) -> Tensor:
        """Values shaped like the targets, in the order of the covariance's rows."""
        if not self.multitask:
            return values
        return (values.mT if self.task_major else values).flatten(-2)

    def as_columns(self, values: Tensor) -> Tensor:
        """Values shaped like the targets to (b, n, k)."""
        rows = self._vector(self.flatten(values), self._batch, 0.0)
        return rows.T.unsqueeze(0) if self.shared else rows.unsqueeze(-1)

    def as_targets(self, columns: Tensor) -> Tensor:
        """The inverse of `as_columns`, with NaN for what is missing."""
        numbered = torch.arange(1, 1 + self.shape.numel(), dtype=columns.dtype, device=columns.device)
        targets = columns.new_full((1 + len(numbered),), math.nan)
        targets[self.as_columns(numbered.view(self.shape)).long()] = columns
        return targets[1:].view(self.shape)

    @property
    def present(self) -> Tensor:
        """(b, n): 1 for an observed target, and 0 for a gap."""
        return self.without_gaps(torch.ones_like(self.columns))[..., 0]

    def positions(self, inputs: Tensor) -> Tensor:
        """Inputs (D, ..., rows, d) for each observation, (D, b, n, d). All alike if the rows are not the targets'."""
        numbered = torch.arange(inputs.shape[1:-1].numel(), dtype=torch.float64, device=inputs.device).view(
            inputs.shape[1:-1]
        )
        numbered = numbered.unsqueeze(-1) if self.multitask else numbered
        fits = numbered.dim() <= len(self.shape) and all(
            a in (1, b) for a, b in zip(numbered.shape[::-1], self.shape[::-1], strict=False)
        )
        rows = self.as_columns(numbered.expand(self.shape)) if fits else torch.zeros_like(self.columns)
        return inputs.flatten(1, -2).double()[:, rows[..., 0].long()]

    def without_gaps(self, columns: Tensor) -> Tensor:
        """Simulated columns (..., b, n, k), with the zeros that stand for missing targets."""
        return columns if self._present is None else columns * self._present[..., None]

    def as_blocks(self, matrix: Tensor) -> Tensor:
        """A covariance of all the targets to that of the observed ones, (b, n, n)."""
        matrix = matrix.expand(*self.blocks, -1, -1).reshape(-1, self._size, self._size)
        if self._kept is not None:
            matrix = matrix.index_select(1, self._kept).index_select(2, self._kept)
        return matrix if self._present is None else matrix * (self._present[:, :, None] & self._present[:, None])

    def parts(self, marginal: MultivariateNormal) -> tuple[Tensor, Tensor, Tensor]:
        """The observed values' mean (b, n), and their covariance as a matrix (b, n, n) plus a diagonal (b, n)."""
        matrix, noise = kernel_and_noise(marginal.lazy_covariance_matrix)
        # A gap becomes an independent zero of variance 1/2π, whose log density is exactly 0.
        noise = self._vector(noise, self.blocks, 0.5 / math.pi)
        return self._vector(marginal.loc, self.blocks, 0.0), self.as_blocks(matrix), noise

    def _vector(self, values: Tensor, batch: torch.Size, gap: float) -> Tensor:
        rows = values.expand(*batch, self._size).reshape(-1, self._size)
        if self._kept is not None:
            rows = rows.index_select(1, self._kept)
        return rows if self._present is None else torch.where(self._present, rows, gap)


def _batch_shape(targets: Tensor, marginal: MultivariateNormal) -> torch.Size:
    event, batch = marginal.event_shape, marginal.batch_shape
    leading = targets.shape[: max(0, targets.dim() - len(event))]
    compatible = all(a == b or 1 in (a, b) for a, b in zip(reversed(leading), reversed(batch), strict=False))
    size = marginal.lazy_covariance_matrix.shape[-1]
    if targets.shape[len(leading) :] != event or not compatible or size != math.prod(event):
        column = targets.shape[-1:] == (1,)
        fix = "Pass train_y.squeeze(-1)." if column else "Give one target for each training input."
        raise ModelError(
            f"The targets have shape {tuple(targets.shape)}, but the model describes values of shape "
            f"{(*batch, *event)} with a {size} x {size} covariance. {fix}"
        )
    return torch.broadcast_shapes(leading, batch)
