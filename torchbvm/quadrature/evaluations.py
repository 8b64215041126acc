"""A user's function, and the record of its evaluations, which no failure may lose."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbvm.errors import IntegrandError
from torchbvm.quadrature.points import informative

_GO_ON = "go on with start=(error.nodes, error.values)."


class Evaluations:
    def __init__(self, function: Callable[[Tensor], Any], nodes: Tensor, values: Tensor) -> None:
        rows = informative(nodes, values) if len(nodes) else slice(None)
        self._function, self.nodes, self.values = function, nodes[rows], values[rows]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever is raised inside carries them, Ctrl-C included."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, IntegrandError):
                vars(error).update(nodes=self.nodes, values=self.values)
                error.add_note(f"This error holds the {len(self.nodes)} evaluations so far. You can {_GO_ON}")
            raise

    def add(self, nodes: Tensor) -> None:
        if not len(nodes):
            return
        try:
            returned = self._function(nodes.clone())
        except Exception as error:
            raise self._failure(f"raised {error!r} on points of shape {tuple(nodes.shape)}") from error
        values = _as_values(returned, nodes)
        if values is None:
            found = f"the shape {tuple(returned.shape)}" if hasattr(returned, "shape") else f"{returned!r:.60}"
            wanted = f"real numbers of shape ({len(nodes)},) for points of shape {tuple(nodes.shape)}"
            raise self._failure(f"must give {wanted}, but gave {found}", returned)
        finite = values.isfinite()
        self.nodes, self.values = torch.cat([self.nodes, nodes[finite]]), torch.cat([self.values, values[finite]])
        if not finite.all():
            raise self._failure(f"gave {values[~finite][0]} at {nodes[~finite][0].tolist()}", returned)

    def _failure(self, what: str, returned: Any = None) -> IntegrandError:
        return IntegrandError(
            f"The integrand {what}. This error's nodes and values hold the {len(self.nodes)} good evaluations so far. "
            f"Mend the function, and {_GO_ON}",
            self.nodes,
            self.values,
            returned,
        )


def _as_values(returned: Any, nodes: Tensor) -> Tensor | None:
    try:
        values = returned.detach() if isinstance(returned, Tensor) else torch.tensor(np.asarray(returned), device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
    return (
        values.to(nodes).flatten()
        if values.shape in ((len(nodes),), (len(nodes), 1)) and not values.is_complex()
        else None
    )
