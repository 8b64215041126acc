"""Fixtures for the whole suite."""

import contextlib
import csv
import math
from pathlib import Path

import pytest
import torch

from tests.devices import MadeOn

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='where every model and tensor is made, such as "cuda"')


def pytest_configure(config):
    # Before collection, because some test modules make tensors on import.
    if config.getoption("device") != "cpu":
        stack = contextlib.ExitStack()
        stack.enter_context(MadeOn(config.getoption("device")))
        config.add_cleanup(stack.close)


@pytest.fixture(autouse=True)
def same_data_every_run():
    """Torch seeds its global generator at random, and some tests draw their data from it."""
    torch.default_generator.manual_seed(0)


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


@pytest.fixture(scope="session")
def device():
    """Where the tests' tensors are."""
    return torch.empty(0).device


@pytest.fixture
def ordered_sums(device, request):
    """CUDA adds in no fixed order unless it is asked to, and a chain magnifies the rounding."""
    if device.type == "cuda":
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
