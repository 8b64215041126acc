"""The user's own code, run on a private copy, as a function of the natural parameter values."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import HadamardGaussianLikelihood, Likelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ExactGP
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model import substitutes
from torchbvm.model.checks import check_model, check_size
from torchbvm.model.observations import Observations
from torchbvm.model.parameters import Parameters
from torchbvm.model.private_copy import convert, isolated_copy
from torchbvm.model.rows import Data, keep_rows
from torchbvm.numerics.isolation import GLOBAL_STATE, borrowed_generator, without_autocast


class LiveModel:
    def __init__(
        self,
        model: Any,
        fixed: Iterable[str],
        device: torch.device | None,
        rows: Callable[[Any], Tensor] | None = None,
        fixed_noise: bool = True,
    ) -> None:
        """``rows`` picks, from the copy, those that it is to keep; see `keep_rows`. `data` still has them all."""
        check_model(model)
        self.device = device or model.train_targets.device
        self.model = prepared_copy(model, self.device)
        self.data = Data.of(self.model)
        if rows is not None:
            self.rows = rows(self.model).to(self.device)
            keep_rows(self.model, self.rows, fixed_noise)
        self.parameters = Parameters(self.model, fixed)
        check_size(self.model, len(self.parameters.names), self.device)
        self.jittered = False  # whether GPyTorch has added jitter inside the model's own code
        received = substitutes.install(self.model)
        # Some kernels draw random features on first use.
        with borrowed_generator(0, self.device), self.holding(self.parameters.current):
            marginal = checked_marginal(self.model, self.model.train_inputs)
            _require_independent(marginal, model)
            self.observations = Observations(self.model.train_targets.double(), marginal)
            self.kernel_inputs = dict(received)
        for kernel, inputs in self.kernel_inputs.items():
            # GPyTorch checks this only in debug mode. Otherwise the column would be repeated without a word.
            if inputs.shape[-1] == 1 < (getattr(kernel, "ard_num_dims", None) or 1):
                raise ModelError(
                    f"{type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, but its inputs have one "
                    "column. Set ard_num_dims to the number of columns."
                )

    def __call__(self, natural: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(p,) to the mean (b, n), the covariance less its noise (b, n, n), and the noise (b, n).

        ``inputs`` stand in for the model's own, and have their shapes.
        """
        with self.holding(natural), _trained_on(self.model, inputs or self.model.train_inputs):
            return self.observations.parts(_marginal(self.model, self.model.train_inputs))

    def share_random_features(self, model: Any) -> None:
        """Gives another copy of the model the buffers that this one made on first use."""
        for path, buffer in self.model.named_buffers():
            owner, _, key = path.rpartition(".")
            module = model.get_submodule(owner)
            if getattr(module, key, None) is None:
                like = next(model.parameters())
                dtype = like.dtype if buffer.is_floating_point() else buffer.dtype
                vars(module).pop(key, None)
                module.register_buffer(key, buffer.detach().to(like.device, dtype, copy=True))

    @contextlib.contextmanager
    def holding(self, natural: Tensor) -> Iterator[None]:
        """Inside, the model has these values (p,) and can be called."""
        with exact_settings(self.device) as caught, self.parameters.loaded(natural):
            yield
            self.jittered |= any(issubclass(item.category, NumericalWarning) for item in caught)


def marginal_of(model: Any, device: torch.device) -> Callable[[tuple[Tensor, ...]], MultivariateNormal]:
    """The distribution, noise included, that another model gives to targets at inputs shaped like its own."""
    private = ready_copy(model, device)

    @torch.no_grad()
    def marginal(inputs: tuple[Tensor, ...]) -> MultivariateNormal:
        with exact_settings(device), _trained_on(private, inputs):
            return checked_marginal(private, inputs)

    return marginal


@torch.no_grad()
def ready_copy(model: Any, device: torch.device) -> Any:
    """An exact one in float64 and train mode, to be called under `exact_settings`."""
    private = prepared_copy(model, device)
    substitutes.install(private)
    # Some kernels draw random features on first use.
    with borrowed_generator(0, device), exact_settings(device), scalings_frozen(private):
        checked_marginal(private, private.train_inputs)
    return private


