"""One chip's activation memory. Tensors live at their planned offsets, so a wrong plan shows."""

from __future__ import annotations

import torch
from torch import Tensor

from npucc.artifact.manifest import StoredArena
from npucc_ir.diagnostics import Code, error


class Arena:
    def __init__(self, plan: StoredArena) -> None:
        self._slots = plan.slots
        with torch.inference_mode(False):  # a later call may be outside the mode that this is in
            self._bytes = torch.empty(plan.nbytes, dtype=torch.uint8, device="cpu")

    def slot(self, name: str, like: Tensor) -> Tensor:
        """The slot of the value `name`, with the type, shape and order of strides of `like`."""
        offset, room = self._slots[name]
        nbytes = like.numel() * like.element_size()
        if nbytes > room:
            raise error(Code.INTERNAL, f"{name} has {nbytes} bytes, and its slot only {room}")
        flat = self._bytes[offset : offset + nbytes].view(like.dtype)
        if like.is_contiguous():
            return flat.view(like.shape)
        return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    def put(self, name: str, tensor: Tensor) -> Tensor:
        return self.slot(name, tensor).copy_(tensor)
