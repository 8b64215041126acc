"""A function of parameters and inputs, recorded once and replayed for many designs.

The steps that depend on the inputs alone, such as squared differences, run once for each design.
"""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchbvm.model.recorder import Recording, Unrecordable, record
from torchbvm.model.routes import Rewrite, agree
from torchbvm.model.tape import Step, compiled, depending_on, leaves
from torchbvm.numerics.batching import in_chunks

type Outputs = tuple[Tensor, ...]


class ManyDesigns:
    """``function(point, *inputs)`` takes one point (p,) and one design. The rest is as for `Router`."""

    def __init__(
        self,
        function: Callable[..., Outputs],
        points: Tensor,
        inputs: tuple[Tensor, ...],
        finish: Callable[..., Outputs] = lambda *outputs: outputs,
        rewrite: Rewrite | None = None,
    ) -> None:
        """It is recorded at the first of two ``points`` (2, p), and checked at the other."""
        self._function, self._plain_finish, self._point, self._inputs = function, finish, points[1], inputs
        self._first, self._rewrite = points[0], rewrite

    def on(self, designs: tuple[Tensor, ...]) -> Callable[[Tensor, Tensor], Outputs]:
        """For inputs with a first axis of D: a function of points (B, p) and of the index (B,) of each one's design.

        Raises `Unrecordable` if the recording does not hold for them all.
        """
        if isinstance(self._parts, Exception):
            raise Unrecordable from self._parts
        prepare, evaluate, finish, entries = self._parts
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # vmap warns, once, about each operation that it has to loop over
            holds, *prepared = in_chunks(prepare, *designs, entries=entries)

            def function(points: Tensor, data: Tensor) -> Outputs:
                return finish(*evaluate(points, *(part[data] for part in prepared)))

            direct = (value[None] for value in self._function(self._point, *(x[-1] for x in designs)))
            last = self._point.new_tensor([len(holds) - 1], dtype=torch.long)
            if not (holds.all() and agree(function(self._point[None], last), self._plain_finish(*direct), 1e-7)):
                raise Unrecordable("its recording does not hold for other inputs")
        return function

    @functools.cached_property
    def _parts(self) -> tuple[Callable[..., Outputs], Callable[..., Outputs], Callable[..., Outputs], int] | Exception:
        try:
            recording, finish = record(self._function, self._first.clone(), *map(torch.clone, self._inputs)), None
            if self._rewrite is not None:
                recording, finish = self._rewrite(recording)
            prepare, evaluate = staged(recording, recording.outputs)
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                evaluate(self._point[None], *prepare(*(x[None] for x in self._inputs))[1:])
        except Exception as error:  # whatever stopped the recording, each design can still have its own
            return error
        rows, columns = self._inputs[0].shape[-2:]
        return prepare, evaluate, finish or self._plain_finish, rows * rows * columns


def staged(
    recording: Recording, outputs: Sequence[Step | Tensor], shared: bool = False
) -> tuple[Callable[..., Outputs], Callable[..., Outputs]]:
    """Two batched functions: of the inputs, and of the points and all but the first of what that gave.

    That first says whether the recording holds. With ``shared``, one point (p,) serves all the inputs.
    """
    point, *inputs = recording.sources
    varying = depending_on(point, (outputs, recording.guard))
    if recording.guard in varying:
        raise Unrecordable("its Python code reads the values of the parameters")
    used = leaves([outputs, *((step.args, step.kwargs) for step in varying)], Step)
    handed = sorted(set(used) - varying, key=lambda step: step.created)
    handed = handed or inputs[:1]  # so that there is a batch, even if nothing depends on the inputs
    holds = recording.guard or torch.ones((), dtype=torch.bool, device="cpu")
    prepare, evaluate = compiled(inputs, [holds, *handed]), compiled([point, *handed], outputs)
    return torch.vmap(prepare), torch.vmap(evaluate, (None if shared else 0, *[0] * len(handed)))
