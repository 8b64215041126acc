"""Where a simulated data set's inputs lie."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.model.problem import Problem
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.sobol import random_shifts, sobol_points

type Rule = str | Callable[[int, torch.Generator], Tensor | tuple[Tensor, ...]]

_NAMED = ("uniform", "sobol", "expanding")
_GIVE_FUNCTION = "Give design= a function of n and a torch.Generator that returns the inputs."


@dataclass(frozen=True)
class Design:
    """``own`` are the model's training inputs, on the CPU. Without a ``rule`` they are kept."""

    own: tuple[Tensor, ...]
    rule: Rule | None

    @staticmethod
    def of(problem: Problem, rule: Rule | None) -> "Design":
        return Design(tuple(x.cpu() for x in problem.live.model.train_inputs), rule)

    @property
    def rows(self) -> int:
        return self.own[0].shape[-2]

    def __post_init__(self) -> None:
        if self.rule is None or callable(self.rule):
            return
        if not (isinstance(self.rule, str) and self.rule in _NAMED):
            raise ArgumentError(f"design= takes one of {', '.join(_NAMED)} or a function, not {self.rule!r:.80}.")
        x, *others = self.own
        if others or x.dim() != 2:
            raise ArgumentError(f"The model has several inputs, or a batch of them. {_GIVE_FUNCTION}")
        for index, column in enumerate(x.T):
            if 1 < len(column.unique()) <= len(column) / 2 and column.equal(column.round()):
                raise ArgumentError(
                    f"Column {index} of the inputs holds repeated whole numbers, as tasks and categories do, so a "
                    f"{self.rule} design does not suit it. {_GIVE_FUNCTION}"
                )

    def inputs(self, size: int, seeds: Sequence[int]) -> tuple[Tensor, ...]:
        """Shaped as the model's own, with ``size`` rows."""
        if self.rule is None:
            return self.own
        entropy = np.random.default_rng(seeds)
        generator = new_generator(int(entropy.integers(2**32)))
        if callable(self.rule):
            return self._checked(self.rule(size, generator), size)
        (x,) = self.own
        rows, columns = x.shape
        if self.rule == "sobol":
            unit = sobol_points(random_shifts(generator, (1, columns), "cpu"), size)[:, 0]
        else:
            unit = torch.from_numpy(entropy.random((size, columns)))
        lower, upper = x.double().aminmax(dim=0)
        if self.rule == "expanding":
            unit = unit * (size / rows) ** (1 / max(1, int((upper > lower).sum())))
        return (lower + (upper - lower) * unit.to(lower),)

    def _checked(self, made: object, size: int) -> tuple[Tensor, ...]:
        parts = made if isinstance(made, tuple) else (made,)
        if all(isinstance(x, Tensor) for x in parts):
            parts = tuple(x[:, None] if x.dim() == 1 else x for x in parts)
        wanted = [(*x.shape[:-2], size, x.shape[-1]) for x in self.own]
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]
        if found != wanted:
            raise ArgumentError(f"For n = {size} the design gave {found}. It must give tensors of shapes {wanted}.")
        if not all(x.isfinite().all() for x in parts):
            raise ArgumentError(f"For n = {size} the design gave NaN or infinite inputs. It must give finite ones.")
        return tuple(x.detach().to(own) for x, own in zip(parts, self.own, strict=True))


def checked_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    listed = tuple(sizes.tolist() if isinstance(sizes, Tensor | np.ndarray) else sizes) if np.iterable(sizes) else ()
    for size in listed:
        require_count("Each of the sizes", size, 2)
    if not 0 < len(listed) == len(set(listed)):
        raise ArgumentError(f"sizes= takes a list of different integers, such as [20, 50, 100], not {sizes!r:.80}.")
    return listed
