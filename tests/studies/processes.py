"""Other processes for the tests, which import the library once between them."""

import functools
import multiprocessing
import multiprocessing.forkserver


@functools.cache
def preloaded():
    """A context whose processes come from a fresh interpreter, so all that they are given must still be pickled."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchbvm", "torch.fx.experimental.symbolic_shapes"])
    multiprocessing.forkserver.ensure_running()  # or Dask would replace that list with its own
    return context
