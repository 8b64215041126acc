"""The default prior: product Matérn kernels of four smoothnesses, with everything unknown integrated out.

The mean and the amplitude go in closed form. Each smoothness is one "data set" to the maximiser and to importance
sampling, which give its lengthscales and its evidence. A `Problem` for each would take ten times as long.
"""

import functools
import math

import torch
from torch import Tensor

from torchbvm.kernels.matern import product_matern
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.conditioning import Conditioning
from torchbvm.numerics.gaussian import Moments
from torchbvm.numerics.likelihood import Likelihood
from torchbvm.numerics.maximiser import Region, Slope, maximise
from torchbvm.numerics.stacks import over_points
from torchbvm.numerics.weighted import resample
from torchbvm.quadrature.embedding import embedding
from torchbvm.quadrature.forms import has_closed_form, product_matern_form
from torchbvm.quadrature.integral import Components, Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.rules import Rule
from torchbvm.samplers.contract import Evaluation, Job, Target
from torchbvm.samplers.importance import Importance
from torchbvm.samplers.landmarks import Landmarks, Patches

SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)

_LOG_MEDIAN, _LOG_SPREAD = math.log(1.5), 1.2  # of a lengthscale's prior, in the measure's standard deviations
_LOG_ODDS = math.log(2)  # of each smoothness against the next, since data cannot rule out a small kink
_CALM = 0.3  # the least wildness, so that no region is given up
_LEAST_FREEDOM = 3.0
_JITTER = 1e-10  # so that smooth kernels have a factor, and a smooth evidence, at every lengthscale
_NEGLIGIBLE = 7.0  # in log evidence
_COMPONENTS, _COSTLY_COMPONENTS = 96, 12


