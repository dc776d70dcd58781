"""Runs one entry point of an artifact, from the file alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from npucc.artifact.container import ArtifactFile
from npucc.artifact.manifest import Encoding
from npucc.interp.bindings import bind_host, bind_integer
from npucc.interp.interpreter import Interpreter, Kernel, Store
from npucc.interp.kernels.host import has_host_kernel, require_allowed_calls
from npucc.interp.stored import StoredConstants, StoredTensors
from npucc.runtime.chip import Chip
from npucc.runtime.joined_layers import with_joined_weights
from npucc.runtime.npu_segment import NpuSegment
from npucc.util.heap import heap
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Node, Value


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


class Simulator:
    """Runs the schedule. Each device has its own memory, so that a missing transfer shows."""

    def __init__(self, file: ArtifactFile, tensors: StoredTensors) -> None:
        require_allowed_calls(file.graph)
        self._file = file
        self.constants = StoredConstants(file.manifest, tensors)
        self._state = [tensors.tensor(stored) for stored in file.manifest.initial_state]

    @cached_property
    def _segments(self) -> list[Callable[[Store], None]]:
        """The schedule, with every weight loaded. A variant that is never called loads none."""
        heap.reuse_large_blocks()
        file, encodings = self._file, self._file.encodings()
        chips = {name: Chip(plan, encodings) for name, plan in file.manifest.arenas.items()}
        values = {value.name: value for value in file.graph.values}
        segments: list[Callable[[Store], None]] = []
        needed_later = set(file.graph.outputs)
        for stored, nodes in reversed(file.segments()):
            uploads = [values[name] for name in stored.uploads]
            downloads = [values[name] for name in stored.downloads]
            kernels = self._kernels(nodes, encodings)
            if chip := chips.get(stored.device):
                segments.append(NpuSegment(chip, uploads, kernels, downloads).run)
            else:
                segments.append(Interpreter(nodes, kernels.__getitem__, needed_later).run)
            needed_later.update(uploads, *(node.variables for node in nodes))
        return segments[::-1]

    def _kernels(
        self, nodes: Sequence[Node], encodings: Mapping[Value, Encoding]
    ) -> dict[Node, Kernel]:
        in_integers = self._file.manifest.integer_nodes
        joined = with_joined_weights((n for n in nodes if n.name in in_integers), self.constants)
        return {
            node: bind_integer(node, joined, encodings)
            if node.name in in_integers
            else bind_host(node, self.constants)
            for node in nodes
        }

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The graph's outputs for its inputs. State is added to these, and carries over."""
        graph, segments = self._file.graph, self._segments
        host = Store(dict(zip(graph.inputs, [*inputs, *self._state], strict=True)))
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for run in segments:
                run(host)
        # Copies, because a result may be a view of an input, of state or of the mapped file.
        held = (self.constants.plain(v) if v.is_constant else host.values[v] for v in graph.outputs)
        with torch.no_grad():
            outputs = [each.clone(memory_format=torch.contiguous_format) for each in held]
        self._state = [outputs[write.output] for write in self._file.manifest.signature.state]
        return outputs
