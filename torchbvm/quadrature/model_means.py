"""The integrals of a whole model's covariance and mean function: in closed form, if it turns out to have one."""

from collections.abc import Callable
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
        # The first closed form is checked all over the measure. Later ones differ only in their parameters.
        self._probes = torch.cat([measure.outskirts(_FIRST_PROBES), nodes])

    def computed(self) -> tuple[Embedding, Tensor]:
        """The kernel means, and each stream's integral of the mean function."""
        return self._closed_form() or (from_points(self._prior, self._measure.streams(), self._nodes), self._levels())

    def _levels(self) -> Tensor:
        points = self._measure.streams()
        return self._prior.mean(points.flatten(0, 1)).view(points.shape[:2]).mean(0)

    def _closed_form(self) -> tuple[Embedding, Tensor] | None:
        """If the model is one of its kernels after an affine map of the inputs."""
        matrix, offset = self._affine_map()
        measure, two = self._measure.mapped(matrix, offset), self._probes[:2] @ matrix + offset
        parts = list(self._model.children())

        def matches(part: Any, own: Callable[[Tensor], Tensor]) -> bool:
            return all(_same(dense(part(x @ matrix + offset)), own(x)) for x in self._probes.split(_BLOCK))

        for kernel in (part for part in parts if isinstance(part, gpytorch.kernels.Kernel) and _takes(part, two)):
            form = form_of(kernel, matrix.shape[1])
            if not (measure and has_closed_form(form, measure) and matches(kernel, self._prior.joint)):
                continue
            found = embedding(form, self._prior, measure, self._nodes @ matrix + offset)
            means = (part for part in parts if type(part) in _AFFINE_MEANS and _takes(part, two))
            if not any(matches(mean, self._prior.mean) for mean in means):
                return found, self._levels()
            self._probes = self._probes[:_LATER_PROBES]
            return found, self._prior.mean(self._measure.mean[None])
        return None

    def _affine_map(self) -> tuple[Tensor, Tensor]:
        """BoTorch's input transform as x @ matrix + offset, if it is that. `_closed_form` finds out."""
        centre, steps = self._measure.mean, self._measure.covariance.diagonal().sqrt().clamp_min(1e-300)
        points = torch.cat([centre[None], centre + steps.diag()])
        moved = self._model.transform_inputs(points) if hasattr(self._model, "transform_inputs") else points
        matrix = ((moved[1:] - moved[0]) / (points[1:] - centre).diagonal()[:, None]).nan_to_num(0.0)
        return matrix, moved[0] - centre @ matrix


def _takes(module: Any, points: Tensor) -> bool:
    try:
        module(points)
    except (RuntimeError, IndexError):  # it acts on features, not on the inputs
        return False
    return True


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, 1e-7, 1e-200)
