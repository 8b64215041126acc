"""Starting values for a period, whose likelihood has many narrow peaks that a blind search would miss."""

import math

import torch
from torch import Tensor

from torchbvm.numerics.batching import in_chunks


def likely_periods(inputs: Tensor, residual: Tensor) -> Tensor:
    """The periodogram's highest peaks, and the periods of which the highest could be a harmonic. Both are (n,)."""
    extent = (inputs.max() - inputs.min()).clamp_min(1e-300)
    position = (inputs - inputs.min()) / extent
    trend = (position[:, None] - 0.5) ** torch.arange(3, device=inputs.device)
    residual = residual - trend @ (torch.linalg.pinv(trend) @ residual)
    cycles = torch.arange(1.0, max(2.0, len(inputs.unique()) / 2), 0.1, dtype=inputs.dtype, device=inputs.device)

    def power(cycles: Tensor) -> Tensor:
        phase = 2 * math.pi * cycles[:, None] * position
        return (phase.cos() @ residual).hypot(phase.sin() @ residual)

    spectrum = in_chunks(power, cycles, entries=len(inputs))
    is_peak = spectrum == torch.nn.functional.max_pool1d(spectrum[None], 21, 1, 10)[0]
    first, second, third = extent / cycles[(spectrum * is_peak).topk(3).indices]
    return torch.stack([first, second, 2 * first, third, 3 * first])
