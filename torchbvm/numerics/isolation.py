"""Keep our work and the caller's global state apart."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from torchbvm.errors import require_count

# Held while process-wide state (generators, default dtype, GPyTorch's settings) is borrowed.
GLOBAL_STATE = threading.RLock()


@contextlib.contextmanager
def autograd_available() -> Iterator[None]:
    """Lets a public call differentiate, at full precision, under the caller's no_grad, inference_mode or autocast."""
    with torch.inference_mode(False), torch.enable_grad(), without_autocast():
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Autocast spares float64, but would halve the precision of a user's code that computes in float32."""
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def new_generator(seed: int) -> torch.Generator:
    """A private CPU generator, so that a seed gives the same numbers whatever the device."""
    require_count("seed", seed, 0)
    return torch.Generator().manual_seed(seed % 2**64)


def fixed_signs(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Random ±1, the same on every call."""
    return torch.randint(2, shape, generator=new_generator(0), device="cpu").to(like) * 2 - 1


def next_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))


@contextlib.contextmanager
def borrowed_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's global generator for code that can use no other, and restores it afterwards."""
    with GLOBAL_STATE, torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
