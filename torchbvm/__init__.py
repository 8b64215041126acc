"""Error bars for the hyperparameters of GPyTorch and BoTorch models, and whether to trust them."""

from torchbvm import diagnostics, plots
from torchbvm.diagnostics import Finding, Report, diagnose
from torchbvm.errors import ArgumentError, CheckpointError, Error, ModelError, TooLargeError
from torchbvm.inference.compare import Comparison, compare
from torchbvm.inference.information import Information, information
from torchbvm.inference.mle import MLE, mle
from torchbvm.inference.posterior import Posterior, posterior
from torchbvm.model.priors import Box
from torchbvm.model.problem import Problem
from torchbvm.samplers.grid import Grid
from torchbvm.samplers.hamiltonian import HMC, NUTS, BatchedHMC
from torchbvm.samplers.importance import Importance
from torchbvm.studies.bootstrap import Bootstrap, bootstrap
from torchbvm.studies.simulate import simulate
from torchbvm.studies.simulation import Simulation

__all__ = [
    "HMC",
    "MLE",
    "NUTS",
    "ArgumentError",
    "BatchedHMC",
    "Bootstrap",
    "Box",
    "CheckpointError",
    "Comparison",
    "Error",
    "Finding",
    "Grid",
    "Importance",
    "Information",
    "ModelError",
    "Posterior",
    "Problem",
    "Report",
    "Simulation",
    "TooLargeError",
    "bootstrap",
    "compare",
    "diagnose",
    "diagnostics",
    "information",
    "mle",
    "plots",
    "posterior",
    "simulate",
]
