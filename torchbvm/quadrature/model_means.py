"""The integrals of a whole model's covariance and mean function: in closed form, if it turns out to have one."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import gpytorch
import torch
from torch import Tensor

from torchbvm.model.covariance import ModelPrior
from torchbvm.model.substitutes import dense
from torchbvm.quadrature.embedding import Embedding, embedding, from_points
from torchbvm.quadrature.forms import form_of, has_closed_form
from torchbvm.quadrature.measures import Measure

_AFFINE_MEANS = (gpytorch.means.ZeroMean, gpytorch.means.ConstantMean, gpytorch.means.LinearMean)
_FIRST_PROBES, _LATER_PROBES, _BLOCK = 2048, 32, 256


class ModelMeans:
    """For a model as `ModelPrior` takes it, with the parameters that it holds at the time, and nodes (n, d)."""

    def __init__(self, model: Any, measure: Measure, nodes: Tensor) -> None:
        self._model, self._prior, self._measure, self._nodes = model, ModelPrior(model), measure, nodes
        # The first match is checked all over the measure. Later ones differ only in their parameters.
        self._probes = torch.cat([measure.outskirts(_FIRST_PROBES), nodes])

    def computed(self) -> tuple[Embedding, Tensor]:
        """The kernel means, and each stream's integral of the mean function.

        The model may turn out to be one of its kernels, and one of its means, after an affine map of the inputs. Those
        may have a closed form, and cost far less than the whole model even if not.
        """
        matrix, offset = self._affine_map()
        blocks = [(x, x @ matrix + offset) for x in self._probes.tensor_split(1 + len(self._probes) // _BLOCK)]
        parts = list(self._model.children())
        kernel = _first(
            (part for part in parts if isinstance(part, gpytorch.kernels.Kernel)),
            lambda part: all(_same(dense(part(moved[1:], moved)), self._prior.joint(x)[1:]) for x, moved in blocks),
        )
        mean = _first(
            (part for part in parts if type(part) in _AFFINE_MEANS),
            lambda part: all(_same(part(moved), self._prior.mean(x)) for x, moved in blocks),
        )
        if kernel and mean:
            self._probes = self._probes[:_LATER_PROBES]

        def levels(streams: Tensor) -> Tensor:
            points = streams.flatten(0, 1)
            return (mean(points @ matrix + offset) if mean else self._prior.mean(points)).view(len(streams), -1).mean(0)

        def covariance(first: Tensor, second: Tensor) -> Tensor:
            return dense(kernel(first, second))

        measure, nodes = self._measure.mapped(matrix, offset), self._nodes @ matrix + offset
        if kernel and measure and has_closed_form(form := form_of(kernel, nodes.shape[1]), measure):
            level = levels(self._measure.mean[None, None] if mean else self._measure.streams())
            return embedding(form, covariance, measure, nodes), level
        streams = self._measure.streams()
        if kernel:
            return from_points(covariance, streams @ matrix + offset, nodes), levels(streams)
        return from_points(self._prior, streams, self._nodes), levels(streams)

    def _affine_map(self) -> tuple[Tensor, Tensor]:
        """BoTorch's input transform as x @ matrix + offset, if it is that. `computed` finds out."""
        centre, steps = self._measure.mean, self._measure.covariance.diagonal().sqrt().clamp_min(1e-300)
        points = torch.cat([centre[None], centre + steps.diag()])
        moved = self._model.transform_inputs(points) if hasattr(self._model, "transform_inputs") else points
        matrix = ((moved[1:] - moved[0]) / (points[1:] - centre).diagonal()[:, None]).nan_to_num(0.0)
        return matrix, moved[0] - centre @ matrix


def _first(parts: Iterable[Any], matches: Callable[[Any], bool]) -> Any:
    for part in parts:
        with contextlib.suppress(RuntimeError, IndexError):  # it acts on features, or on one set of points only
            if matches(part):
                return part
    return None


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-7, 1e-200)
