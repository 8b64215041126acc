"""The model's mean and covariance for a batch of parameter values."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.model.live import LiveModel
from torchbvm.model.many_designs import ManyDesigns
from torchbvm.model.recorder import Recording
from torchbvm.model.routes import Router
from torchbvm.model.tape import depending_on
from torchbvm.model.triangle import pack
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.likelihood import Model


def batched_moments(live: LiveModel, point: Tensor, nearby: Tensor) -> tuple[Model, str]:
    """A function of natural values (B, p), recorded at ``point`` and checked at ``nearby``, and how it works."""
    router = Router(live, point, live.parameters.positive, _add_noise)
    route = router.best(nearby, functools.partial(_one_triangle, live.device))
    return (lambda natural, data=None: Moments(*route.function(natural))), route.description


def recorded_for_designs(live: LiveModel, points: Tensor) -> ManyDesigns:
    """Of the first of two ``points`` (2, p), once it is needed."""
    rewrite = functools.partial(_one_triangle, live.device)
    return ManyDesigns(live, points, live.model.train_inputs, _add_noise, rewrite)


def moments_on(recorded: ManyDesigns, designs: tuple[Tensor, ...]) -> Model:
    """For inputs with a first axis of D."""
    function = recorded.on(designs)

    def moments(natural: Tensor, data: Tensor | None = None) -> Moments:
        return Moments(*function(natural, natural.new_zeros(len(natural), dtype=torch.long) if data is None else data))

    return moments


def _one_triangle(device: torch.device, recording: Recording) -> tuple[Recording, Callable[..., Moments]]:
    mean, matrix, noise = recording.outputs
    packed = pack(matrix, device, depending_on(recording.sources[0], matrix))
    return replace(recording, outputs=(mean, packed.entries, noise)), functools.partial(_unpack, packed.index)


def _unpack(index: Tensor, mean: Tensor, entries: Tensor, noise: Tensor) -> Moments:
    matrix = entries.gather(1, index.view(1, -1).expand(len(entries), -1))
    return _add_noise(mean, matrix.view(-1, *index.shape), noise)


def _add_noise(mean: Tensor, matrix: Tensor, noise: Tensor) -> Moments:
    matrix.diagonal(0, -2, -1).add_(noise)
    return Moments(mean, matrix)
