"""A PyTorch module as a SOURCE."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from npucc.frontend.capture import Capture, capture, positional_names
from npucc.frontend.importer import import_capture
from npucc.frontend.sources.base import Call, Captured, Source
from npucc.interp.calls import in_model_precision
from npucc_ir.graph import with_ingredients
from npucc_ir.tensors import Weight


@dataclass
class ModuleSource(Source):
    # By parameter: what reads it from its file, and leaves nothing in memory afterwards.
    loaders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)

    def positional_names(self, count: int) -> list[str]:
        return positional_names(self.model.forward, count)

    def capture(self, call: Call) -> Captured:
        traced = self._trace(call)
        program = import_capture(traced)
        for value in with_ingredients(program.graph.constants()) if self.loaders else ():
            if isinstance(value.data, Weight) and value.data.name in self.loaders:
                value.data = Weight(value.data.name, self.loaders[value.data.name])
        return program, traced.warnings

    def _trace(self, call: Call) -> Capture:
        return capture(self.model, *call)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.model.eval()(*args, **kwargs)

    def use_arrays(self, arrays: Mapping[str, Tensor]) -> None:
        floats = [each for each in self._dtypes() if each.is_floating_point] or [torch.float32]

        def converted(array: Tensor) -> Tensor:
            # An input of a 16-bit model may really be float32, unless NumPy lacks the model's type.
            is_for_half = array.dtype is torch.float32 and floats[0] is torch.half
            is_meant = array.dtype in floats or is_for_half
            return array if is_meant else in_model_precision(array, floats[0])

        kwargs = {name: converted(each) for name, each in arrays.items()}
        args: list[Tensor] = []
        while f"arr_{len(args)}" in kwargs:
            args.append(kwargs.pop(f"arr_{len(args)}"))
        self.use_example(args, kwargs)

    def _dtypes(self) -> Iterable[torch.dtype]:
        return (each.dtype for each in self.model.parameters())
