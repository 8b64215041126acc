"""A user's model on other inputs."""

from typing import Any

from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from torch import Tensor

from torchbvm.errors import ModelError
from torchbvm.model.private_copy import isolated_copy


def on_inputs(original: Any, inputs: tuple[Tensor, ...]) -> Any:
    """A copy of the model in train mode, with these training inputs. Its targets are still the old ones."""
    model = isolated_copy(original).train()  # first, because BoTorch swaps its untransformed inputs back in here
    own, model.train_inputs = model.train_inputs, inputs
    if own and not same_inputs(own, inputs):
        keep_input_scales(model, own[0])
    noise = getattr(model.likelihood, "noise_covar", None)
    if not isinstance(noise, FixedGaussianNoise):
        return model
    if (noise.noise == noise.noise[..., :1]).all():
        noise.noise = noise.noise[..., :1].repeat_interleave(inputs[0].shape[-2], -1)
    elif own and not same_inputs(own, inputs):
        raise ModelError(
            "The model has a fixed noise for each of its own points, so it says nothing about other inputs. Keep its "
            "inputs, by leaving out any sizes= and design=, or give it one noise for all points."
        )
    return model


def keep_input_scales(model: Any, own: Tensor) -> None:
    """BoTorch's ``Normalize`` would learn new bounds, and so shrink a wider design back into the unit cube."""
    if learning := [module for module in model.modules() if getattr(module, "learn_coefficients", False)]:
        model.transform_inputs(own)
        for module in learning:
            module.learn_coefficients = False


def same_inputs(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> bool:
    return len(first) == len(second) and all(a.to(b).equal(b) for a, b in zip(first, second, strict=True))
