"""Vecchia's likelihood: the product of each observation's density given a few earlier ones."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import scipy
import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.numerics.batching import Tensors, in_chunks
from torchbvm.numerics.blocks import Conditional, Piece
from torchbvm.numerics.gaussian import Expansion, Moments
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.likelihood import Curvatures, Likelihood, derivatives, pull_back
from torchbvm.numerics.maximiser import Slope
from torchbvm.numerics.recomputed import recomputed
from torchbvm.numerics.stacks import mapped, over_points

_KEPT_FOR_AUTOGRAD = 8  # pieces; with more, the backward pass computes them again


@dataclass(frozen=True, kw_only=True)
class Conditionals(Likelihood):
    """Its `columns` are (data sets, 1, n, 1). It has no `moments`, and offers no directions for the mean to move in."""

    pieces: tuple[Piece, ...]
    sample: tuple[Piece, ...] | None = None  # fewer blocks, weighted to stand for them all
    transform: Callable[[Tensor], Tensor] = lambda x: x  # to what the pieces take
    correction: Callable[[Tensor], Tensor] | None = None  # a term to add, of the same

    @property
    def entries(self) -> int:
        return sum(piece.layout.slots.numel() for piece in self.pieces)

    def composed(self, transform: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, transform=lambda x: self.transform(transform(x)))

    def value(self, x: Tensor, data: Tensor | None = None) -> Tensor:
        def at(x: Tensor, targets: Tensor) -> Tensor:
            natural = self.transform(x.detach())
            term = torch.no_grad()(lambda piece: Conditional(piece, piece.moments(natural), targets).log_density)
            return _total(term, self.pieces) + self._correction(x.detach())

        return self._each(at, x, data) if x.numel() else x.sum(-1)

    def table(self, x: Tensor) -> Tensor:
        return self.value(x.expand(len(self.columns), -1, -1))

    def differentiable_value(self, x: Tensor) -> Tensor:
        def at(x: Tensor, targets: Tensor) -> Tensor:
            def term(piece: Piece, natural: Tensor) -> Tensor:
                return Conditional(piece, piece.moments(natural), targets, overwrite=False).log_density

            natural, terms = self.transform(x), [functools.partial(term, piece) for piece in self.pieces]
            large = len(terms) > _KEPT_FOR_AUTOGRAD
            return sum((recomputed(each, natural) if large else each(natural) for each in terms), self._correction(x))

        return self._each(at, x, None)

    def value_and_gradient(self, x: Tensor, data: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self._each(lambda x, targets: self._slope(x, targets, None)[:2], x, data)

    def slope(self, x: Tensor, steps: Tensor, data: Tensor | None = None) -> Slope:
        """Its curvature is the Fisher information, of the `sample` if there is one."""

        def at(x: Tensor, targets: Tensor) -> Slope:
            if self.sample is None:
                return self._slope(x, targets, steps)
            curvature = replace(self, pieces=self.sample)._slope(x, targets, steps).curvature
            return self._slope(x, targets, None)._replace(curvature=curvature)

        return self._each(at, x, data)

    def expansion(self, x: Tensor, directions: Tensor, data: Tensor) -> Expansion:
        return Expansion(self.value(x, data), x[:, :0], x[:, :0, None][..., :0])

    def linearised_expansion(
        self, x: Tensor, directions: Tensor, data: Tensor
    ) -> tuple[Expansion, Callable[[Tensor, Tensor], Tensor]]:
        value, gradient = self.value_and_gradient(x, data)
        return Expansion(value, x[:, :0], x[:, :0, None][..., :0]), lambda *_: gradient

    def curvatures(self, x: Tensor, data: Tensor | None = None) -> Curvatures:
        def at(point: Tensor, targets: Tensor) -> Curvatures:
            @autograd_available()
            def term(piece: Piece) -> tuple[Tensor, Tensor]:
                x, moments, conditional = self._attached(point, piece, targets)
                sensitivities = Moments(*(part.requires_grad_() for part in conditional.sensitivities()))
                # As in the exact likelihood: the gradient's derivatives in the sensitivities are those of the moments.
                gradient = pull_back(moments, sensitivities, x, create_graph=True)
                rows = [derivatives(element, (x, *sensitivities)) for element in gradient]
                fisher, observed = conditional.curvatures([Moments(*row[1:]) for row in rows])
                failed = conditional.log_density.isinf()
                return (observed - torch.stack([row[0] for row in rows])).masked_fill(failed, torch.nan), fisher

            observed, fisher = _total(term, self.pieces)
            observed = observed - torch.autograd.functional.hessian(self._correction, point)
            fisher = fisher.masked_fill(observed.isnan(), torch.nan)
            return Curvatures(*(0.5 * (matrix + matrix.mT) for matrix in (observed, fisher, fisher)))

        return self._each(at, x, data)

    def sampled(self) -> Self | None:
        """The `sample` alone, with weights of 1 on average: differences then mean about what they do for real data."""
        if self.sample is None:
            return None
        average = torch.cat([piece.weights for piece in self.sample]).mean()
        pieces = tuple(piece._replace(weights=piece.weights / average) for piece in self.sample)
        return replace(self, pieces=pieces, sample=None)

    @property
    def sampling_error(self) -> Tensor | float:
        return max(piece.weights.max() for piece in self.sample or self.pieces)

    @autograd_available()
    def _slope(self, point: Tensor, targets: Tensor, steps: Tensor | None) -> Slope:
        """Without ``steps`` for forward differences, the curvature is left at zero."""

        @autograd_available()
        def term(piece: Piece) -> Slope:
            x, moments, conditional = self._attached(point, piece, targets)
            gradient, curvature = pull_back(moments, conditional.sensitivities(), x), x.new_zeros(len(x), len(x))
            if steps is not None:
                with torch.no_grad():
                    moved = map(piece.moments, self.transform(x + steps.diag()))
                    changes = [Moments(*map(torch.sub, each, moments)) for each in moved]
                    curvature = conditional.curvatures(changes)[0] / steps.outer(steps)
            return Slope(conditional.log_density, gradient, curvature)

        (value, gradient, curvature), x = _total(term, self.pieces), point.detach().clone().requires_grad_()
        correction = self._correction(x)
        return Slope(value + correction.detach(), gradient + derivatives(correction, (x,))[0], curvature)

    def _attached(self, point: Tensor, piece: Piece, targets: Tensor) -> tuple[Tensor, Moments, Conditional]:
        """A leaf at the point, the moments in its graph, and their factorisation outside it."""
        x = point.detach().clone().requires_grad_()
        moments = piece.moments(self.transform(x))
        return x, moments, Conditional(piece, Moments(*(part.detach() for part in moments)), targets)

    def _correction(self, x: Tensor) -> Tensor:
        return self.correction(self.transform(x)) if self.correction else x.new_zeros(())

    def _each[Result: Tensors](self, at: Callable[[Tensor, Tensor], Result], x: Tensor, data: Tensor | None) -> Result:
        """A point at a time: its blocks are batch enough."""

        def flat(x: Tensor, data: Tensor) -> Result:
            targets = (
                self.columns[data, 0, :, 0] if len(self.columns) > 1 else self.columns[0, :, :, 0].expand(len(x), -1)
            )
            return mapped(lambda *parts: torch.stack(parts), *map(at, x, targets))

        return over_points(flat, x, self.data_sets.expand(len(x)) if data is None else data)


def _total[Result: Tensors](term: Callable[[Piece], Result], pieces: tuple[Piece, ...]) -> Result:
    def some(indices: Tensor) -> Result:
        return mapped(lambda *parts: torch.stack(parts), *(term(pieces[index]) for index in indices.tolist()))

    slots, indices = pieces[0].layout.slots, torch.arange(len(pieces), device="cpu")
    terms = in_chunks(some, indices, entries=slots.numel(), threads=slots.device.type == "cpu")
    return mapped(lambda parts: parts.sum(0), terms)


@torch.no_grad()
def drawn_in_turn(pieces: Iterable[Piece], natural: Tensor, known: Tensor, normal: Tensor) -> Tensor:
    """Values (m, k) for the m points that follow the ``known`` ones (n,), from standard normal numbers (m, k).

    Each point is the last of one block, whose other points come before it. The solve is SciPy's, on the host.
    """
    values, means, parts = torch.cat([known, normal[:, 0]]), known.new_zeros(len(known) + len(normal)), []
    for piece in pieces:
        layout, moments = piece.layout, piece.moments(natural)
        conditional, real = Conditional(piece, moments, values), layout.members < len(layout.points)
        if conditional.log_density.isinf():
            raise ModelError("The covariance to draw from is not positive definite. Raise the model's least noise.")
        means[layout.points], columns = moments.mean, layout.vectors(layout.points)
        parts.append((conditional.solved[:, 0][real], columns[:, -1:].expand_as(columns)[real], columns[real]))
    weights, rows, places = (torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True))
    whitening = scipy.sparse.csc_array((weights, (rows - len(known), places)), shape=(len(normal), len(values)))
    explained = whitening[:, : len(known)] @ (known - means[: len(known)]).cpu().numpy()
    centred = scipy.sparse.linalg.spsolve_triangular(
        whitening[:, len(known) :], normal.cpu().numpy() - explained[:, None]
    )
    return means[len(known) :, None] + torch.from_numpy(centred).to(means)
