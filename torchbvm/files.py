"""Writing files that are never seen half written."""

import contextlib
import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Under its own name a file is always whole, whenever the process dies. Its folder is made if need be.

    An `OSError` leaves any earlier file as it was, and no partial one.
    """
    path = Path(path).resolve()  # or a link would be replaced, and its target left stale
    partial = path.parent / f"{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
