"""Checks that a graph and its manifest fit together. Checksums can't: an editor may renew them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from npucc.artifact.manifest import Encoding, Manifest, Stored, StoredWeight
from npucc.artifact.signature import Signature
from npucc.artifact.structure import tensor_numbers
from npucc.core.devices import HOST_NAME
from npucc_ir.graph import Graph, Node, Value
from npucc_ir.limits import MAX_ELEMENTS
from npucc_ir.tensors import Derived, State
from npucc_ir.types import DType, Shape, TensorType

Faults = Iterator[str]


def first_fault(graph: Graph, manifest: Manifest) -> str | None:
    """The first way in which a graph and its manifest disagree. Later checks rely on earlier."""
    checks = (_schedule, _memory, _constants, _signature)
    return next((fault for check in checks for fault in check(graph, manifest)), None)


def _schedule(graph: Graph, manifest: Manifest) -> Faults:
    nodes = {node.name: node for node in graph.nodes}
    listed = sorted(name for segment in manifest.segments for name in segment.nodes)
    if listed != sorted(node.name for node in graph.nodes) or len(nodes) != len(listed):
        yield "its schedule doesn't run each node once"
    present = {(HOST_NAME, value.name) for value in graph.inputs}
    for segment in manifest.segments:
        device = segment.device
        reads = [(HOST_NAME, name) for name in segment.uploads]
        if not present.issuperset(reads):
            yield f"its schedule sends {device} a value that the host doesn't have"
        present.update((device, name) for name in segment.uploads)
        for node in map(nodes.__getitem__, segment.nodes):
            if not all(v.is_constant or (device, v.name) in present for v in node.operands):
                yield f"its schedule runs {node.name} before its operands reach {device}"
            present.update((device, value.name) for value in node.results)
        if not present.issuperset((device, name) for name in segment.downloads):
            yield f"its schedule fetches a value that {device} doesn't have"
        present.update((HOST_NAME, name) for name in segment.downloads)
    if not all(value.is_constant or (HOST_NAME, value.name) in present for value in graph.outputs):
        yield "its schedule leaves an output off the host"


def _memory(graph: Graph, manifest: Manifest) -> Faults:
    nodes = {node.name: node for node in graph.nodes}
    values = {v.name: v for v in graph.values}
    if HOST_NAME in manifest.arenas or not all(
        0 <= arena.nbytes <= 8 * MAX_ELEMENTS for arena in manifest.arenas.values()
    ):
        yield "its memory plan is invalid"
    for segment in (each for each in manifest.segments if each.device != HOST_NAME):
        if (arena := manifest.arenas.get(segment.device)) is None:
            yield f"it plans no memory for {segment.device}"
            return
        results = (value for name in segment.nodes for value in nodes[name].results)
        for value in (*map(values.__getitem__, segment.uploads), *results):
            width, encoding = value.dtype.bits // 8, manifest.encodings.get(value.name)
            if manifest.is_quantized and value.dtype.is_float:
                if encoding is None or not _is_sound(encoding, value.shape):
                    yield f"{value.name} has no valid encoding"
                    return
                width = encoding.bits // 8
            offset, room = arena.slots.get(value.name, (-1, 0))
            is_inside = 0 <= offset <= arena.nbytes - room and offset % width == 0
            if not is_inside or room < width * value.type.elements:
                yield f"{value.name} has no valid place in {segment.device}'s memory"


def _is_sound(encoding: Encoding, shape: Shape) -> bool:
    is_wide = encoding.bits in (8, 16, 32) and abs(encoding.zero_point) <= 1 << encoding.bits
    shifts, axis = encoding.shifts, encoding.axis
    fits = not shifts or (-len(shape) <= axis < 0 and shape[axis] == len(shifts))
    return is_wide and fits and all(0 <= n < 64 for n in shifts) and 0 < encoding.scale < math.inf


def _type(stored: Stored) -> TensorType:
    return TensorType(stored.dtype, stored.shape)


def _constants(graph: Graph, manifest: Manifest) -> Faults:
    def is_plain(value: Value) -> bool:
        if value.literal is not None or isinstance(value.data, State):
            return True
        stored = manifest.constants.get(value.name)
        return stored is not None and _type(stored) == value.type

    def is_held(node: Node, index: int) -> bool:
        value = node.operands[index]
        if (key := manifest.key_of(node, index)) is None:
            return is_plain(value)
        if key in manifest.weights:
            return _fits(manifest.weights[key], value)
        held = manifest.npu_constants.get(key)
        return (
            held is not None
            and held.codes.shape == value.shape
            and _is_sound(held.encoding, value.shape)
        )

    for node in graph.nodes:
        for index, value in enumerate(node.operands):
            if value.is_constant and not is_held(node, index):
                yield f"the constant {value.name} of {node.name} is missing or doesn't fit"
    for value in graph.constants():
        if isinstance(value.data, Derived) or (value.output_slots and not is_plain(value)):
            yield f"the constant {value.name} is not stored"


def _fits(weight: StoredWeight, value: Value) -> bool:
    if weight.bits not in (4, 8) or len(weight.scales.shape) != 1:
        return False
    (rows,), width = weight.scales.shape, -(-weight.columns * weight.bits // 8)
    is_whole = _type(weight.codes) == TensorType(DType.I8, (rows, width))
    is_grouped = weight.steps is None or weight.group_size > 0 or weight.groups is not None
    return is_whole and is_grouped and rows * weight.columns == value.type.elements


def _signature(graph: Graph, manifest: Manifest) -> Faults:
    yield from signature_faults(graph, manifest.signature)
    state = graph.inputs[len(graph.inputs) - len(manifest.signature.state) :]
    if list(map(_type, manifest.initial_state)) != [value.type for value in state]:
        yield "its initial state doesn't fit its graph"


def signature_faults(graph: Graph, signature: Signature) -> Faults:
    inputs, outputs = range(len(graph.inputs)), range(len(graph.outputs))
    given = len(inputs) - len(signature.state)
    taken = [number for each in signature.arguments.values() for number in tensor_numbers(each)]
    made = [
        n
        for s in (signature.result, *signature.updated_arguments.values())
        for n in tensor_numbers(s)
    ]
    if sorted(taken) != list(range(given)) or not all(number in outputs for number in made):
        yield "its signature doesn't fit its graph"
    for write in (*signature.written_inputs, *signature.state):
        is_inside = write.input in inputs and write.output in outputs
        if not is_inside or graph.inputs[write.input].type != graph.outputs[write.output].type:
            yield "it writes to an input that doesn't fit"
