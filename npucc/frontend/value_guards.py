"""The function mode that guards the reads of a tensor's value that bypass the dispatcher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from npucc.frontend.recorder import Recorder
from npucc.frontend.shape_inference import map_nested
from npucc.interp.torch_private import SET_DATA, outside_capture

_NUMBERS = {Tensor.tolist, Tensor.item, Tensor.__float__, Tensor.__complex__, Tensor.__index__}
_ARRAYS = {Tensor.numpy, Tensor.__array__}
_TEXTS = {Tensor.__repr__, Tensor.__format__}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_RAW_MEMORY = {Tensor.__dlpack__, Tensor.apply_, Tensor.map_}
_TEXT_ELEMENTS = 16


class ValueReads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__int__:  # guard the whole part only
            args = (args[0].long(),)
        if func in _NUMBERS or func is Tensor.__int__:
            with outside_capture():
                return func(self._recorder.read(args[0]))
        if func in _ARRAYS:
            with outside_capture():
                array = func(self._recorder.read(args[0]).clone(), *args[1:], **kwargs)
            # A write to a shared array would not reach the graph, so it must fail.
            array.flags.writeable = bool(kwargs.get("copy"))
            return array
        if func in _TEXTS:
            with outside_capture():
                return self._text(func, *args)
        if func in _FROM_LISTS:
            args = [self._read_inside(arg) for arg in args]
            kwargs = {name: self._read_inside(arg) for name, arg in kwargs.items()}
        elif func in _RAW_MEMORY:
            remedy = "register the computation as a torch.library custom op"
            raise self._recorder.refusal(f"{func.__name__} exposes a tensor's memory", remedy)
        elif func == SET_DATA:
            with outside_capture():
                target, new = map(self._recorder.proxy, args)
                return target.become(new.slot)
        return func(*args, **kwargs)

    def _text(self, func: Any, tensor: Tensor, *spec: str) -> Any:
        """Show a tensor. A size in a string may be a cache key, and is guarded; a print is not."""
        proxy = self._recorder.proxy(tensor)
        is_size = not tensor.is_floating_point() and tensor.numel() <= _TEXT_ELEMENTS
        if is_size and not proxy.slot.node.meta["weighted"]:
            return func(self._recorder.read(tensor), *spec)
        return f"tensor(<{proxy.slot.node.name}, being captured>)"

    def _read_inside(self, argument: Any) -> Any:
        """Read the tensors in a list, as `torch.tensor([a, b])` does with the dispatcher off."""
        if type(argument) not in (list, tuple):
            return argument
        with outside_capture():
            return map_nested(argument, Tensor, self._recorder.read)
