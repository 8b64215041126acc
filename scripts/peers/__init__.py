"""The other tools, one module each.

A sampler's module has ``sample(workload, warmup, draws, seed) -> Chain``. It runs one chain in float64 on exactly the
workload's posterior, from the centre of the prior, and leaves compilation out of its seconds.
"""

from typing import NamedTuple

import numpy as np


class Chain(NamedTuple):
    draws: np.ndarray  # (draws, p), in log coordinates and in the order of the GPyTorch model's parameters
    warmup_seconds: float
    sampling_seconds: float


class NotInstalledError(Exception):
    """The peer needs a program that is missing."""