@contextlib.contextmanager
def scalings_frozen(model: Any) -> Iterator[None]:
    """Inside, whatever rescales its inputs by what it sees, as BoTorch's ``Normalize`` does, learns nothing new."""
    keep = (Kernel, Likelihood, ExactGP)  # these cache, or change, in eval mode
    learning = [part for part in model.modules() if part.training and not isinstance(part, keep)]
    try:
        for part in learning:
            part.training = False
        yield
    finally:
        for part in learning:
            part.training = True


@contextlib.contextmanager
def _trained_on(model: Any, inputs: tuple[Tensor, ...]) -> Iterator[None]:
    own, model.train_inputs = model.train_inputs, inputs
    try:
        yield
    finally:
        model.train_inputs = own


@contextlib.contextmanager
def exact_settings(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """Makes GPyTorch exact, eager and twice differentiable. Yields the warnings that it gives meanwhile."""
    with GLOBAL_STATE, without_autocast(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)  # for kernels that make tensors without naming a dtype
        if torch.get_default_device() != device:
            stack.enter_context(device)  # or a device
        stack.enter_context(settings.trace_mode(True))
        stack.enter_context(settings.lazily_evaluate_kernels(False))
        stack.enter_context(settings.debug(False))
        stack.enter_context(settings.max_cholesky_size(2**62))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        yield caught


def _marginal(model: Any, inputs: tuple[Tensor, ...]) -> MultivariateNormal:
    # In train mode a call gives the prior, and it runs any __call__ of the user's.
    prior = model(*inputs)
    if hasattr(model, "transform_inputs"):  # BoTorch shows the likelihood the transformed inputs
        inputs = tuple(map(model.transform_inputs, inputs))
    return with_noise(model, prior, inputs)


def with_noise(model: Any, prior: MultivariateNormal, inputs: tuple[Tensor, ...]) -> MultivariateNormal:
    if len(inputs) > 1 and isinstance(model.likelihood, HadamardGaussianLikelihood):
        inputs = (_task_indices(inputs),)  # it would truncate the first input to integers, whatever that holds
    return model.likelihood(prior, *inputs)


def _task_indices(inputs: tuple[Tensor, ...]) -> Tensor:
    candidates = [x for x in inputs if not x.is_floating_point()] or [x for x in inputs if x.equal(x.round())]
    if len(candidates) != 1:
        raise ModelError(
            "The likelihood has a noise for each task, but it is not clear which training input holds the tasks. "
            "Give that input, and no other, an integer dtype."
        )
    return candidates[0]


def _require_independent(marginal: MultivariateNormal, original: Any) -> None:
    """The copy's parameters carry no gradient, so any gradient that arrives has come from the original's."""
    outputs = [part.sum() for part in (marginal.loc, substitutes.dense(marginal.lazy_covariance_matrix))]
    named = {name: parameter for name, parameter in original.named_parameters() if parameter.requires_grad}
    if named and (attached := [output for output in outputs if output.requires_grad]):
        gradients = torch.autograd.grad(attached, list(named.values()), allow_unused=True)
        for name in (name for name, gradient in zip(named, gradients, strict=True) if gradient is not None):
            raise ModelError(
                f"A copy of the model still reads the original's {name}, as through a global variable. "
                "Reach every parameter through self in forward."
            )


def checked_marginal(model: Any, inputs: tuple[Tensor, ...]) -> MultivariateNormal:
    shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
    try:
        marginal = _marginal(model, inputs)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model failed in float64 on the training inputs, of shape {shapes}: {error!r}. Check that "
            "model.likelihood(model(*model.train_inputs)) runs in train mode after model.double()."
        ) from error
    if not isinstance(marginal, MultivariateNormal):
        raise ModelError(f"The model gave a {type(marginal).__name__}. Return a MultivariateNormal from forward.")
    noise = getattr(model.likelihood, "noise_covar", None)
    if isinstance(noise, FixedGaussianNoise) and noise.noise.shape[-1] != marginal.loc.shape[-1]:
        raise ModelError(  # GPyTorch would drop the noise without a word
            f"The likelihood holds {noise.noise.shape[-1]} fixed noise variances for inputs of shape {shapes}. "
            "Set likelihood.noise to one variance per target."
        )
    return marginal


def prepared_copy(original: Any, device: torch.device) -> Any:
    model = isolated_copy(original)
    model.train()  # before the conversion: BoTorch swaps its untransformed inputs back in here
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.eval()
    convert(model, device)
    return model
