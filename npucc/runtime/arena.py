"""One chip's activation memory. Tensors live at their planned offsets, so a wrong plan shows."""

from __future__ import annotations

import torch
from torch import Tensor

from npucc.artifact.manifest import StoredArena
from npucc_ir.diagnostics import Code, error


class Arena:
    def __init__(self, plan: StoredArena) -> None:
        self._slots = plan.slots
        self._bytes = torch.empty(plan.nbytes, dtype=torch.uint8, device="cpu")
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def put(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """In the slot of the value `name`, with its strides in the order that they are."""
        if (view := self._views.get(key := (name, tensor.stride()))) is None:
            view = self._views[key] = self._slot(
                name, torch.empty_like(tensor, dtype=dtype, device="meta")
            )
        return view.copy_(tensor)

    def _slot(self, name: str, like: Tensor) -> Tensor:
        offset, room = self._slots[name]
        if like.nbytes > room:
            raise error(Code.INTERNAL, f"{name} has {like.nbytes} bytes, and its slot only {room}")
        return (
            self._bytes[offset : offset + like.nbytes]
            .view(like.dtype)
            .as_strided(like.shape, like.stride())
        )
