"""The model's mean and covariance for a batch of parameter values."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from torchbvm.model.live import LiveModel
from torchbvm.model.recorder import Recording
from torchbvm.model.routes import Router
from torchbvm.model.triangle import pack
from torchbvm.numerics.gaussian import Moments


def batched_moments(live: LiveModel, point: Tensor, nearby: Tensor) -> tuple[Callable[[Tensor], Moments], str]:
    """A function of natural values (B, p), recorded at ``point`` and checked at ``nearby``, and how it works."""

    def one_triangle(recording: Recording) -> tuple[Recording, Callable[..., Moments]]:
        mean, matrix, noise = recording.outputs
        packed = pack(matrix, live.device)
        return replace(recording, outputs=(mean, packed.entries, noise)), functools.partial(_unpack, packed.index)

    route = Router(live, point, live.parameters.positive, _add_noise).best(nearby, one_triangle)
    return (lambda natural: Moments(*route.function(natural))), route.description


def _unpack(index: Tensor, mean: Tensor, entries: Tensor, noise: Tensor) -> Moments:
    matrix = entries.gather(1, index.view(1, -1).expand(len(entries), -1))
    return _add_noise(mean, matrix.view(-1, *index.shape), noise)


def _add_noise(mean: Tensor, matrix: Tensor, noise: Tensor) -> Moments:
    matrix.diagonal(0, -2, -1).add_(noise)
    return Moments(mean, matrix)
