"""Joint predictions at many small sets of points, as an acquisition function asks for them again and again."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from torchbvm.inference.kriging import Kriging
from torchbvm.model.process import Prior
from torchbvm.model.recorder import record
from torchbvm.model.routes import agree
from torchbvm.model.tape import compiled
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.free_memory import require_room
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.stacks import mapped

type Outputs = tuple[Tensor, ...]


class JointPredictions:
    """The model is recorded once for each size of set, so that the sets and the components become batches."""

    def __init__(self, kriging: Kriging) -> None:
        self.kriging = kriging
        self._given = mapped(lambda *parts: torch.stack(parts), *map(kriging.given, range(len(kriging.naturals))))
        self._recordings: dict[int, Callable[[Tensor], Outputs] | None] = {}

    def __call__(self, x: Tensor) -> tuple[Prior, Tensor]:
        """Sets (B, q, d) to the latent function (B, K, ...), and the covariance of the learned noise."""
        size, values = x.shape[1], x.shape[1] * (self.kriging.process.tasks or 1)
        job, remedy = f"Joint predictions at {size:,} points", "For each point on its own, give X the shape (m, 1, d)."
        require_room((4 * len(x) + 4) * len(self.kriging.naturals) * values**2, x.device, job, remedy)
        if size not in self._recordings:
            self._recordings[size] = self._recorded(x[0].detach())
        mean, covariance, noise = in_chunks(
            self._conditioned, x, entries=self._given.residual.numel() * size // 4, threads=False
        )
        return Prior(mean, covariance), noise

    def __deepcopy__(self, memo: object) -> "JointPredictions":
        return self

    def _conditioned(self, x: Tensor) -> Outputs:
        replay = self._recordings[x.shape[1]]
        *parts, holds = replay(x) if replay else (x.new_zeros(()),)
        mean, covariance, noise, cross = parts if holds.all() else self._looped(x, self.kriging.naturals)
        # Side by side, so that each factor is read once.
        whitened = self._given.whitened(cross.movedim(0, -2).flatten(-2)).unflatten(-1, (len(x), -1)).movedim(-2, 0)
        return *self._given.joint(Prior(mean, covariance), whitened), noise

    def _one(self, natural: Tensor, x: Tensor) -> Outputs:
        process = self.kriging.process
        with process.at(natural):
            inputs = process.transformed((x,))
            return *process.prior(inputs), process.noise(inputs), self.kriging.cross(inputs)

    def _looped(self, x: Tensor, naturals: Tensor) -> Outputs:
        each = (self._one(natural, points) for points in x for natural in naturals)
        return tuple(torch.stack(parts).unflatten(0, (len(x), -1)) for parts in zip(*each, strict=True))

    @autograd_available()
    @torch.no_grad()
    def _recorded(self, example: Tensor) -> Callable[[Tensor], Outputs] | None:
        """Its last output says whether the model's code would have taken the recorded branches."""
        naturals, other = self.kriging.naturals, example.roll(1, 0).lerp(example.mean(0), 0.1)[None]
        try:
            recording = record(self._one, naturals[0].clone(), example.clone())
            single = compiled(recording.sources, [*recording.outputs, recording.guard or example.new_ones(())])
            replay = functools.partial(torch.vmap(torch.vmap(single, (0, None)), (None, 0)), naturals)
            with warnings.catch_warnings(action="ignore"):  # vmap warns, once, about each operation that it loops over
                ends = tuple(part[:, [0, -1]] for part in replay(other)[:-1])
            return replay if agree(ends, self._looped(other, naturals[[0, -1]]), 1e-7) else None
        except Exception:  # whatever stopped the recording, the loop still works
            return None