class Family(Target):
    """Given distinct nodes (n, d), and values (n,) that are not all equal. Points are log lengthscales."""

    def __init__(self, measure: Measure, nodes: Tensor, values: Tensor) -> None:
        self._nodes, self._values, self._whitening = nodes, values, measure.whitening()
        self._origin, standard = measure.mean, measure.mapped(self._whitening, -measure.mean @ self._whitening)
        assert standard is not None
        self.measure, self._x = standard, self.standardised(nodes)
        self._distances = _distances(self._x, self._x)
        # Differences from one value do not depend on the mean.
        self._contrasts = ((values[1:] - values[0]) / values.std())[:, None]
        self._numbers = torch.arange(len(SMOOTHNESSES), device=nodes.device)
        self._jitter = torch.full_like(values, _JITTER).diag()
        self.landmarks = self._landmarks()

    def standardised(self, points: Tensor) -> Tensor:
        return (points - self._origin) @ self._whitening

    def best(self) -> tuple[float, Tensor]:
        """The likeliest smoothness, and its lengthscales (d,) for standardised points."""
        peaks = self.landmarks.peaks
        index = int(peaks.log_masses.argmax())
        return SMOOTHNESSES[index], peaks.centres[index, 0].exp()

    def wildness(self, points: Tensor) -> Tensor:
        """(m,): how large the amplitude seems near standardised points (m, d), as a multiple of the usual one."""
        nu, lengthscale = self.best()
        residuals, variances = _left_out(Conditioning.of(self._gram(lengthscale[None], nu)[0]), self._values)
        squares = (residuals.square() / variances).nan_to_num(0.0, 0.0).clamp_min(0)
        nearest = torch.cdist(points, self._x).topk(2, largest=False).indices
        return _CALM + (squares[nearest].mean(1) / squares.mean()).nan_to_num(0.0)

    def sketch(self) -> Integral:
        """From each smoothness's best lengthscales alone. It is quick, and too narrow."""
        peaks = self.landmarks.peaks
        return self._integral(self._numbers, peaks.centres[:, 0], peaks.log_masses[:, 0])

    def integral(self, generator: torch.Generator) -> Integral:
        masses = self.landmarks.peaks.log_masses[:, 0]
        job = Job(self, self._numbers[masses > masses.max() - _NEGLIGIBLE], generator, None, False)
        runs = list(Importance(ess=50, max_evaluations=400 + 100 * self.dimension).run(job))
        numbers = torch.cat([run.data.repeat_interleave(run.points.points.shape[1]) for run in runs])
        points = torch.cat([run.points.points.flatten(0, 1) for run in runs])
        return self._integral(numbers, points, torch.cat([run.points.log_weights[0].flatten() for run in runs]))

    def evaluate(self, u: Tensor, data: Tensor) -> Evaluation:
        def flat(u: Tensor, data: Tensor) -> Tensor:
            return self._profile(u, data)[0] - _LOG_ODDS * data.double()

        log_density = over_points(flat, u, data) + _log_prior(u)
        return Evaluation(log_density, u, torch.zeros_like(log_density))

    def _profile(self, u: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """The log evidence of points (B, d) up to a constant, and the log of their best amplitude."""
        return in_chunks(self._profile_of_chunk, u, data, entries=len(self._x) ** 2)

    def _profile_of_chunk(self, u: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        factor, failed = torch.linalg.cholesky_ex(self._contrast_covariance(u, data))
        count = len(self._contrasts)
        whitened = torch.linalg.solve_triangular(factor, self._contrasts, upper=False)
        log_amplitude = (whitened.square().sum((1, 2)) / count).log()
        value = -0.5 * count * log_amplitude - factor.diagonal(0, -2, -1).log().sum(1)
        return value.where((failed == 0) & value.isfinite(), -math.inf), log_amplitude

    def _contrast_covariance(self, u: Tensor, data: Tensor) -> Tensor:
        parts = []
        indices, counts = data.unique_consecutive(return_counts=True)
        for index, some in zip(indices.tolist(), u.split(counts.tolist()), strict=True):
            parts.append(self._gram(some.exp(), SMOOTHNESSES[index]))
        gram = parts[0] if len(parts) == 1 else torch.cat(parts)
        return gram[:, 1:, 1:] - gram[:, 1:, :1] - (gram[:, :1, 1:] - gram[:, :1, :1])

    def _gram(self, lengthscales: Tensor, nu: float) -> Tensor:
        return product_matern(self._distances, lengthscales[:, None], nu) + self._jitter

    def _landmarks(self) -> Landmarks:
        """The peak for each smoothness, climbed to with the log amplitude as a last coordinate."""
        count, dimension = len(SMOOTHNESSES), self._x.shape[1]

        def moments(x: Tensor, data: Tensor | None = None) -> Moments:
            assert data is not None
            covariance = self._contrast_covariance(x[:, :-1], data) * x[:, -1, None, None].exp()
            return Moments(x.new_zeros(len(x), 1, len(self._contrasts)), covariance[:, None])

        likelihood = Likelihood(moments, self._contrasts.expand(count, 1, -1, -1), 1, one_design=False)
        precision = torch.nn.functional.pad(self._x.new_full((dimension,), _LOG_SPREAD**-2), (0, 1))

        def objective(x: Tensor, data: Tensor) -> Slope:
            value, gradient, curvature = likelihood.slope(x, torch.full_like(precision, 1e-4), data)
            return Slope(
                value + _log_prior(x[:, :-1]), gradient - precision * (x - _LOG_MEDIAN), curvature + precision.diag()
            )

        rungs = self._x.new_tensor([-2.0, -1.0, 0.0, 1.0])
        ladder = _LOG_MEDIAN + _LOG_SPREAD * rungs[:, None].expand(count, -1, dimension)
        values, amplitudes = over_points(self._profile, ladder, self._numbers)
        best = (values + _log_prior(ladder) / dimension).argmax(1)
        starts = torch.cat([ladder, amplitudes[..., None]], -1)[self._numbers, best, None]
        reach = 6 * precision.rsqrt()
        region = Region(_LOG_MEDIAN - reach, _LOG_MEDIAN + reach, precision.rsqrt().clamp_max(3))
        peaks = maximise(objective, starts, region, tolerance=0.05, max_steps=25)
        mixed = peaks.curvature[..., :-1, -1:]
        curvature = peaks.curvature[..., :-1, :-1] - mixed * mixed.mT / peaks.curvature[..., -1:, -1:].clamp_min(1e-300)
        centre, scale = (self._x.new_full((count, dimension), value) for value in (_LOG_MEDIAN, _LOG_SPREAD))
        patches = Patches.laplace(
            peaks.x[..., :-1], peaks.value - _LOG_ODDS * self._numbers[:, None].double(), curvature, scale
        )
        return Landmarks(patches, patches.only(~patches.present), centre, scale)

    def _integral(self, numbers: Tensor, points: Tensor, log_weights: Tensor) -> Integral:
        weights = log_weights.softmax(0)
        exact = has_closed_form(product_matern_form(points[0].exp(), 0.5), self.measure)
        count = _COMPONENTS if exact and len(self._x) <= 256 else _COSTLY_COMPONENTS
        rows, copies = resample(weights, count).unique(return_counts=True)
        parts, entries = [], len(self._x) ** 2 if exact else 2**40  # from points, one kernel at a time
        for index in numbers[rows].unique().tolist():
            own, some = numbers[rows] == index, functools.partial(self._components, SMOOTHNESSES[index], exact)
            lengthscales, own_shares = points[rows[own]].exp(), copies[own].to(weights) / count
            parts.append(in_chunks(some, lengthscales, own_shares, entries=entries, threads=False))
        shares = weights.new_zeros(len(SMOOTHNESSES)).index_add(0, numbers, weights).tolist()
        smoothness = dict(zip(SMOOTHNESSES, shares, strict=True))
        return Integral(self._nodes, self._values, Components.joined(parts), _JITTER, smoothness)

    def _components(self, nu: float, exact: bool, lengthscales: Tensor, shares: Tensor) -> Components:
        def covariance(first: Tensor, second: Tensor) -> Tensor:
            return product_matern(_distances(first, second), lengthscales, nu)

        gram = self._gram(lengthscales, nu)
        found = embedding(product_matern_form(lengthscales, nu), covariance, self.measure, self._x)
        given = Conditioning.of(gram if exact else gram[0])
        rule = Rule.of(given, found, self._values, unknown_mean=True)
        amplitude, freedom = _guarded_amplitude(given, rule, self._values)
        return Components.of(rule, amplitude, shares, freedom)


def _guarded_amplitude(given: Conditioning, rule: Rule, values: Tensor) -> tuple[Tensor, Tensor]:
    """The amplitude, and the degrees of freedom of its estimate, for a function that may be wilder in some places.

    Leaving a node out moves the integral by its weight times its residual. Those moves give a second estimate, of the
    amplitude where it matters, and show how few nodes it rests on.
    """
    residuals, variances = _left_out(given, values)
    moves, most = (rule.weights * residuals).square(), len(values) - 1
    local = moves.sum(-1) / (rule.weights.square() * variances).sum(-1)
    freedom = (moves.sum(-1).square() / moves.square().sum(-1)).nan_to_num(0.0).clamp_min(_LEAST_FREEDOM)
    return local.fmax(rule.squared_norm / most), freedom.clamp_max(most)


def _left_out(given: Conditioning, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's error (..., n) when it is predicted from the others with an unknown mean, and its variance."""
    precision = torch.cholesky_inverse(given.factor)
    constant = precision.sum(-1)
    diagonal = precision.diagonal(0, -2, -1) - constant.square() / constant.sum(-1, keepdim=True)
    centred = values - (constant @ values / constant.sum(-1)).unsqueeze(-1)
    return (precision @ centred.unsqueeze(-1)).squeeze(-1) / diagonal, 1 / diagonal


def _distances(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    return (first.T[:, :, None] - second.T[:, None]).abs().contiguous().unbind()


def _log_prior(u: Tensor) -> Tensor:
    return -0.5 * ((u - _LOG_MEDIAN) / _LOG_SPREAD).square().sum(-1)
