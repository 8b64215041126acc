"""A posterior as ArviZ's container of draws."""

from typing import Any

from torchbvm.inference.posterior import Posterior


def to_arviz(posterior: Posterior, natural: bool, seed: int) -> Any:
    raise NotImplementedError
