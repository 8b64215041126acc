from torchbvm.model.problem import Problem
