"""Run a batched function in pieces that suit the device: the cache on a CPU, memory on a GPU."""

import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchbvm.numerics.free_memory import free_memory
from torchbvm.numerics.stacks import mapped

type Tensors = Tensor | tuple[Tensor, ...]

_CPU_CHUNK_ENTRIES = 400_000
_LIVE_COPIES = 32  # how many temporaries of an item's size a computation may hold at once
_WORTH_A_THREAD = 40_000  # entries; on less, handing over the interpreter lock costs more than it gains

# Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise every chunk's temporaries go back
# to the system, and faulting them in again can take longer than the arithmetic.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def how_many_fit(entries: int, device: torch.device) -> int:
    """How many items to keep in hand at once, if each one's largest array has this size."""
    budget = _chunk_entries(device) * (1 if device.type == "cuda" else _LIVE_COPIES)
    return max(1, budget // max(1, entries))


def _chunk_entries(device: torch.device) -> int:
    return free_memory(device) // (8 * _LIVE_COPIES) if device.type == "cuda" else _CPU_CHUNK_ENTRIES


def in_chunks[Result: Tensors](
    function: Callable[..., Result], *batches: Tensor, entries: int, axis: int = 0, threads: bool = True
) -> Result:
    """``function(*batches)``, split along an axis. ``entries`` is the size of one item's largest array.

    On a CPU each of torch's threads takes whole chunks, which beats threading every small factorisation.
    Pass ``threads=False`` where the caller's autograd or ``torch.func`` state must reach ``function``.
    """
    count, device = batches[0].shape[axis], batches[0].device
    # Asking a GPU for its free memory takes longer than a small job.
    budget = _chunk_entries(device) if count * entries > _CPU_CHUNK_ENTRIES else _CPU_CHUNK_ENTRIES
    pieces = math.ceil(count / max(1, budget // max(1, entries)))
    workers = torch.get_num_threads() if threads and device.type == "cpu" else 1
    busy = min(workers, count, count * entries // _WORTH_A_THREAD)
    if busy > 1 and busy * entries > _CPU_CHUNK_ENTRIES * _LIVE_COPIES:
        busy = 1  # LAPACK threads such large items well, and holds only one of them in memory
    if busy > 1:
        pieces = min(count, busy * math.ceil(pieces / busy))
    if pieces <= 1:
        return function(*batches)
    run: Callable[..., Any] = _pool(workers, os.getpid()).map if busy > 1 else map
    results = run(function, *(batch.tensor_split(pieces, axis) for batch in batches))
    return mapped(lambda *parts: torch.cat(parts, axis), *results)


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Single-threaded workers. Keyed by process, because threads do not survive a fork."""
    everyone = threading.Barrier(workers)

    def go_single_threaded(_: int) -> None:
        torch.get_num_threads()  # a thread's first query would overwrite the setting below
        torch.set_num_threads(1)
        everyone.wait()

    pool = ThreadPoolExecutor(workers, thread_name_prefix="torchbvm")
    list(pool.map(go_single_threaded, range(workers)))
    torch.set_num_threads(workers)  # the workers' calls also changed the default for new threads
    return pool
