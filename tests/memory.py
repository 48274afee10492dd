"""Counting the bytes of live tensors, on any device. On the meta device this costs no memory and no arithmetic."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """Counts the tensors that are made inside its `with` block, until each is freed."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0
        self.shapes = set()
        self._counted = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.untyped_storage()._cdata not in given | self._counted:
                self._count(x.untyped_storage())
                self.shapes.add(tuple(x.shape))
        return result

    def _count(self, storage):
        self._counted.add(storage._cdata)
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def _free(self, key, size):
        self._counted.remove(key)
        self.live -= size

    def has_a_square(self, tokens):
        """Whether some tensor had two axes of about this length."""
        return any(sum(0.9 * tokens <= size <= 1.1 * tokens for size in shape) >= 2 for shape in self.shapes)
