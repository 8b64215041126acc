"""Record what a function of tensors does, below autograd.

At that level lazy tensors, caches and custom autograd functions have dissolved into plain operations, which can be
batched and differentiated twice. Whatever does not depend on the input is computed once, here.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from torchbvm.model.tape import Step, leaves, replay

aten = torch.ops.aten


class Unrecordable(Exception):
    """A value that depends on the input left torch."""


@dataclass(frozen=True)
class Recording:
    sources: tuple[Step, ...]
    outputs: tuple[Step | Tensor, ...]
    guard: Step | None  # true at the inputs for which the function takes the branches that were recorded


def record(function: Callable[..., tuple[Tensor, ...]], *examples: Tensor) -> Recording:
    with torch.no_grad():
        raw = _Recorder(examples, fold=False)
        with _EscapeDetector(raw), raw:
            results = function(*examples)
        outputs = (*map(raw.step_of, results), *raw.guards)

        # A second pass removes in-place writes, after which it is known what is constant.
        def pure(sources: tuple[Tensor, ...], constants: list[Tensor]) -> tuple[Tensor, ...]:
            inputs = dict(zip(raw.constants, map(torch.clone, constants), strict=True))
            inputs |= zip(raw.sources, sources, strict=True)
            return replay(raw.steps, inputs, outputs, lambda tensor: tensor)

        raw.forget_tensors()
        folded = _Recorder(examples, fold=True)
        with folded:
            values = torch.func.functionalize(pure)(examples, list(raw.constants.values()))
    steps = tuple(map(folded.step_of, values))
    guards = [guard for guard in steps[len(results) :] if isinstance(guard, Step)]
    return Recording(folded.sources, steps[: len(results)], Step(_all, (guards,)) if guards else None)


def common_divisor(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """(a, b, v), if a recording is under way in which the two tensors were made as a / v and b / v."""
    recorder = _get_current_dispatch_mode()
    if not isinstance(recorder, _Recorder):
        return None
    one, other = recorder.step_of(first), recorder.step_of(second)
    if not (isinstance(one, Step) and isinstance(other, Step)):
        return None
    if not (one.operation is other.operation is aten.div.Tensor and _same(one.args[1], other.args[1])):
        return None
    parts = [recorder.tensor_of(step) for step in (one.args[0], other.args[0], one.args[1])]
    return None if any(part is None for part in parts) else tuple(parts)  # type: ignore[return-value]


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, Step) and isinstance(other, Step)):
        return bool(one == other)
    repeated = one.operation is not None and one.operation is other.operation and one.kwargs == other.kwargs
    return one is other or (repeated and len(one.args) == len(other.args) and all(map(_same, one.args, other.args)))


class _Recorder(TorchDispatchMode):
    """With ``fold``, operations on constants run without being recorded, which is right only if nothing mutates."""

    def __init__(self, examples: tuple[Tensor, ...], fold: bool) -> None:
        super().__init__()
        self.sources = tuple(Step(None, shape=example.shape) for example in examples)
        self.steps: list[Step] = []
        self.guards: list[Step] = []
        self.constants: dict[Step, Tensor] = {}
        self._fold = fold
        self._varying = set(self.sources)
        self._tensors = dict(zip(self.sources, examples, strict=True))  # keeps them alive, so their ids stay theirs
        self._steps_by_id = {id(example): source for source, example in self._tensors.items()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first recording imports the whole compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        step_args, step_kwargs = map_aggregate((args, kwargs), self.step_of)
        result = func(*args, **kwargs)
        if _took_default_dtype(result, leaves((args, kwargs), Tensor)):
            # A replay runs under the caller's default dtype, so the dtype must be spelled out.
            if kwargs.get("dtype") is None and any(a.name == "dtype" and a.kwarg_only for a in func._schema.arguments):
                return self.__torch_dispatch__(func, types, args, {**kwargs, "dtype": result.dtype})
            if torch.Tag.pointwise in func.tags and isinstance(args[0], Tensor):
                first = self.__torch_dispatch__(aten._to_copy.default, types, args[:1], {"dtype": result.dtype})
                return self.__torch_dispatch__(func, types, (first, *args[1:]), kwargs)
        parents = leaves((step_args, step_kwargs), Step)
        if self._fold and not parents:
            return result
        step = Step(_REWRITES.get(func) or _without_meta_kernel(func), step_args, dict(step_kwargs))
        if func is aten.copy.default and _interchangeable(*args[:2]):
            step = Step(aten.alias.default, step_args[1:2])
        varying = not self._varying.isdisjoint(parents)
        if func in _DECISIONS:
            self._guard(func, step, result)
        elif isinstance(result, Tensor):
            self._add(step, result, varying)
        elif isinstance(result, tuple | list):
            self.steps.append(step)
            for position, item in enumerate(result):
                self._add(Step(operator.getitem, (step, position)), item, varying)
        elif varying and result is not None:
            raise Unrecordable(f"it calls {func}")
        else:
            self.steps.append(step)
        return result

    def step_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in self._steps_by_id:
            if self._fold:
                return leaf
            step = Step(None)
            self.constants[step] = leaf.detach().clone()  # as it is before any write
            self._add(step, leaf, varying=False)
        return self._steps_by_id[id(leaf)]

    def tensor_of(self, step: Any) -> Tensor | None:
        """The tensor that a step made, unless it has been overwritten since."""
        tensor = self._tensors.get(step)
        return tensor if self._steps_by_id.get(id(tensor)) is step else None

    def varies(self, tensor: Tensor) -> bool:
        return self._steps_by_id.get(id(tensor)) in self._varying

    def forget_tensors(self) -> None:
        self._tensors.clear()

    def _add(self, step: Step, tensor: Tensor | None, varying: bool) -> None:
        if tensor is not None:
            step.shape = tensor.shape
            self.steps.append(step)
            self._steps_by_id[id(tensor)], self._tensors[step] = step, tensor
            if varying:
                self._varying.add(step)

    def _guard(self, func: Any, step: Step, result: Any) -> None:
        if func is aten.equal.default and (_same(*step.args) or step.args[0].shape != step.args[1].shape):
            return
        guard = Step(_DECISIONS[func], (result, *step.args[: 2 if func is aten.equal.default else 1]))
        self.steps.append(guard)
        self.guards.append(guard)


class _EscapeDetector(TorchFunctionMode):
    """These conversions read memory directly, so the recorder would take their results for constants."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__") and self._recorder.varies(args[0]):
            raise Unrecordable(f"it calls {name}() on a value that depends on the parameters")
        return func(*args, **(kwargs or {}))


