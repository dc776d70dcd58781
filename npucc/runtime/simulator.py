"""Runs an artifact, from the file alone."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from npucc.artifact.archive import Archive
from npucc.artifact.container import ArtifactFile
from npucc.artifact.manifest import Stored, StoredWeight, npu_constant_key, operand_role, table_key
from npucc.artifact.signature import name_arguments
from npucc.core.devices import HOST_NAME
from npucc.interp.calls import finish_call, flat_inputs
from npucc.interp.const_eval import evaluate
from npucc.interp.integer_kernels import LoadedWeight
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.kernels.host import has_host_kernel, require_allowed_calls
from npucc.interp.quantized import Quantized
from npucc.interp.torch_types import TORCH_DTYPES
from npucc.runtime.arena import Arena
from npucc.runtime.devices import Device, IntegerNpu, Npu
from npucc.runtime.executor import Executor, Step
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Node, Value
from npucc_ir.tensors import State
from npucc_ir.types import Shape


def require_custom_ops(file: ArtifactFile) -> None:
    needed = {
        target for name in file.entry_names for target in file.entry(name).manifest.custom_ops
    }
    missing = [target for target in sorted(needed) if not has_host_kernel(target)]
    if missing:
        names = ", ".join(target.removesuffix(".default") for target in missing)
        raise error(
            Code.MISSING_CUSTOM_OPS,
            f"{file.name} needs custom operators that are not registered: {names}",
            help="load the file or module that defines them with --plugin, or import it first",
        )


class StoredTensors:
    """What an artifact's entry points have in common: its tensors, and the cache."""

    def __init__(self, file: Archive) -> None:
        self._file = file
        self._member = cache(file.member)  # so that each checksum is computed once
        self._weights: dict[tuple[str, Shape], LoadedWeight] = {}
        self._caches: dict[tuple[str, Shape, torch.dtype], Tensor] = {}
        self.lock = threading.Lock()  # device memory and state belong to one call at a time

    def tensor(self, stored: Stored) -> Tensor:
        data, dtype = self._member(stored.member), TORCH_DTYPES[stored.dtype]
        if (
            min(stored.shape, default=0) < 0
            or len(data) != math.prod(stored.shape) * dtype.itemsize
        ):
            raise self._file.damaged(f"its part {stored.member} has the wrong size")
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.view(stored.shape)

    def weight(self, stored: StoredWeight, shape: Shape) -> LoadedWeight:
        if (key := (stored.model_dump_json(), shape)) not in self._weights:
            parts: dict[str, Any] = {
                k: self.tensor(v) if isinstance(v, Stored) else v for k, v in stored
            }
            self._weights[key] = LoadedWeight(IntegerWeight(**parts), shape)
        return self._weights[key]

    def cache(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        if (name, shape, dtype) not in self._caches:
            self._caches[name, shape, dtype] = torch.zeros(shape, dtype=dtype)
        return self._caches[name, shape, dtype]


class Simulator:
    """Runs one entry point."""

    def __init__(self, file: ArtifactFile, shared: StoredTensors) -> None:
        self._file = file
        self._shared = shared
        self._manifest = manifest = file.manifest
        self._constant = cache(self._load_constant)
        self._integer_tables = set(manifest.integer_tables)
        self._state = [shared.tensor(stored) for stored in manifest.initial_state]

        graph = file.graph
        require_allowed_calls(graph)
        nodes = {node.name: node for node in graph.nodes}
        values = {v.name: v for v in graph.values}
        devices = {HOST_NAME: Device(self._host_operand)}
        for name, plan in manifest.arenas.items():
            if manifest.options.quant == "none":
                devices[name] = Npu(self._plain_operand, Arena(plan))
            else:
                devices[name] = IntegerNpu(self._npu_operand, Arena(plan), manifest.encodings)
        steps = [
            Step(
                devices[segment.device],
                [nodes[name] for name in segment.nodes],
                [values[name] for name in segment.uploads],
                [values[name] for name in segment.downloads],
            )
            for segment in manifest.segments
        ]
        self._executor = Executor(graph, devices[HOST_NAME], steps, self._constant)

    def check_inputs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[Tensor]]:
        """The arguments by name, and the graph's inputs."""
        signature = self._manifest.signature
        arguments = name_arguments(signature.positional, args, kwargs)
        return arguments, flat_inputs(signature, self._file.graph.inputs, arguments)

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = self._manifest.signature
        arguments, inputs = self.check_inputs(args, kwargs)
        with self._shared.lock:
            outputs = self._executor([*inputs, *self._state])
            self._state = [outputs[write.output] for write in signature.state]
        return finish_call(signature, arguments, inputs, outputs)

    def operand(self, node: Node, index: int, *, on_npu: bool) -> Any:
        """A constant operand, as the node's device holds it."""
        if on_npu and self._manifest.options.quant != "none":
            return self._npu_operand(node, index)
        return self._host_operand(node, index)

    def _load_constant(self, value: Value) -> Tensor:
        if value.literal is not None:
            return evaluate(value)
        if isinstance(value.data, State):
            return self._shared.cache(value.data.name, value.shape, TORCH_DTYPES[value.dtype])
        return self._shared.tensor(self._manifest.constants[value.name])

    def _plain_operand(self, node: Node, index: int) -> Tensor:
        return self._constant(node.operands[index])

    def _host_operand(self, node: Node, index: int) -> IntegerWeight | Tensor:
        if index == 0 and node.name in self._integer_tables:
            return self._shared.weight(
                self._manifest.weights[table_key(node)], node.operands[0].shape
            ).weight
        return self._plain_operand(node, index)

    def _npu_operand(self, node: Node, index: int) -> LoadedWeight | Quantized | Tensor:
        value = node.operands[index]
        if isinstance(value.data, State):  # it holds codes, of either width
            return self._shared.cache(value.data.name, value.shape, torch.int16)
        if operand_role(node, index) is None:
            return self._plain_operand(node, index)
        key = npu_constant_key(node, index)
        if index in node.op.weight_axes:
            return self._shared.weight(self._manifest.weights[key], value.shape)
        held = self._manifest.npu_constants[key]
        constant = Quantized(self._shared.tensor(held.codes), held.encoding)
        return constant._replace(known=constant.real())
