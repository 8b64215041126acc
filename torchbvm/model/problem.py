"""A model, together with the question that is asked about it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal

from torchbvm.errors import ArgumentError
from torchbvm.model.contrasts import Coefficients, Contrasts, contrasts_of
from torchbvm.model.coordinates import Choice, Coordinates
from torchbvm.model.live import LiveModel
from torchbvm.model.moments import batched_moments
from torchbvm.model.priors import Box, Priors
from torchbvm.model.private_copy import isolated_copy
from torchbvm.model.rows import excerpt
from torchbvm.model.scales import Scales
from torchbvm.model.truth import Law, Truth
from torchbvm.model.vecchia import Approximation, Vecchia, refuse_dense
from torchbvm.numerics.conversion import as_numbers
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.likelihood import Likelihood


class Options(NamedTuple):
    """The arguments that follow the model."""

    coordinates: Choice
    prior: dict[str, Box | Distribution]
    fixed: list[str]
    likelihood: str | Vecchia
    device: torch.device | str | None


class Problem:
    """The exact likelihood and the prior of a GPyTorch or BoTorch model's free parameters.

    The model is copied: it is never changed, and later changes to it do not reach the problem.

    Args:
        model: any ``gpytorch.models.ExactGP`` with its training data.
        coordinates: ``"log"`` takes the logarithm of each positive parameter, ``"natural"`` leaves the parameters
            as GPyTorch shows them, and ``"precision"`` uses 1 / lengthscale². `Powers`, or a dictionary of them,
            raise positive parameters to any powers.
        prior: a `Box`, or a distribution of the natural value, for each name. Any other parameter keeps its
            registered prior, or else gets a flat one on a wide box scaled to the data.
        fixed: names of elements, tensors or modules to hold at their current values.
        likelihood: ``"ml"`` is the full Gaussian likelihood. ``"reml"`` is the restricted one, which integrates out the
            coefficients of a linear mean, so that they are not among the `names`. `Vecchia` approximates the full one.
        device: where to compute; by default, where the model is.

    Attributes:
        names: the p free parameters, in the order of ``model.named_parameters()``.
        theta: (p,) the model's current values, in the coordinates.
        route: how the model is evaluated, in words.
        model_name, observations, likelihood: the model's class, how many targets it has, and the choice made above.
    """

    names: tuple[str, ...]
    device: torch.device
    live: LiveModel
    full_likelihood: Likelihood  # of natural values, and of all the observations
    natural_likelihood: Likelihood  # the one in force: under REML, that of the contrasts

    @autograd_available()
    def __init__(
        self,
        model: Any,
        coordinates: Choice = "log",
        prior: Mapping[str, Box | Distribution] | None = None,
        fixed: Iterable[str] = (),
        likelihood: str | Vecchia = "ml",
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(likelihood, Vecchia) and likelihood not in ("ml", "reml"):
            raise ArgumentError(f'Unknown likelihood {likelihood!r}. Choose "ml", "reml" or torchbvm.Vecchia().')
        if not isinstance(prior, Mapping | None):
            raise ArgumentError('prior= takes a dictionary, such as {"likelihood.noise": torchbvm.Box(1e-4, 1)}.')
        fixed = list(as_names(fixed))
        self.contrasts: Contrasts | None = None
        if likelihood == "reml":
            self.contrasts = contrasts_of(Problem(model, "log", None, fixed, "ml", device), prior or {})
        held = [*fixed, *(self.contrasts.names if self.contrasts else ())]
        self.live = live = LiveModel(model, held, _device(device), excerpt if isinstance(likelihood, Vecchia) else None)
        self.original = isolated_copy(model)
        self.options = Options(coordinates, dict(prior or {}), fixed, likelihood, device)
        live.share_random_features(self.original)
        self.names = tuple(live.parameters.names)
        self.device = live.parameters.current.device
        self.model_name, self.observations, self.likelihood = type(model).__name__, live.observations.count, likelihood
        self.coordinates = Coordinates(coordinates, live.parameters)
        self.theta = self.coordinates.from_natural(live.parameters.current)

        # The user's values may be far off scale, where a wrong recording could pass for a right one.
        scales = Scales(live)
        points, columns = scales.near_typical(3), live.observations.columns
        moments, self.route = batched_moments(live, points[0], points[1:])
        self.full_likelihood = Likelihood(moments, columns[None], columns.shape[-1])
        self.scales, self.priors = scales, self.probed(scales, columns)
        self.natural_likelihood = self.restricted(self.full_likelihood)
        self.designs = live.model.train_inputs[0][None]
        self.memory: dict[str, Any] = {}  # results that depend on nothing but the problem, for each data set
        self.approximation: Approximation | None = None
        if isinstance(likelihood, Vecchia):  # so far, this has been the exact problem of a few rows
            self.approximation = Approximation(likelihood, model, self.replaced())
            self.natural_likelihood = self.full_likelihood = self.approximation.likelihood()
            self.observations = len(self.approximation.x)

    def log_likelihood(self, theta: Tensor) -> Tensor:
        """(..., p) to (...): exact, without priors, not divided by n, and differentiable.

        It is -inf where the covariance is not numerically positive definite.
        """
        return self._over_points(self.natural_likelihood.differentiable_value, theta)

    def log_prior(self, theta: Tensor) -> Tensor:
        """(..., p) to (...): the prior density of theta in the coordinates, and -inf outside Θ."""

        def log_prior(natural: Tensor) -> Tensor:
            lower, upper = self.priors.support
            inside = ((natural >= lower - 1e-12 * lower.abs()) & (natural <= upper + 1e-12 * upper.abs())).all(-1)
            density = self.priors.log_density(natural) - self.coordinates.log_slope(natural).sum(-1)
            return density.where(inside & ~density.isnan(), -torch.inf)

        return self._over_points(log_prior, theta)

    def moments(self, theta: Tensor) -> Moments:
        """(..., p) to the targets' mean (..., b, n) and covariance (..., b, n, n), in b independent blocks."""
        natural = self.to_natural(theta)
        moments = self.natural_likelihood.moments(natural.reshape(-1, len(self.names)))
        return Moments(*(part.reshape(*natural.shape[:-1], *part.shape[1:]) for part in moments))

    def to_natural(self, theta: Tensor) -> Tensor:
        """(..., p) in the coordinates to (..., p) as GPyTorch shows them."""
        return self.coordinates.to_natural(self.checked(theta))

    def from_natural(self, natural: Tensor) -> Tensor:
        """The inverse of `to_natural`."""
        return self.coordinates.from_natural(self.checked(natural))

    def moves(self, natural: Tensor) -> Tensor:
        """(..., p): a change of theta that is large but not wild, at these natural values."""
        return self.scales.moves(natural) * self.coordinates.log_slope(natural).exp()

    def checked(self, theta: Any) -> Tensor:
        """Points (..., p) as a float64 tensor on the problem's device."""
        theta = as_numbers(theta, "theta", self.device)
        if theta.shape[-1:] != (len(self.names),):
            raise ArgumentError(
                f"theta has shape {tuple(theta.shape)}, but its last axis must hold the {len(self.names)} "
                f"parameters {', '.join(self.names)}."
            )
        return theta

    @autograd_available()
    def expected_likelihood(self, truth: Any | MultivariateNormal) -> Likelihood:
        """The log likelihood of natural values, averaged over data drawn from ``truth``."""
        self.require_exact()
        return replace(self.natural_likelihood, columns=self.restricted(Truth(truth, self.live).law()).columns())

    @autograd_available()
    def model_at(self, natural: Tensor) -> Any:
        """A copy of the user's model, in its own dtype, device and mode, with these natural values (p,)."""
        natural = self.checked(natural).detach()
        if natural.dim() > 1 or not natural.isfinite().all():
            raise ArgumentError(f"A model holds one finite value for each parameter, not {natural}.")
        if self.contrasts:
            return self.contrasts.free.model_at(self.contrasts.completed(natural)[0])
        model = isolated_copy(self.original)
        was_training = model.training
        self.live.parameters.write_into(model.train(), natural)
        return model.train(was_training)  # BoTorch transforms its inputs here, with the new values

    @autograd_available()
    def mean_coefficients(self, theta: Tensor) -> Coefficients:
        """Those that ``likelihood="reml"`` integrates out, fitted with the other parameters at theta (p,)."""
        if not self.contrasts or self.checked(theta).dim() > 1:
            raise ArgumentError('mean_coefficients takes one point, of a linear mean under likelihood="reml".')
        return self.contrasts.completed(self.to_natural(theta).detach())[1]

    def completed(self, theta: Tensor, normal: Tensor | None = None) -> Tensor:
        """Points (K, p) as natural values. Under REML the mean's k coefficients are put among them.

        Those are their fit, moved by standard ``normal`` (K, k) numbers if they are to be draws from their posterior.
        """
        natural = self.to_natural(theta)
        if not self.contrasts:
            return natural
        if normal is None:
            return torch.stack([self.contrasts.completed(point)[0] for point in natural])
        return torch.stack(list(map(self.contrasts.drawn, natural, normal)))

    @property
    def with_coefficients(self) -> "Problem":
        """Itself or, under REML, the problem in which the mean's coefficients are free."""
        return self.contrasts.free if self.contrasts else self

    @property
    def exact_part(self) -> "Problem":
        """Itself or, under the Vecchia likelihood, the exact problem of a few hundred of its rows."""
        return self.approximation.exact if self.approximation else self

    def require_exact(self) -> None:
        if self.approximation:
            refuse_dense()

    def restricted[Whole: (Likelihood, Law)](self, whole: Whole) -> Whole:
        """What the problem's likelihood sees of something that describes all the observations."""
        if not self.contrasts:
            return whole
        return self.contrasts.law(whole) if isinstance(whole, Law) else self.contrasts.likelihood(whole)

    @property
    def data_sets(self) -> int:
        """One, but for a study's problems. Only the likelihood, the designs and the memory know of the others."""
        return len(self.natural_likelihood.columns)

    def probed(self, scales: Scales, columns: Tensor) -> Priors:
        """Completes the scales from targets (b, n, k), and gives the priors that follow."""
        scales.probe(self.full_likelihood.moments, self.contrasts.detrended(columns) if self.contrasts else columns)
        return Priors(self.live, scales, Coordinates(self.coordinates.base, self.live.parameters), self.options.prior)

    def replaced(self, **attributes: Any) -> "Problem":
        """A shallow copy, which by default remembers nothing."""
        other = object.__new__(Problem)
        vars(other).update(vars(self), **{"memory": {}} | attributes)
        return other

    def _over_points(self, function: Callable[[Tensor], Tensor], theta: Tensor) -> Tensor:
        natural = self.to_natural(theta)
        flat = natural.reshape(-1, len(self.names))
        return (function(flat) if len(flat) else flat.sum(-1)).reshape(natural.shape[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        """A recording cannot be pickled, so another process makes its own."""
        return Problem, (self.original, *self.options)

    def __repr__(self) -> str:
        return (
            f"Problem({self.model_name}, n={self.observations}, p={len(self.names)}, "
            f"coordinates={self.coordinates.name!r}, route={self.route!r})"
        )


def as_problem(given: Any) -> Problem:
    """Of a model, or of any result that holds its problem."""
    found = given if isinstance(given, torch.nn.Module) else getattr(given, "problem", given)
    return found if isinstance(found, Problem) else Problem(given)


def as_names(fixed: Iterable[str] | None) -> Iterable[str]:
    if isinstance(fixed, Iterable) and not isinstance(fixed, str | Tensor):
        return fixed
    return [] if fixed is None else [fixed]  # type: ignore[list-item]


def _device(device: torch.device | str | None) -> torch.device | None:
    try:
        return None if device is None else torch.ones(1, dtype=torch.float64, device=device).nonzero().device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ArgumentError(
            f"Cannot compute in float64 on {device!r}: {error}. Choose the CPU or a CUDA device."
        ) from error
