"""Count the bytes of the tensors that are alive, as a GPU's allocator does."""

import time
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """Follows the storage of each tensor that an operation takes or gives while it is entered.

    It cannot see what a kernel allocates and frees within one operation.
    """

    def __init__(self):
        super().__init__()
        self._storages = {}
        self._peak = 0

    def __torch_dispatch__(self, operation, kinds, arguments=(), options=None):
        if any(kind.__name__ == "DTensor" for kind in kinds):
            return NotImplemented  # it comes back as operations on this rank's part
        result = operation(*arguments, **(options or {}))
        if operation.namespace == "c10d":
            _finish(result)
        known = len(self._storages)
        for tensor in tree_leaves((result, arguments)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
                self._follow(tensor.untyped_storage())
        if len(self._storages) != known:
            self._peak = max(self._peak, self._alive())
        return result

    def _follow(self, storage):
        if (key := id(storage)) not in self._storages:
            self._storages[key] = weakref.ref(storage, lambda _: self._storages.pop(key, None))

    def _alive(self):
        # FSDP frees and fills a storage by resizing it, so each is asked anew.
        storages = [reference() for reference in list(self._storages.values())]
        return sum(storage.nbytes() for storage in storages if storage is not None)

    def peak_of(self, action):
        """Return the most bytes that were alive during `action()`, with those from before it."""
        self._peak = self._alive()
        action()
        return self._peak


def _finish(result):
    """Wait for a collective, and give gloo's thread a moment to let go of its tensors."""
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject):
            torch.distributed.Work.unbox(work).wait()
    time.sleep(0.0005)
