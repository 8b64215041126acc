"""Compute a study's replicates in chunks, here or on an executor, and keep each chunk as it ends."""

import contextlib
import pickle
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import batched

import safetensors.torch
import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.files import serialised
from torchbvm.numerics.progress import progress_bar
from torchbvm.studies.checkpoint import Checkpoint

type Job = Callable[[Sequence[int]], Mapping[str, Tensor]]  # from indices to results with a row for each


@dataclass(frozen=True)
class Runner:
    """A study has one or more parts, each of this many ``replicates``. Their indices run on from part to part."""

    replicates: int
    chunk_sizes: Sequence[int]  # for each part
    executor: Executor | None
    progress: bool

    def __post_init__(self) -> None:
        require_count("replicates", self.replicates, 2)
        require_count("replicates", self.replicates * len(self.chunk_sizes), 2, 1_000_000)
        for size in self.chunk_sizes:
            require_count("chunk_size", size, 1, 10_000)
        if not isinstance(self.executor, Executor | None):
            raise ArgumentError(
                f"executor= takes a concurrent.futures.Executor, not a {type(self.executor).__name__}. "
                "For Dask, pass client.get_executor()."
            )

    def run(self, name: str, job: Job, checkpoint: Checkpoint | None) -> dict[str, Tensor]:
        """The results of all the replicates, in order, on the CPU."""
        parts = list(checkpoint.finished()) if checkpoint else []
        done = {index for part in parts for index in part["index"].tolist()}
        chunks: list[Sequence[int]] = []
        for number, size in enumerate(self.chunk_sizes):
            indices = range(number * self.replicates, (number + 1) * self.replicates)
            chunks += batched((index for index in indices if index not in done), size)
        with (
            progress_bar(name, "replicates", self.progress, sum(map(len, chunks))) as bar,
            contextlib.closing(self._results(job, chunks)) as results,
        ):
            for result in results:
                parts.append(safetensors.torch.load(result))
                if checkpoint:
                    checkpoint.keep(int(parts[-1]["index"][0]), result)
                bar.update(len(parts[-1]["index"]))
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        # Two runs that shared a checkpoint may both have computed a replicate.
        numbers, order = joined.pop("index").sort()
        rows = order[torch.searchsorted(numbers, numbers.unique())]
        return {key: value[rows] for key, value in joined.items()}

    def _results(self, job: Job, chunks: Sequence[Sequence[int]]) -> Generator[bytes, None, None]:
        if self.executor is None:
            yield from (_computed(job, chunk) for chunk in chunks)
            return
        if isinstance(self.executor, ProcessPoolExecutor):
            _require_picklable(job)
        futures = [self.executor.submit(_computed, job, chunk) for chunk in chunks]
        try:
            yield from (future.result() for future in as_completed(futures))
        finally:
            for future in futures:
                future.cancel()


def _computed(job: Job, indices: Sequence[int]) -> bytes:
    """Bytes are what a checkpoint keeps. A tensor from another process would also hold a file descriptor open."""
    return serialised({"index": torch.tensor(indices, device="cpu"), **job(indices)})


def _require_picklable(job: Job) -> None:
    try:
        pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentError(
            f"The model cannot be sent to another process: {error}. Define its class and functions at the top of a "
            "module, or use Dask's executor, which can send lambdas."
        ) from error
