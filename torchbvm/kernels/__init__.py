"""GPyTorch kernels that GPyTorch lacks."""

from torchbvm.kernels.matern import ProductMaternKernel
from torchbvm.kernels.radial import AskeyKernel, InverseMultiquadricKernel, WendlandKernel
from torchbvm.kernels.sobolev import BrownianKernel, SobolevKernel

__all__ = [
    "AskeyKernel",
    "BrownianKernel",
    "InverseMultiquadricKernel",
    "ProductMaternKernel",
    "SobolevKernel",
    "WendlandKernel",
]
