"""Runs one entry point of an artifact, from the file alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.artifact.container import ArtifactFile
from npucc.interp.bindings import bind_host, bind_integer
from npucc.interp.interpreter import Interpreter, Store
from npucc.interp.kernels.host import has_host_kernel, require_allowed_calls
from npucc.interp.stored import StoredConstants, StoredTensors
from npucc.runtime.chip import Chip
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Value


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


class _Segment(NamedTuple):
    chip: Chip | None
    uploads: list[Value]
    interpreter: Interpreter
    downloads: list[Value]


class Simulator:
    """Runs the schedule. Each device has its own memory, so that a missing transfer shows."""

    def __init__(self, file: ArtifactFile, tensors: StoredTensors) -> None:
        require_allowed_calls(file.graph)
        self._file = file
        self.constants = StoredConstants(file.manifest, tensors)
        self._state = [tensors.tensor(stored) for stored in file.manifest.initial_state]

    @cached_property
    def _segments(self) -> list[_Segment]:
        """The schedule, with every weight loaded. A variant that is never called loads none."""
        file, encodings = self._file, self._file.encodings()
        chips = {name: Chip(plan, encodings) for name, plan in file.manifest.arenas.items()}
        values = {value.name: value for value in file.graph.values}
        segments, needed_later = [], set(file.graph.outputs)
        for stored, nodes in reversed(file.segments()):
            uploads = [values[name] for name in stored.uploads]
            downloads = [values[name] for name in stored.downloads]
            kernels = {
                node: bind_integer(node, self.constants, encodings)
                if node.name in file.manifest.integer_nodes
                else bind_host(node, self.constants)
                for node in nodes
            }
            needed_later.update(downloads)
            interpreter = Interpreter(nodes, kernels.__getitem__, needed_later)
            needed_later.update(uploads, *(node.variables for node in nodes))
            segments.append(_Segment(chips.get(stored.device), uploads, interpreter, downloads))
        return segments[::-1]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The graph's outputs for its inputs. State is added to these, and carries over."""
        graph, segments = self._file.graph, self._segments
        host = Store(dict(zip(graph.inputs, [*inputs, *self._state], strict=True)))
        for memory in filter(None, (segment.chip for segment in segments)):
            memory.values.clear()
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for chip, uploads, interpreter, downloads in segments:
                if chip is None:
                    interpreter.run(host)
                    continue
                for value in uploads:
                    chip.upload(value, host.values[value])
                interpreter.run(chip)
                host.values |= {value: chip.download(value) for value in downloads}
        # Copies, because a result may be a view of an input, of state or of the mapped file.
        held = (self.constants.plain(v) if v.is_constant else host.values[v] for v in graph.outputs)
        with torch.no_grad():
            outputs = [each.clone(memory_format=torch.contiguous_format) for each in held]
        self._state = [outputs[write.output] for write in self._file.manifest.signature.state]
        return outputs
