"""The user's model, recorded on two points and replayed for any number of pairs."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.live import LiveModel
from torchbvm.model.many_designs import staged
from torchbvm.model.recorder import Unrecordable, record
from torchbvm.model.routes import agree
from torchbvm.model.tape import depending_on
from torchbvm.model.triangle import entry

type Replay = Callable[[Tensor], tuple[Tensor, ...]]  # of natural values (p,)

_CHECKED_ROWS = 24
_RUNGS = 120  # four to an octave


class Pairs:
    """What depends on the inputs alone, such as squared differences, is computed once for each pair."""

    def __init__(self, model: Any, fixed: Iterable[str], many: LiveModel, points: Tensor) -> None:
        """It is recorded at the first of two ``points`` (2, p), and checked at the other against the ``many`` rows."""
        two = LiveModel(model, fixed, many.device, lambda _: many.rows[[0, -1]], fixed_noise=False)
        try:
            recording = record(two, points[0].clone(), two.model.train_inputs[0].clone())
            mean, matrix, noise = recording.outputs
            varying = depending_on(recording.sources[0], matrix)
            self._pair = staged(recording, [entry(matrix, 2, many.device, varying)], shared=True)
            self._point = staged(recording, [mean, entry(matrix, 0, many.device, varying), noise], shared=True)
            self._require_same(many, points[1])
        except (Unrecordable, RuntimeError) as error:
            reason = error if isinstance(error, Unrecordable) else "its operations do not take a batch"
            raise ModelError(
                f"The Vecchia likelihood cannot evaluate this model two points at a time, because {reason}. Write its "
                "kernel and mean in torch alone, with any scaling of the inputs fixed beforehand."
            ) from error

    def covariances(self, x: Tensor) -> Replay:
        """For pairs (P, 2, d): each one's covariance (P,)."""
        return _replay(*self._pair, x)

    def points(self, x: Tensor) -> Replay:
        """For points (U, d): their means, their latent variances, and the noise that is not fixed; each (U,)."""
        return _replay(*self._point, x[:, None].expand(-1, 2, -1))

    @torch.no_grad()
    def units(self, natural: Tensor, x: Tensor, share: float) -> Tensor:
        """(d,): for each column of x (n, d), the step over which the function changes as much as along any other.

        They are in proportion to a stationary kernel's lengthscales, after any transform of the inputs. Otherwise they
        suit steps of about this ``share`` of the columns' ranges.
        """
        lowest, highest = x.aminmax(dim=0)
        # Rungs at fixed powers of two, so that rounding on another device changes no neighbours.
        top = (4 * (highest - lowest).clamp_min(1e-300).log2()).floor()
        steps = ((top[:, None] + torch.arange(-_RUNGS, 1, device=x.device)) / 4).exp2()
        moved = torch.ones_like(lowest).diag().bool()[:, None]
        starts = torch.where(moved, lowest, x[0]).expand(-1, steps.shape[1], -1)
        pairs = torch.stack([starts, starts + moved * steps[..., None]], -2).flatten(0, 1)
        variances = self.points(pairs.flatten(0, 1))(natural)[1].view(-1, 2).mean(1)
        variogram = (variances - self.covariances(pairs)(natural)[0]).view_as(steps).cummax(1).values
        level = 0.7 * variogram.where(steps <= share * steps[:, -1:], 0.0).amax()
        # A column that never gets there is taken to go on as a smooth function's does.
        beyond = steps[:, -1] * ((level / variogram[:, -1].clamp_min(0)).log2() * 2).round().div(4).exp2()
        units = steps.where(variogram >= level, torch.inf).amin(1).where(variogram[:, -1] >= level, beyond)
        return units.where(highest > lowest, torch.inf) if level > 0 else torch.ones_like(units)

    def _require_same(self, many: LiveModel, natural: Tensor) -> None:
        with torch.no_grad():
            mean, matrix, noise = (part[0, :_CHECKED_ROWS] for part in many(natural))
            x, fixed = many.model.train_inputs[0][:_CHECKED_ROWS], many.data.noise
            pairs = torch.tril_indices(len(x), len(x), -1, device=x.device)
            ours, variances, learned = self.points(x)(natural)
            found = ours, variances + learned + (0 if fixed is None else fixed[many.rows[: len(x)]])
            covariances = self.covariances(x[pairs.T])(natural)
        if not agree(found + covariances, (mean, matrix.diagonal() + noise, matrix[*pairs]), 1e-7):
            raise Unrecordable("what it says about two inputs depends on the others")


def _replay(prepare: Callable[..., Any], evaluate: Callable[..., Any], x: Tensor) -> Replay:
    with warnings.catch_warnings(action="ignore"):  # vmap warns, once, about each operation that it has to loop over
        holds, *prepared = prepare(x)
    if not holds.all():
        raise ModelError("The model's code takes different branches for different inputs. Use torch.where in it.")
    return functools.partial(_first_of_each, evaluate, [part.contiguous() for part in prepared], len(x))


def _first_of_each(
    evaluate: Callable[..., Any], prepared: list[Tensor], count: int, natural: Tensor
) -> tuple[Tensor, ...]:
    return tuple(output.reshape(count, -1)[:, 0] for output in evaluate(natural, *prepared))
