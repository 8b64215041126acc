"""Error bars for the hyperparameters of GPyTorch and BoTorch models, and whether to trust them."""

from torchbvm import diagnostics, kernels, plots, quadrature
from torchbvm.advice.advise import Advice, advise
from torchbvm.diagnostics import Finding, Report, diagnose
from torchbvm.diagnostics.model_check import ModelCheck, check
from torchbvm.errors import ArgumentError, CheckpointError, Error, FileError, IntegrandError, ModelError, TooLargeError
from torchbvm.inference.compare import Comparison, compare
from torchbvm.inference.derived import Derived, derived
from torchbvm.inference.doubling import neighbor_shift
from torchbvm.inference.information import Information, information
from torchbvm.inference.mle import MLE, mle
from torchbvm.inference.posterior import Posterior, posterior
from torchbvm.inference.prediction import Prediction, predict
from torchbvm.inference.profile import Profile, profile
from torchbvm.inference.sandwich import sandwich_posterior
from torchbvm.inference.training import standard_errors
from torchbvm.interop.saving import load, save
from torchbvm.model.coordinates import Powers
from torchbvm.model.priors import Box
from torchbvm.model.problem import Problem
from torchbvm.model.vecchia import Vecchia
from torchbvm.samplers.grid import Grid
from torchbvm.samplers.hamiltonian import HMC, NUTS, BatchedHMC
from torchbvm.samplers.importance import Importance
from torchbvm.studies.bootstrap import Bootstrap, bootstrap
from torchbvm.studies.simulate import simulate
from torchbvm.studies.simulation import Simulation
from torchbvm.theory.assumptions import assumptions
from torchbvm.theory.conditions import Assumptions

__all__ = [
    "HMC",
    "MLE",
    "NUTS",
    "Advice",
    "ArgumentError",
    "Assumptions",
    "BatchedHMC",
    "Bootstrap",
    "Box",
    "CheckpointError",
    "Comparison",
    "Derived",
    "Error",
    "FileError",
    "Finding",
    "Grid",
    "Importance",
    "Information",
    "IntegrandError",
    "ModelCheck",
    "ModelError",
    "Posterior",
    "Powers",
    "Prediction",
    "Problem",
    "Profile",
    "Report",
    "Simulation",
    "TooLargeError",
    "Vecchia",
    "advise",
    "assumptions",
    "bootstrap",
    "check",
    "compare",
    "derived",
    "diagnose",
    "diagnostics",
    "information",
    "kernels",
    "load",
    "mle",
    "neighbor_shift",
    "plots",
    "posterior",
    "predict",
    "profile",
    "quadrature",
    "sandwich_posterior",
    "save",
    "simulate",
    "standard_errors",
]
