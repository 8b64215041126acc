"""How much memory a job may take, and the refusal of one that needs more."""

import functools
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from torchbvm.errors import TooLargeError

_OWN_GROUP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_SMALL = 2**24  # doubles; asking for the free memory takes longer than a job of fewer


def require_room(doubles: int, device: torch.device, job: str, remedy: str = "Ask for fewer.") -> None:
    """``job`` is a plural, such as "10,000 draws"."""
    if doubles > _SMALL and 8 * doubles > (free := free_memory(device)):
        raise TooLargeError(
            f"{job} need about {doubles / 2**27:,.1f} GiB, and {device} has {free / 2**30:,.1f} GiB free. {remedy}"
        )


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min([psutil.virtual_memory().available, *_room_under_caps()]))


def _room_under_caps() -> Iterator[int]:
    """A container, a batch system or ``ulimit -v`` allows less than the machine has, and kills what takes more."""
    if psutil.LINUX:
        process = psutil.Process()
        used, (addresses, _) = process.memory_info(), process.rlimit(psutil.RLIMIT_AS)
        if addresses != psutil.RLIM_INFINITY:
            yield addresses - used.vms
        yield from (cap - (used.rss - used.shared) for cap in _group_caps())


@functools.cache
def _group_caps() -> list[int]:
    """Of the process's control group, and of those that hold it."""
    own = Path(_OWN_GROUP.read_text().partition("0::/")[2].strip() if _OWN_GROUP.exists() else "")
    files = (_GROUPS / group / "memory.max" for group in (own, *own.parents))
    return [int(cap) for file in files if file.exists() and (cap := file.read_text().strip()) != "max"]
