"""Moves the whole suite to another device, without changing a test."""

import inspect
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import torchbvm

LIBRARY = str(Path(torchbvm.__file__).parent)
RANDOM = {torch.rand, torch.randn, torch.randint, torch.randperm}
FACTORIES = {torch.tensor, torch.as_tensor, torch.empty, torch.zeros, torch.ones, torch.full, torch.eye}
FACTORIES |= {torch.arange, torch.linspace, torch.logspace, torch.scalar_tensor}
TO_NUMPY = {torch.Tensor.numpy, torch.Tensor.__array__}


class MadeOn(TorchFunctionMode):
    """The tests' tensors and models are made on the device, from the same random numbers as on the CPU.

    The library still sees the CPU as the default device, as it does in a user's program, so a stray tensor fails.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in TO_NUMPY and not inside_library():
            return function(args[0].cpu(), *args[1:], **kwargs)
        unplaced = kwargs.get("device") is None or (function is torch.linspace and kwargs["device"] == "cpu")  # KISS-GP
        if (function in FACTORIES or function in RANDOM) and unplaced and not inside_library():
            if function in RANDOM:
                return function(*args, **kwargs).to(self.device)
            kwargs = kwargs | {"device": self.device}
        return function(*args, **kwargs)


def inside_library():
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_filename.startswith(LIBRARY):
        frame = frame.f_back
    return frame is not None
