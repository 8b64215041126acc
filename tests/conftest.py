"""Fixtures for the whole suite."""

import csv
import math
from pathlib import Path

import pytest
import torch

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def dataset():
    """``dataset("topo")`` gives the numeric columns of a published data set, or skips the test if it is absent."""

    def read(name):
        path = DATA / f"{name}.csv"
        if not path.is_file():
            pytest.skip(f"the data set {name}.csv is not in {DATA}")
        with path.open(newline="") as file:
            header, *rows = csv.reader(line for line in file if line.strip() and not line.startswith("#"))
        columns = {}
        for label, cells in zip(header, zip(*rows, strict=True), strict=True):
            try:
                numbers = [math.nan if cell in ("", "NA") else float(cell) for cell in cells]
            except ValueError:
                continue  # a column of text
            columns[label] = torch.tensor(numbers, dtype=torch.float64)
        return columns

    return read


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Runs a test on the CPU, and again on CUDA where there is one."""
    return torch.empty(0, device=request.param).device
