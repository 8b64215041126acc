"""Run sequential algorithms side by side, so that their requests can be answered in batches."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor


def in_lockstep(jobs: Iterable[Callable[[], None]], answer: Callable[[Tensor], Iterable[Any]]) -> None:
    """Each job runs until it calls `ask`. ``answer`` gets the waiting jobs' questions (B, p) and replies to each.

    The jobs take turns on one thread in a fixed order, so a seed still decides everything.
    """
    questions = {job: job.switch() for job in map(greenlet, jobs)}
    while waiting := [job for job in questions if not job.dead]:
        replies = answer(torch.stack([questions[job] for job in waiting]))
        questions = {job: job.switch(reply) for job, reply in zip(waiting, replies, strict=True)}


def ask(question: Tensor) -> Any:
    """From inside a job: pauses it until the question (p,) is answered."""
    driver = getcurrent().parent
    assert driver is not None
    return driver.switch(question)
