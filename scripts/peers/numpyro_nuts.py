"""NumPyro's NUTS with a dense mass matrix, and the squared differences computed once."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import paper_model as paper
from numpyro import distributions
from numpyro.infer import NUTS, init_to_mean
from numpyro.infer.hmc import HMCState
from workloads import LENGTHSCALES, MEAN, NOISE, OUTPUTSCALE, Workload, data, prior, squared_differences

from peers import Chain


def sample(workload: Workload, warmup: int, draws: int, seed: int) -> Chain:
    numpyro.enable_x64()
    x, y = data(workload)
    differences, identity = jnp.asarray(squared_differences(x)), jnp.eye(workload.n)

    def model() -> None:
        theta = numpyro.sample("theta", distributions.Normal(*prior(workload)).to_event(1))
        squared = jnp.tensordot(jnp.exp(-2 * theta[LENGTHSCALES]), differences, 1)
        if workload.matern:
            r = jnp.sqrt(5 * squared + 1e-300)  # the root has no derivative at zero
            correlation = (1 + r + r * r / 3) * jnp.exp(-r)
        else:
            correlation = jnp.exp(-squared / 2)
        covariance = jnp.exp(theta[OUTPUTSCALE]) * correlation + jnp.exp(theta[NOISE]) * identity
        numpyro.sample("y", distributions.MultivariateNormal(theta[MEAN], covariance, validate_args=False), obs=y)

    return _chain(model, workload.d + 3, warmup, draws, seed)


def sample_paper(x: np.ndarray, y: np.ndarray, warmup: int, draws: int, seed: int) -> Chain:
    """The precision of the paper's model, for inputs (n, 1) and targets (n,)."""
    numpyro.enable_x64()
    differences, noise = jnp.asarray(squared_differences(x)[0]), paper.NOISE * jnp.eye(len(y))

    def model() -> None:
        theta = numpyro.sample("theta", distributions.Uniform(paper.LEAST, paper.GREATEST))
        covariance = jnp.exp(-theta * differences / 2) + noise
        numpyro.sample("y", distributions.MultivariateNormal(0.0, covariance, validate_args=False), obs=y)

    chain = _chain(model, 1, warmup, draws, seed)
    return chain._replace(draws=paper.LEAST + (paper.GREATEST - paper.LEAST) / (1 + np.exp(-chain.draws)))


def _chain(model: Callable[[], None], dimension: int, warmup: int, draws: int, seed: int) -> Chain:
    """The draws are in NumPyro's unconstrained space."""
    kernel = NUTS(model, dense_mass=True, init_strategy=init_to_mean)
    state = kernel.init(jax.random.PRNGKey(seed), warmup)

    def advance(state: HMCState, count: int) -> tuple[HMCState, jax.Array]:
        def transition(index: int, carry: tuple[HMCState, jax.Array]) -> tuple[HMCState, jax.Array]:
            state = kernel.sample(carry[0], (), {})
            return state, carry[1].at[index].set(state.z["theta"])

        return jax.lax.fori_loop(0, count, transition, (state, jnp.zeros((max(warmup, draws), dimension))))

    # MCMC.run compiles as it goes. An executable built ahead of time cannot: it raises if its inputs change type.
    compiled = jax.jit(advance).lower(state, warmup).compile()
    jax.block_until_ready(compiled(state, 1))  # the first call still loads code
    start = time.perf_counter()
    state, _ = jax.block_until_ready(compiled(state, warmup))
    warm = time.perf_counter()
    _, points = jax.block_until_ready(compiled(state, draws))
    end = time.perf_counter()
    return Chain(np.asarray(points)[:draws], warm - start, end - warm)
