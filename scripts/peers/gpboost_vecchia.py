"""GPBoost's Vecchia estimate of the spatial model, with its default ordering and optimiser."""

import time

import gpboost
import numpy as np


def fit(x: np.ndarray, y: np.ndarray, neighbors: int) -> dict[str, list[float] | float]:
    """The noise, mean, outputscale and lengthscale with their standard errors, and the seconds that they took."""
    start = time.perf_counter()
    model = gpboost.GPModel(
        gp_coords=x,
        cov_function="matern",
        cov_fct_shape=1.5,
        gp_approx="vecchia",
        num_neighbors=neighbors,
        num_parallel_threads=1,
    )
    model.fit(y=y, X=np.ones((len(y), 1)))
    covariance, mean = (np.asarray(part) for part in (model.get_cov_pars(std_err=True), model.get_coef(std_err=True)))
    estimate, error = np.insert(covariance, 1, mean[:, 0], axis=1).tolist()
    return {"estimate": estimate, "error": error, "seconds": time.perf_counter() - start}
