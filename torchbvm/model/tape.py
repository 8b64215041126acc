"""A computation as a graph of plain tensor operations, and its translation into a callable."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

_clock = itertools.count()


@dataclass(eq=False)
class Step:
    """One operation. Its arguments hold other steps, constant tensors and Python values. An input has no operation."""

    operation: Callable[..., Any] | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: torch.Size = field(default_factory=torch.Size)
    created: int = field(default_factory=lambda: next(_clock))


def leaves(structure: Any, kind: type) -> list[Any]:
    """The objects of one type in nested tuples, lists and dictionaries."""
    found: list[Any] = []
    map_aggregate(structure, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def needed_for(outputs: Any, given: Collection[Step] = ()) -> list[Step]:
    """The steps that lead from the ``given`` ones to the outputs, in an order in which they can run."""
    seen, pending = set(given), leaves(outputs, Step)
    while pending:
        step = pending.pop()
        if step not in seen:
            seen.add(step)
            pending += leaves((step.args, step.kwargs), Step)
    return sorted(seen.difference(given), key=lambda step: step.created)


def depending_on(source: Step, outputs: Any) -> set[Step]:
    """It, and those of the steps needed for the outputs that change with it."""
    found = {source}
    for step in needed_for(outputs):
        if not found.isdisjoint(leaves((step.args, step.kwargs), Step)):
            found.add(step)
    return found


def replay(steps: Sequence[Step], inputs: dict[Step, Any], outputs: Any, constant: Callable[[Tensor], Any]) -> Any:
    """Runs the steps on ``inputs``, which may be tensors or ``fx`` proxies."""
    values = dict(inputs)

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Step):
            return values[leaf]
        return constant(leaf) if isinstance(leaf, Tensor) else leaf

    for step in steps:
        if step.operation is not None:
            args, kwargs = map_aggregate((step.args, step.kwargs), resolve)
            values[step] = _apply(step.operation, args, kwargs)
    return map_aggregate(outputs, resolve)


def _apply(operation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    nodes = leaves((args, kwargs), fx.Node)
    return nodes[0].graph.call_function(operation, args, kwargs) if nodes else operation(*args, **kwargs)


def compiled(sources: Sequence[Step], outputs: Sequence[Step | Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """Straight-line Python for the outputs, which frees each temporary after its last use."""
    graph, constants = fx.Graph(), {}

    def attribute(tensor: Tensor) -> fx.Node:
        name = f"constant_{id(tensor)}"
        constants[name] = tensor
        return graph.get_attr(name)

    inputs = {source: graph.placeholder(f"source_{number}") for number, source in enumerate(sources)}
    graph.output(replay(needed_for(outputs, sources), inputs, tuple(outputs), attribute))
    return fx.GraphModule(constants, graph).forward
