"""Emukit's Bayesian quadrature on the unit cube: an ARD RBF kernel, fitted by maximum likelihood."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import GPy
import numpy as np
import scipy.special
from emukit.core.loop.user_function import UserFunctionWrapper
from emukit.model_wrappers.gpy_quadrature_wrappers import create_emukit_model_from_gpy_model
from emukit.quadrature.loop import VanillaBayesianQuadratureLoop
from emukit.quadrature.methods import VanillaBayesianQuadrature


class Normal(NamedTuple):
    mean: float
    variance: float

    def interval(self, level: float) -> tuple[float, float]:
        reach = scipy.special.ndtri((1 + level) / 2) * np.sqrt(max(0.0, self.variance))
        return self.mean - reach, self.mean + reach


def fitted(x: np.ndarray, y: np.ndarray) -> VanillaBayesianQuadrature:
    """Nodes (n, d) and values (n,)."""
    model = GPy.models.GPRegression(x, y[:, None], GPy.kern.RBF(x.shape[1], lengthscale=0.5, ARD=True))
    model.Gaussian_noise.constrain_fixed(1e-10)
    wrapped = create_emukit_model_from_gpy_model(model, integral_bounds=[(0.0, 1.0)] * x.shape[1])
    method = VanillaBayesianQuadrature(wrapped, x, y[:, None])
    method.optimize()
    return method


def integral(x: np.ndarray, y: np.ndarray) -> Normal:
    return Normal(*map(float, fitted(x, y).integrate()))


def loop(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> Iterator[float]:
    """The estimate from the first nodes, and then after each further one that its default loop chooses."""
    method = fitted(x, function(x))
    runner, user = VanillaBayesianQuadratureLoop(method), UserFunctionWrapper(lambda points: function(points)[:, None])
    while True:
        yield float(method.integrate()[0])
        runner.run_loop(user, 1)
