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


def same_inputs(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> bool:
    return len(first) == len(second) and all(a.to(b).equal(b) for a, b in zip(first, second, strict=True))