def _took_default_dtype(result: Any, inputs: list[Tensor]) -> bool:
    floating = isinstance(result, Tensor) and result.is_floating_point()
    return floating and not any(tensor.is_floating_point() or tensor.is_complex() for tensor in inputs)


@functools.cache
def _without_meta_kernel(func: Any) -> Any:
    """An in-place operation as a plain one and a copy. Functionalising many of them imports the compiler."""
    name = func.overloadpacket.__name__
    plain = getattr(aten, name[:-1], None) if name.endswith("_") else None
    if plain is None or torch.Tag.pointwise not in func.tags:
        return func
    return lambda first, *args, **kwargs: first.copy_(plain(first, *args, **kwargs))


def _interchangeable(destination: Tensor, source: Tensor) -> bool:
    return (destination.shape, destination.dtype) == (source.shape, source.dtype) and source.is_contiguous()


def _all(conditions: list[Tensor]) -> Tensor:
    return torch.stack(conditions).all()


def _filled(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(destination.dtype).expand(destination.shape).contiguous()


def _select_scatter(base: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    index %= base.shape[dim]
    return base.slice_scatter(source.unsqueeze(dim), dim, index, index + 1)


def _slice_scatter(
    base: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    end = base.shape[dim] if end is None else min(end, base.shape[dim])
    return base.slice_scatter(source, dim, start, end, step)


# Operations through which Python learns something about a tensor, and the condition for learning the same again.
_DECISIONS: dict[Any, Callable[..., Tensor]] = {
    aten._local_scalar_dense.default: lambda result, tensor: (tensor == result).all(),
    aten.equal.default: lambda result, first, second: (first == second).all() == result,
    aten._linalg_check_errors.default: lambda _, info: (info == 0).all(),
}

# These have no derivative or no batching rule. Under vmap, select_scatter has a wrong gradient, and a slice that
# ends at INT64_MAX overflows.
_REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.copy.default: _filled,
    aten.fill.Tensor: _filled,
    aten.fill.Scalar: torch.full_like,
    aten.select_scatter.default: _select_scatter,
    aten.slice_scatter.default: _slice_scatter,
    aten.detach.default: aten.alias.default,
}
