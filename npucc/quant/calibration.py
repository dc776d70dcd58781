"""Runs the float graph on samples, and chooses an encoding for each tensor of the NPU."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from torch import Tensor

from npucc.artifact.manifest import Encoding, keeps_encoding
from npucc.artifact.signature import Signature
from npucc.quant.observer import MinMaxObserver
from npucc.runtime.constants import evaluate
from npucc.runtime.devices import Device
from npucc.runtime.executor import Executor, Step
from npucc_ir import ops
from npucc_ir.diagnostics import Code, NpuccError, error
from npucc_ir.graph import Graph, Node, Value, in_dependency_order

# 16 bits can spare one for inputs that reach further than the calibration data did.
_HEADROOM = {8: 1.0, 16: 2.0}


def mask_carriers(graph: Graph) -> set[Value]:
    """The values from which a mask's sentinel can reach a softmax."""
    ends = [n.operands[0] for n in graph.nodes if isinstance(n.op, ops.AxisNormalizing)]
    ends += [v for n in graph.nodes if isinstance(n.op, ops.Attention) for v in n.operands[3:]]
    passing = (ops.Add, ops.Sub, ops.Where, ops.Move, ops.Cast, ops.Concat, ops.Pad, ops.Clip)

    def sources(value: Value) -> Sequence[Value]:
        return (
            value.producer.operands
            if value.producer and isinstance(value.producer.op, passing)
            else ()
        )

    return set(in_dependency_order(ends, sources))


def calibrate(
    graph: Graph,
    signature: Signature,
    initial_state: Sequence[Value],
    npu_nodes: Collection[Node],
    samples: Iterable[tuple[str, list[Tensor]]],
    bits: int,
) -> dict[str, Encoding]:
    """`samples` are named flat inputs. State carries over from one to the next, as in use."""
    carriers = mask_carriers(graph)
    observers = {value: MinMaxObserver(value in carriers) for value in _encoded_values(npu_nodes)}

    def observe(value: Value, tensor: Tensor) -> None:
        if value in observers:
            observers[value].observe(tensor)

    constant = cache(evaluate)
    host = Device(lambda node, index: constant(node.operands[index]))
    run = Executor(graph, host, [Step(host, graph.nodes)], constant)
    state = [evaluate(value) for value in initial_state]
    for name, inputs in samples:
        try:
            outputs = run([*inputs, *state], observe)
        except NpuccError as failure:
            raise about_sample(name, failure) from failure
        state = [outputs[write.output] for write in signature.state]

    for value, observer in observers.items():
        user = next(iter(value.users), None)
        if value.has_one_user and user in npu_nodes and user and isinstance(user.op, ops.Relu):
            observer.low = 0  # what the ReLU discards needs no codes
    return {
        value.name: observer.encoding(bits, _HEADROOM[bits])
        for value, observer in observers.items()
    }


def about_sample(name: str, failure: NpuccError) -> NpuccError:
    cause = failure.diagnostics[0]
    if cause.code not in (Code.BAD_INPUT, Code.GUARD_FAILED, Code.KERNEL_FAILED):
        return failure
    help = "every sample must be like the example inputs, in all but the values of its data"
    return error(Code.BAD_CALIBRATION, f"calibration {name}: {cause.message}", help=help)


def _encoded_values(npu_nodes: Collection[Node]) -> list[Value]:
    """The float values that the NPU computes or is sent."""
    values: list[Value] = []
    for node in npu_nodes:
        values += [v for v in node.operands if not v.is_constant and v.producer not in npu_nodes]
        values += [] if keeps_encoding(node) else node.results
    return [value for value in dict.fromkeys(values) if value.dtype.is_float]
