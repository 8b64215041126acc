"""The data sets of a simulation study, in batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.model.designs import Design
from torchbvm.model.many_designs import ManyDesigns
from torchbvm.model.moments import moments_on, recorded_for_designs
from torchbvm.model.other_data import same_inputs
from torchbvm.model.problem import Problem
from torchbvm.model.recorder import Unrecordable
from torchbvm.model.truth import Truth, require_model_as_truth
from torchbvm.model.variants import scaled_to, with_data, with_likelihood
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.stacks import select
from torchbvm.studies.data import Source, drawn, model_source

_INPUTS, _TARGETS, SAMPLER, _SCALES = range(4)  # what entropy is for
_PILOTS = 16  # data sets, which the default boxes are scaled to


class Batch(NamedTuple):
    problem: Problem  # with D data sets
    averaged: Likelihood | None  # the expected likelihood under a truth, on each design


class _Template(NamedTuple):
    """The question on one design, before it has any targets."""

    problem: Problem
    truth: Truth | None
    source: Source
    recorded: ManyDesigns


@dataclass(frozen=True)
class Experiment:
    problem: Problem
    design: Design
    fixed_design: bool
    truth: Any  # None for the model itself
    seed: int
    _templates: dict[int, _Template] = field(default_factory=dict, init=False, repr=False, compare=False)  # by size

    def replicate(self, size: int, index: int) -> Problem:
        """One data set, as a user would have it."""
        problem, _, source, _ = self._template(size, index)
        columns = drawn(problem, source, [self.entropy(_TARGETS, size, index)])[0]
        return with_data(self.problem, problem.live.model.train_inputs, problem.live.observations.as_targets(columns))

    def batch(self, size: int, indices: Sequence[int]) -> Batch:
        """Raises `Unrecordable` if they have to be taken one at a time."""
        if size not in self._templates:
            self._templates[size] = self._template(size, 0)
        problem, truth, source, recorded = self._templates[size]
        moments, designs = problem.full_likelihood.moments, None
        if self.design.rule is not None and not self.fixed_design:
            try:
                if problem.route != "recorded" or problem.contrasts:  # which belong to one design
                    raise Unrecordable
                designs = self._designs(size, indices)
                moments = moments_on(recorded, designs)
                source = model_source(moments, problem.live.parameters.current)
            except Unrecordable:
                if len(indices) > 1:
                    raise
                problem, truth, source, _ = self._template(size, indices[0])
                moments, designs = problem.full_likelihood.moments, None

        law = truth and truth.law(designs)
        entropies = (self.entropy(_TARGETS, size, index) for index in indices)
        columns = drawn(problem, (lambda rows: select(law, rows)) if law else source, entropies, designs is None)
        likelihood = problem.restricted(Likelihood(moments, columns, columns.shape[-1], designs is None))
        averaged = replace(likelihood, columns=problem.restricted(law).columns()) if law else None
        return Batch(with_likelihood(problem, likelihood, designs[0] if designs else None), averaged)

    def entropy(self, purpose: int, size: int, index: int) -> list[int]:
        return [self.seed, purpose, size, index]

    def _designs(self, size: int, indices: Sequence[int]) -> tuple[Tensor, ...]:
        each = (self.design.inputs(size, self.entropy(_INPUTS, size, 0 if self.fixed_design else i)) for i in indices)
        return tuple(torch.stack(parts).to(self.problem.device) for parts in zip(*each, strict=True))

    def _template(self, size: int, index: int) -> _Template:
        inputs = select(self._designs(size, [index]), 0)
        if not same_inputs(self.design.own, inputs):
            require_model_as_truth(self.truth)
        problem = with_data(self.problem, inputs)
        truth = None if self.truth is None else Truth(self.truth, problem.live)
        source = model_source(problem.full_likelihood.moments, problem.live.parameters.current)
        source = (lambda _: truth.law()) if truth else source
        pilots = drawn(problem, source, (self.entropy(_SCALES, size, pilot) for pilot in range(_PILOTS)))
        problem = scaled_to(problem, pilots.movedim(0, -1).flatten(2))
        return _Template(problem, truth, source, recorded_for_designs(problem.live, problem.scales.near_typical(2)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the templates, whose recordings cannot be pickled."""
        return Experiment, (self.problem, self.design, self.fixed_design, self.truth, self.seed)
