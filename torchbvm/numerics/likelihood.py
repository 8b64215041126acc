"""The log likelihood of a parametrised Gaussian: values, gradients and curvatures, for many points and data sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from torchbvm.numerics.batching import Tensors, in_chunks
from torchbvm.numerics.gaussian import Expansion, Gaussian, Moments, times_slope, trace_products
from torchbvm.numerics.isolation import autograd_available, fixed_signs
from torchbvm.numerics.maximiser import Slope
from torchbvm.numerics.stacks import over_points, own_or_shared

_PROBES = 32  # random combinations of a root's columns, which stand for more than four times as many


class Curvatures(NamedTuple):
    """Each (B, p, p)."""

    negative_hessian: Tensor
    fisher: Tensor  # its expectation, were the model at this point true
    score_covariance: Tensor  # under the data's stated covariance; without one, the Fisher information


class Model(Protocol):
    def __call__(self, x: Tensor, data: Tensor | None = None, /) -> Moments:
        """At points (B, p), on the inputs of these data sets (B,); by default on the first one's."""


@dataclass(frozen=True)
class Likelihood:
    """Methods take points ``x`` (B, ..., p), and the data sets (B,) of its first axis: by default each in turn."""

    moments: Model
    columns: Tensor  # (data sets, b, n, k), as `Gaussian` reads them
    replicates: int
    one_design: bool = True  # whether the data sets share their moments

    @property
    def entries(self) -> int:
        _, blocks, size, width = self.columns.shape
        return blocks * size * max(size, width)

    @property
    def data_sets(self) -> Tensor:
        """(D,): the index of each."""
        return torch.arange(len(self.columns), device=self.columns.device)

    def composed(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """The same likelihood as a function of ``transform``'s argument."""
        return replace(self, moments=lambda x, data=None: self.moments(transform(x), data))

    def select(self, rows: Tensor) -> Self:
        """Of these data sets (D,) only."""

        def moments(x: Tensor, data: Tensor | None = None) -> Moments:
            return self.moments(x, rows[:1].expand(len(x)) if data is None else rows[data])

        return replace(self, moments=moments, columns=self.columns[rows])

    def sampled(self) -> Self | None:
        """One that is far cheaper and has about the same maxima, if there is such."""
        columns = self._probed(self.columns)
        return None if columns is self.columns else replace(self, columns=columns)

    @property
    def sampling_error(self) -> Tensor | float:
        """For each parameter, about twice the log likelihood that is lost at a maximum of the `sampled` one."""
        return 1 / _PROBES

    def value(self, x: Tensor, data: Tensor | None = None) -> Tensor:
        """(B, ...), with no graph attached."""
        return self._chunked(torch.no_grad()(partial(self._value, overwrite=True)), x, data) if x.numel() else x.sum(-1)

    def table(self, x: Tensor) -> Tensor:
        """(data sets, M): the value of every one at every point (M, p). On one design it takes M factorisations."""
        count, blocks, size, width = self.columns.shape
        if not self.one_design or width > self.replicates:
            return self.value(x.expand(count, -1, -1))
        side_by_side = self.columns.permute(1, 2, 0, 3).flatten(2)

        @torch.no_grad()
        def chunk(x: Tensor) -> Tensor:
            return Gaussian(self.moments(x), side_by_side, count * width, overwrite=True).grouped_log_density(count)

        return in_chunks(chunk, x, entries=blocks * size * max(size, count * width)).T

    def means(self, x: Tensor, data: Tensor) -> Tensor:
        """(B, ..., b, n)"""
        return self._chunked(torch.no_grad()(lambda x, data: self.moments(x, data).mean), x, data)

    def differentiable_value(self, x: Tensor) -> Tensor:
        """(B,), open to autograd and ``torch.func`` to any order."""
        return self._chunked(self._value, x, None, threads=False)

    def value_and_gradient(self, x: Tensor, data: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(B,) and (B, p). The gradient is meaningless where the value is -inf."""

        def chunk(x: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
            gaussian, _, gradient = self._first_order(x, data)
            return gaussian.log_density, gradient

        return self._chunked(chunk, x, data)

    def expansion(self, x: Tensor, directions: Tensor, data: Tensor) -> Expansion:
        """The value as the mean moves along ``directions`` (data sets, b, n, k), with no graph attached."""

        @torch.no_grad()
        def chunk(x: Tensor, data: Tensor) -> Expansion:
            return self._gaussian(self.moments(x, data), data, overwrite=True).expansion(
                own_or_shared(directions, data)
            )

        return self._chunked(chunk, x, data)

    @autograd_available()
    def linearised_expansion(
        self, x: Tensor, directions: Tensor, data: Tensor
    ) -> tuple[Expansion, Callable[[Tensor, Tensor], Tensor]]:
        """The same for points (B, p) in one piece, and a function that gives one gradient in x (B, p).

        It is the gradient of the value, plus the expansion's other parts under the weights that the function is given.
        """
        x = x.detach().clone().requires_grad_()
        moments, directions = self.moments(x, data), own_or_shared(directions, data)
        gaussian = self._gaussian(Moments(moments.mean.detach(), moments.covariance.detach()), data, overwrite=True)

        def gradient(linear: Tensor, quadratic: Tensor) -> Tensor:
            return pull_back(moments, gaussian.expansion_sensitivities(directions, linear, quadratic), x)

        return gaussian.expansion(directions), gradient

    def slope(self, x: Tensor, steps: Tensor, data: Tensor | None = None) -> Slope:
        """The value, the exact gradient and the average information, a cheap stand-in for the curvature.

        It only steers a search, so forward differences of size ``steps`` (p,) are accurate enough.
        """

        @torch.no_grad()
        def response(x: Tensor, data: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            mean, covariance = self.moments(x, data)
            return mean, _symmetric_product(covariance, weights)

        def chunk(x: Tensor, data: Tensor) -> Slope:
            gaussian, moments, gradient = self._first_order(x, data)
            count, p = x.shape
            shifted = (x.unsqueeze(1) + steps.diag()).flatten(0, 1)
            weights = self._probed(gaussian.weights)
            repeated = data.repeat_interleave(p), weights.repeat_interleave(p, 0)
            mean, pulled = in_chunks(response, shifted, *repeated, entries=self.entries)
            mean = mean.unflatten(0, (count, p)) - moments.mean.unsqueeze(1)
            pulled = pulled.unflatten(0, (count, p)) - _symmetric_product(moments.covariance, weights).unsqueeze(1)
            both = torch.cat([mean.unsqueeze(-1) * self.replicates**0.5, pulled * 0.5**0.5], -1)
            return Slope(gaussian.log_density, gradient, gaussian.inner_products(both) / steps.outer(steps))

        return self._chunked(chunk, x, data)

    def curvatures(self, x: Tensor, data: Tensor | None = None) -> Curvatures:
        """Exact second-order quantities, which are NaN where the value is -inf."""
        return self._chunked(self._curvatures, x, data, copies=x.shape[-1])

    def _probed(self, columns: Tensor) -> Tensor:
        """(..., k) to fewer, with the same outer product on average. Observed columns stay as they are."""
        observed, root = columns.tensor_split([self.replicates], -1)
        if root.shape[-1] <= 4 * _PROBES:
            return columns
        signs = fixed_signs((root.shape[-1], _PROBES), root)
        return torch.cat([observed, root @ (signs / _PROBES**0.5)], -1)

    def _value(self, x: Tensor, data: Tensor, overwrite: bool = False) -> Tensor:
        return self._gaussian(self.moments(x, data), data, overwrite).log_density

    def _gaussian(self, moments: Moments, data: Tensor, overwrite: bool = False) -> Gaussian:
        return Gaussian(moments, own_or_shared(self.columns, data), self.replicates, overwrite)

    @autograd_available()
    def _first_order(self, x: Tensor, data: Tensor) -> tuple[Gaussian, Moments, Tensor]:
        x = x.detach().clone().requires_grad_()
        moments = self.moments(x, data)
        values = Moments(moments.mean.detach(), moments.covariance.detach())
        gaussian = self._gaussian(values, data)
        return gaussian, values, pull_back(moments, gaussian.sensitivities(), x)

    @autograd_available()
    def _curvatures(self, x: Tensor, data: Tensor) -> Curvatures:
        x = x.detach().clone().requires_grad_()
        moments = self.moments(x, data)
        gaussian = self._gaussian(Moments(moments.mean.detach(), moments.covariance.detach()), data)
        sensitivities = Moments(*(part.requires_grad_() for part in gaussian.sensitivities()))
        gradient = pull_back(moments, sensitivities, x, create_graph=True)

        # The gradient is linear in the sensitivities, so differentiating its element i in them gives m_i and C_i,
        # and differentiating it in x gives the Hessian's terms in m_ij and C_ij. Reverse mode alone suffices.
        count, p = x.shape
        second_order, means, pulled = [], [], []
        relative = x.new_empty(count, p, *moments.covariance.shape[1:])  # C⁻¹ C_i
        for i in range(p):
            row, mean, covariance = derivatives(gradient[:, i].sum(), (x, *sensitivities))
            second_order.append(row)
            means.append(mean)
            pulled.append(times_slope(gaussian.weights.mT, covariance.mT).mT + gaussian.per_column(mean))
            relative[:, i] = times_slope(gaussian.precision, covariance)
        shifts = torch.stack(pulled, 1)
        traces = 0.5 * self.replicates * trace_products(relative)
        hessian = torch.stack(second_order, 1) + traces - gaussian.inner_products(shifts)
        fisher = traces + self.replicates * gaussian.inner_products(torch.stack(means, 1).unsqueeze(-1))
        root = self.columns[data][..., self.replicates :]
        score = self._score_covariance(gaussian, relative, shifts, root) if root.shape[-1] else fisher
        failed = gaussian.log_density.isinf()[:, None, None]
        return Curvatures(*((0.5 * (m + m.mT)).masked_fill(failed, torch.nan) for m in (-hessian, fisher, score)))

    def _score_covariance(self, gaussian: Gaussian, relative: Tensor, shifts: Tensor, root: Tensor) -> Tensor:
        """½ tr(U_i K U_j K) + b_i' K b_j, where K = root root' / replicates is one column's true covariance."""
        solved = gaussian.weights[..., self.replicates :].unsqueeze(1)  # C⁻¹ root
        quadratic = trace_products(root.mT.unsqueeze(1) @ relative @ solved)
        linear = (solved.mT @ shifts[..., : self.replicates]).flatten(2)
        return (0.5 * quadratic + linear @ linear.mT) / self.replicates

    def _chunked[Result: Tensors](
        self, function: Callable[..., Result], x: Tensor, data: Tensor | None, copies: int = 1, threads: bool = True
    ) -> Result:
        def flat(x: Tensor, data: Tensor) -> Result:
            return in_chunks(function, x, data, entries=copies * self.entries, threads=threads)

        return over_points(flat, x, self.data_sets.expand(len(x)) if data is None else data)


def _symmetric_product(matrices: Tensor, columns: Tensor) -> Tensor:
    """``matrices @ columns``. From the left, torch does it up to seven times faster."""
    return (columns.mT.contiguous() @ matrices).mT


def pull_back(moments: Moments, sensitivities: Moments, x: Tensor, create_graph: bool = False) -> Tensor:
    pairs = [pair for pair in zip(moments, sensitivities, strict=True) if pair[0].requires_grad]
    if not pairs:
        return torch.zeros_like(x)
    outputs, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, x, cotangents, create_graph=create_graph, materialize_grads=True)[0]


def derivatives(scalar: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not scalar.requires_grad:
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad(scalar, inputs, retain_graph=True, materialize_grads=True)
