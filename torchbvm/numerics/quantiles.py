"""Quantile functions that torch lacks, from tables. SciPy's own would take every point to the host, and are slow."""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

# In normal scores, where both functions are smooth. Linear interpolation is then right to seven digits.
_REACH, _INTERVALS = 8.5, 8192


def chi_square_exceeded(freedom: float, probability: Tensor) -> Tensor:
    """The value that a chi-square variable exceeds with this probability."""
    return _looked_up(_log_chi_square, freedom, probability).exp()


def student_quantile(freedom: float, probability: Tensor) -> Tensor:
    return _looked_up(_asinh_student, freedom, probability).sinh()


def _log_chi_square(freedom: float, scores: np.ndarray) -> np.ndarray:
    smaller = scipy.special.ndtr(-abs(scores))
    upper, lower = scipy.special.gammainccinv(freedom / 2, smaller), scipy.special.gammaincinv(freedom / 2, smaller)
    return math.log(2) + np.log(np.where(scores < 0, upper, lower))


def _asinh_student(freedom: float, scores: np.ndarray) -> np.ndarray:
    return -np.sign(scores) * np.arcsinh(scipy.special.stdtrit(freedom, scipy.special.ndtr(-abs(scores))))


def _looked_up(function: Callable[[float, np.ndarray], np.ndarray], freedom: float, probability: Tensor) -> Tensor:
    table = torch.from_numpy(_table(function, freedom)).to(probability)
    position = (torch.special.ndtri(probability).clamp(-_REACH, _REACH) + _REACH) * (_INTERVALS / (2 * _REACH))
    left = position.long().clamp(0, _INTERVALS - 1)
    return table[left].lerp(table[left + 1], position - left)


@functools.cache
def _table(function: Callable[[float, np.ndarray], np.ndarray], freedom: float) -> np.ndarray:
    return function(freedom, np.linspace(-_REACH, _REACH, _INTERVALS + 1))
