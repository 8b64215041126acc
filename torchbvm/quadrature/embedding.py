"""Kernel means: in closed form where there is one, and otherwise from points, with their error."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.model.covariance import Covariance, PrivateKernel
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.isolation import autograd_available
from torchbvm.quadrature.forms import Form, closed_form, form_of, has_closed_form
from torchbvm.quadrature.measures import Measure, Smooth, require_measure
from torchbvm.quadrature.points import as_points

PAIRED = 128  # points of each stream, for the double integral


class Embedding(NamedTuple):
    """From points, the double integral costs their number squared, so it uses only the first of them.

    A rule's worst-case error against those is a true square, and so never negative, given their own kernel means.
    """

    streams: Tensor  # (..., R, n): independent estimates of the kernel means. R is 1 for a closed form.
    total: Tensor  # (...)
    paired_means: Tensor  # (..., n): those that go with the total
    total_error: Tensor  # (...)
    paired_variance: Tensor  # (...): of the error of those points' average, under the kernel

    @property
    def means(self) -> Tensor:
        return self.streams.mean(-2)


class KernelMean(NamedTuple):
    values: Tensor  # (n,): the integral of k(·, x)
    total: Tensor  # the double integral of k
    error: Tensor  # (n,); 0 for a closed form
    total_error: Tensor


@autograd_available()
def kernel_mean(kernel: Any, measure: Measure, x: Any) -> KernelMean:
    """Of a GPyTorch kernel, at points (n, d)."""
    points = as_points(x, "x", require_measure(measure).dimension)
    found = embedded(PrivateKernel(kernel, points), measure, points)
    return KernelMean(found.means, found.total, standard_error(found.streams.mT), found.total_error)


def embedded(kernel: PrivateKernel, measure: Measure, x: Tensor) -> Embedding:
    return embedding(form_of(kernel.module, x.shape[1]), kernel, measure.to(x.device), x)


def embedding(form: Form | None, covariance: Covariance, measure: Measure, x: Tensor) -> Embedding:
    if has_closed_form(form, measure):
        assert form is not None and isinstance(measure, Smooth)
        means, total = closed_form(form, measure, x)
        return Embedding(means.unsqueeze(-2), total, means, torch.zeros_like(total), torch.zeros_like(total))
    return from_points(covariance, measure.streams(), x)


def from_points(covariance: Covariance, points: Tensor, x: Tensor) -> Embedding:
    """Over a measure's streams of ``points`` (N, R, d)."""
    first, rest = points[:PAIRED], points[PAIRED:]
    count, sums = points.shape[1], _sums(covariance, first, x)
    blocks = _sums(covariance, first, first.flatten(0, 1)).unflatten(1, first.shape[:2]).mean(1) / len(first)
    # A stream's pairs with itself bias the total upwards, by the variance of the average's error.
    bias = (blocks.diagonal().mean() - blocks.mean()) / (count - 1)
    total_error = bias.abs() + 2 * standard_error(blocks.mean(1))
    streams = (sums + _sums(covariance, rest, x) if len(rest) else sums) / len(points)
    return Embedding(streams, blocks.mean(), sums.mean(0) / len(first), total_error, bias)


def standard_error(streams: Tensor) -> Tensor:
    """Of the average over the last axis."""
    count = streams.shape[-1]
    return streams.std(-1) / math.sqrt(count) if count > 1 else torch.zeros_like(streams[..., 0])


def _sums(covariance: Covariance, points: Tensor, x: Tensor) -> Tensor:
    """(R, n): the kernel summed over each stream of points (N, R, d)."""

    def some(points: Tensor) -> Tensor:
        return covariance(points.flatten(0, 1), x).unflatten(0, points.shape[:2]).sum(0, keepdim=True)

    return in_chunks(some, points, entries=points.shape[1] * len(x), threads=False).sum(0)
