"""Kernel interpolation, and integrals with error bars."""

from torchbvm.quadrature.conditioned import Conditioned, condition
from torchbvm.quadrature.coverage import Coverage, coverage
from torchbvm.quadrature.designs import digital_net, monte_carlo, sobol
from torchbvm.quadrature.embedding import KernelMean, kernel_mean
from torchbvm.quadrature.functionals import Average, Derivative, Laplacian, Value
from torchbvm.quadrature.genz import GENZ, Integrand, genz
from torchbvm.quadrature.integral import Integral
from torchbvm.quadrature.integrate import integrate
from torchbvm.quadrature.interpolation import Interpolant, fill_distance, interpolate, power_function
from torchbvm.quadrature.measures import Gaussian, Samples, Uniform
from torchbvm.quadrature.mercer import Mercer, mercer
from torchbvm.quadrature.placement import greedy_nodes, optimal_nodes
from torchbvm.quadrature.rules import optimal_weights, worst_case_error

__all__ = [
    "GENZ",
    "Average",
    "Conditioned",
    "Coverage",
    "Derivative",
    "Gaussian",
    "Integral",
    "Integrand",
    "Interpolant",
    "KernelMean",
    "Laplacian",
    "Mercer",
    "Samples",
    "Uniform",
    "Value",
    "condition",
    "coverage",
    "digital_net",
    "fill_distance",
    "genz",
    "greedy_nodes",
    "integrate",
    "interpolate",
    "kernel_mean",
    "mercer",
    "monte_carlo",
    "optimal_nodes",
    "optimal_weights",
    "power_function",
    "sobol",
    "worst_case_error",
]
